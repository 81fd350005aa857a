"""Documents that have changed only by taking their own rewrites, as from `export --in-place` or a patch.

Nothing records that they did. Each is compared with its stored rewrite, so it doesn't matter who wrote it, or where.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ..documents.lines import in_form_of
from ..errors import JobError, wrap_errors
from ..output.folder import OutputFolder, UnsoundPart
from ..output.manifest import Manifest
from ..output.rewrites import Rewrite, rewrites_in
from ..storage.documents import DocumentFile
from ..storage.files import locate, map_in_threads
from ..storage.formats import Malformed
from .discovery import InputFile
from .sharding import pair_files


def holds(text: str, rewrite: Rewrite) -> bool:
    """Whether a document's `text` is this rewrite. If the source isn't kept, its form is taken to be that of `text`."""
    return bool(rewrite.text) and text == in_form_of(rewrite.source or text, rewrite.text or "")


def applied_among(found: Sequence[InputFile], folder: OutputFolder, manifest: Manifest) -> set[int]:
    """The planned files that hold their rewrites in today's input."""
    known, _, stale = pair_files(manifest.files, found)
    return applied_at({at: now.url for at in stale if (now := known[at])}, folder, manifest)


def applied_at(urls: Mapping[int, str], folder: OutputFolder, manifest: Manifest) -> set[int]:
    """Those of these planned files that hold their rewrites. `urls` says where each is now."""
    documents = {at for at in urls if manifest.files[at].format == "text"}
    by_name = {manifest.files[at].name: urls[at] for at in documents}
    applied = holding(by_name, _stored_rewrites(documents, folder, manifest), manifest)
    return {at for at in documents if manifest.files[at].name in applied}


def holding(urls: Mapping[str, str], rewrites: Iterable[Rewrite], manifest: Manifest) -> set[str]:
    """The documents that hold any of these rewrites. `urls` has those to look at, by their names in the manifest."""
    sources = {file.name: file.source for file in manifest.files if file.name in urls and file.format == "text"}

    def check(rewrite: Rewrite) -> str | None:
        url, source = urls[rewrite.file], sources[rewrite.file]
        assert source
        with wrap_errors(JobError, f"read {url}"), suppress(FileNotFoundError, Malformed):
            if holds(DocumentFile.parse(locate(url).read(), source.dialect).text, rewrite):
                return rewrite.file
        return None

    wanted = (rewrite for rewrite in rewrites if rewrite.file in sources) if sources else ()
    return set(filter(None, map_in_threads(check, wanted)))


def _stored_rewrites(documents: set[int], folder: OutputFolder, manifest: Manifest) -> Iterator[Rewrite]:
    """Of these planned files, but not where a part is lost or the row is still that of an earlier version."""
    for shard, spans in enumerate(manifest.shards):
        wanted = {span.file for span in spans} & documents
        if not wanted:
            continue
        try:
            with wrap_errors(JobError, f"read {folder.part(shard).url}"):
                if not folder.part(shard).exists():
                    continue
                taken_in = folder.read_stats(shard, manifest.run_id).amendments
            rewrites = rewrites_in(folder.read_part(shard), manifest)
        except UnsoundPart:
            continue
        waiting = (amendment for amendment in manifest.amendments[taken_in:] if amendment.cause == "input")
        wanted -= {span.file for amendment in waiting for span in amendment.rows.get(shard, ())}
        names = {manifest.files[at].name for at in wanted}
        yield from (rewrite for rewrite in rewrites if rewrite.file in names)
