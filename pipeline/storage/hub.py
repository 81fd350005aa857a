"""What sets a dataset on the Hugging Face Hub apart from other storage. Its driver is `HfFileSystem`."""

import re
import sys

from ..errors import JobError, listing

_WEB_PAGE = re.compile(r"https?://(?:huggingface\.co|hf\.co)/datasets/([^/?#]+/[^/?#]+)(?:/?$|/(?:tree|blob|viewer)\b)")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def is_on_hub(url: str) -> bool:
    return url.startswith("hf://")


def refuse_web_page(url: str) -> None:
    if page := _WEB_PAGE.match(url):
        raise JobError(f"{url} is a web page. To read the dataset, write hf://datasets/{page[1]}.")


def forget_listings() -> None:
    """The driver ignores `use_listings_cache`, so a process that plans twice would miss a new commit."""
    from huggingface_hub import HfFileSystem

    HfFileSystem.clear_instance_cache()


def why_missing(url: str) -> str:
    """Sentences to follow the news that nothing is at this address."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        root = HfFileSystem().resolve_path(url).root
    except FileNotFoundError as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            return " The dataset has no such branch, tag or commit. Write a slash in a branch's name as %2F."
        return f" A dataset's address is hf://datasets/OWNER/NAME. Check its spelling; if it is private, {_LOG_IN}."
    names = [str(path).removeprefix(f"{root}/") for path in HfFileSystem().ls(root, detail=False)]
    return f" At its top, the dataset has {listing(name for name in names if not name.startswith('.'))}."


def refusal(error: BaseException) -> str | None:
    """The cause and the fix, if the Hub has refused access to a file."""
    errors = sys.modules.get("huggingface_hub.errors")  # a library that was never imported has raised nothing
    if errors and isinstance(error, errors.GatedRepoError):
        return f"the dataset is gated. Accept its terms on its page on the Hub, and {_LOG_IN}"
    return None
