import copy
import shutil
from contextlib import ExitStack, suppress

import psutil
import pytest

from pipeline.config.fields import PromptTemplates
from pipeline.worker.config import resolve_job
from pipeline.worker.loading import load_rewriter
from testbed.gguf_writer import write_gguf

from ..tiny import stock

needs_llama_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")


@pytest.fixture(scope="session")
def llama(tiny_model, tmp_path_factory):
    """The usual tiny model, but it writes only ASCII: llama-server fails a request whose text isn't valid UTF-8."""
    model, tokenizer = copy.deepcopy(stock(tiny_model("llama")))
    others = [token for token in range(len(tokenizer)) if not tokenizer.decode([token]).isascii()]
    model.lm_head.weight[others] = 0
    folder = tmp_path_factory.mktemp("ascii")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def gguf(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny model.gguf"
    write_gguf(llama, path, half=False)
    return path


@pytest.fixture
def load(job_with):
    """Gives a job's backend in this process, as a function from texts to completions."""
    with ExitStack() as stack:

        def loaded(overrides):
            job = job_with(overrides)
            templates = PromptTemplates.parse(job.prompt.system, job.prompt.user, ["text"], "text")
            rewriter = load_rewriter(resolve_job(job, templates), None)
            stack.callback(rewriter.backend.close)
            return lambda texts: rewriter.rewrite(
                [{"text": text} for text in texts], [("", at) for at in range(len(texts))]
            )

        yield loaded


def descendants(name):
    """This process's living descendants with `name` in the first two words of their command."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(name in word for word in process.cmdline()[:2]):
                found.append(process)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
