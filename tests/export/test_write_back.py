"""Rewrites go back to their sources, by a patch that real git applies or in place, and aren't paid for twice."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import random
import re
import shutil
import subprocess
from contextlib import chdir
from dataclasses import replace

import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError, RedraftError, export, retry, status, verify, write_report
from pipeline.cli.main import main
from pipeline.commands.export.patch import file_diff
from pipeline.documents import lines
from pipeline.documents.lines import in_form_of
from pipeline.driver.plan import plan_run
from pipeline.input.reader import ShardReader
from pipeline.output.folder import OutputFolder
from pipeline.output.parts import with_results
from pipeline.output.stats import ShardStats
from pipeline.rewrite.completion import Completion
from pipeline.storage import documents
from pipeline.storage.files import locate

from ..input.steps import put, start
from ..tables import store_part
from .runs import contents

FATES = {
    "CUT": {"status": "truncated"},
    "PIECE": {"status": "looping", "flags": ("source_kept",)},
    "SHORTENED": {"flags": ("input_truncated",)},
    "FAILED": {"status": "error", "text": None},
    "BLANK": {"text": " \n"},
    "CHATTY": {"flags": ("preamble",)},
    "SNOW": {"text": "☃"},
}


def proofread(job):
    """Store a run that mends `teh`, and is as careless of white space as a model. Returns the rows paid for."""
    plan = plan_run(job)
    paid = plan.input.new_rows + sum(pending.rows for pending in plan.pending.values())
    manifest, folder = start(job), OutputFolder(job.output.path)
    reader = ShardReader(manifest.kept, manifest.fields)
    for shard, spans in enumerate(manifest.shards):
        rows = reader.read(manifest.ranges(spans))
        texts = [row["text"].decode().replace("teh", "the").replace("\r\n", "\n").strip() for row in rows.fields]
        done = [replace(Completion(text=text, status="ok"), **FATES.get(text.split()[0], {})) for text in texts]
        table = with_results(rows.kept, done, rows.sources, "output", False, minimal=job.editing.minimal)
        stats = ShardStats(shard=shard, amendments=len(manifest.amendments))
        store_part(folder, manifest, table, stats.with_rows(done))
    return paid


def git(folder, *words):
    alone = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", "-C", folder, *words], capture_output=True, env=os.environ | alone)
    assert done.returncode == 0, done.stderr


def in_place(output, **options):
    return export(output, in_place=True, **options)


def by_patch(output, **options):
    result = export(output, output.parent / "edits.patch", overwrite=True, **options)
    git(result["input_folder"], "apply", "--allow-empty", result["to"])
    return result


def causes(entries):
    return {entry["file"]: entry["cause"] for entry in entries}


both_ways = pytest.mark.parametrize("write_back", [in_place, by_patch])

# Each is a name, a text, its encoding and its byte order mark.
AWKWARD = [
    ("edge-white-space.md", "\n  Teh ferry leaves at teh pier. \n\n", "utf-8", b""),
    ("windows.md", "One\r\nteh two\r\n\r\nthree\r\n", "utf-8", codecs.BOM_UTF8),
    ("mixed.md", "One\r\nteh two\nthree teh\r\nfour\n", "utf-8", b""),
    ("old-mac.md", "One\rteh two\r", "utf-8", b""),
    ("unended.md", "One\nteh end", "utf-8", b""),
    ("unended-context.md", "teh start\nend", "utf-8", b""),
    ("breaks.md", "a\fb\u2028teh\x85c\x0b\nd\x1c\n", "utf-8", b""),
    (
        "diff.md",
        "--- a/teh\n+++ b/x\n@@ -1 +1 @@\n-- teh\n\\ No newline at end of file\ndiff --git a b\n",
        "utf-8",
        b"",
    ),
    ("little.txt", "Café\r\nteh \u010a\r\n", "utf-16-le", codecs.BOM_UTF16_LE),
    ("big.txt", "Café\nteh 語\n", "utf-16-be", codecs.BOM_UTF16_BE),
    ("wide.txt", "Café\nteh 語\n", "utf-32-le", codecs.BOM_UTF32_LE),
    *((name, "teh\n", "utf-8", b"") for name in ("a b.md", 'say "é" \\.md', "語/it's.md", "tab\tand\nbreak.md")),
    *((name, "teh\n", "utf-8", b"") for name in ("-x.md", "x.md", "in/x.md", "b/in/x.md", "in/in/a b.md")),
    ("same.md", "Nothing to mend.\r\n", "utf-8", b""),
]


@pytest.mark.parametrize("kept", ["all", []])
@pytest.mark.parametrize(
    ("write_back", "repository"), [(in_place, None), (by_patch, None), (by_patch, "in"), (by_patch, ".")]
)
def test_only_the_rewritten_words_change(tmp_path, job_with, write_back, repository, kept):
    put(tmp_path / "in", {name: mark + text.encode(encoding) for name, text, encoding, mark in AWKWARD})
    (tmp_path / "in" / "x.md").chmod(0o755)
    same = (tmp_path / "in" / "same.md").stat()
    if repository:
        git(tmp_path / repository, "init")
    job = job_with({"output.keep_columns": kept, "workers.shard_rows": 8})
    proofread(job)

    result = write_back(tmp_path / "out")

    found = {name: data for name, data in contents(tmp_path / "in").items() if not name.startswith(".git/")}
    assert found == {name: mark + text.replace("teh", "the").encode(own) for name, text, own, mark in AWKWARD}
    assert (result["rows"], result["rows_unchanged"]) == (len(AWKWARD) - 1, 1)
    assert os.access(tmp_path / "in" / "x.md", os.X_OK)
    assert (tmp_path / "in" / "same.md").stat().st_mtime_ns == same.st_mtime_ns
    again = write_back(tmp_path / "out")
    assert (again["rows"], again["rows_applied"], proofread(job)) == (0, len(AWKWARD) - 1, 0)


LINES = [b"a\n", b"b\n", b"\n", b"a\r\n", b"\r", b"\xff\f\n", b"-- a\n", b"++ b\n", b"@@ -1 +1 @@\n", b"\\ x\n", b"\0 "]


@settings(max_examples=10)
@given(st.randoms(use_true_random=True), st.sampled_from([4, 16, 4096]))
def test_git_turns_any_file_into_any_other(tmp_path_factory, chance, window):
    folder = tmp_path_factory.mktemp("diff")
    before, after = {}, {}
    for name in map(str, range(30)):
        old = chance.choices(LINES, k=chance.randint(1, 60))
        new = list(old)
        for _ in range(chance.randint(1, 5)):
            at = chance.randint(0, len(new))
            new[at : at + chance.randint(0, 3)] = chance.choices(LINES, k=chance.randint(0, 6))
        if new and b"".join(new) != b"".join(old):
            before[name], after[name] = b"".join(old), b"".join(new)
    put(folder / "in", before)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_WINDOW", window)
        put(folder, {"patch": b"".join(file_diff(str(folder), name, before[name], after[name]) for name in before)})
    git(folder / "in", "apply", folder / "patch")
    assert contents(folder / "in") == after


WORDS = ["teh", "teh", "ferry", "é", "語", " ", " ", "\t", "\n", "\n", "\r\n", "\r", "\f", "--- a", "@@", "\\", "+"]
SAVED_AS = [("utf-8", b""), ("utf-8", codecs.BOM_UTF8), ("utf-16-le", codecs.BOM_UTF16_LE)]


@pytest.mark.parametrize("seed", range(3))
def test_the_applied_patch_equals_what_is_written_in_place(tmp_path, job_with, seed):
    chance = random.Random(seed)
    sources, expected = {}, {}
    for number in range(40):
        name = "".join(chance.choices(["a", "in", "é", " ", '"', "\\", "\t", "-", "b/"], k=3)) + f"{number}.md"
        text = re.sub("\r+", "\r", "".join(chance.choices(WORDS, k=chance.randint(1, 150)))) + "end"
        text += chance.choice(["", "\n", "\r\n", " \n\n"])
        encoding, mark = chance.choice(SAVED_AS)
        sources[name], expected[name] = (mark + own.encode(encoding) for own in (text, text.replace("teh", "the")))
    put(tmp_path / "in", sources)
    put(tmp_path / "repository" / "in", sources)
    git(tmp_path / "repository", "init")
    proofread(job_with())

    git(tmp_path / "repository" / "in", "apply", export(tmp_path / "out", tmp_path / "edits.patch")["to"])
    in_place(tmp_path / "out")

    assert contents(tmp_path / "repository" / "in") == contents(tmp_path / "in") == expected
    assert plan_run(job_with()).most_shards == 0


@pytest.mark.parametrize("attributes", ["* text eol=crlf", "* text=auto", "* -text"])
def test_a_patch_applies_where_git_converts_line_ends(tmp_path, job_with, attributes):
    put(tmp_path / "in", {".gitattributes": attributes, "docs/a.md": "One\r\nteh two\r\n"})
    git(tmp_path / "in", "init")
    git(tmp_path / "in", "add", ".")
    job = job_with({"input.paths": [tmp_path / "in" / "docs"]})
    proofread(job)
    git(tmp_path / "in", "apply", "--directory=docs", export(tmp_path / "out", tmp_path / "edits.patch")["to"])
    assert contents(tmp_path / "in" / "docs") == {"a.md": b"One\r\nthe two\r\n"}


def test_a_long_document_is_aligned_in_windows_and_its_diff_stays_small(monkeypatch):
    old = [b"\n" if at % 2 else b"Line %d\n" % at for at in range(100_000)]
    new = [line.replace(b"000\n", b"000\nand more\n") for line in old]
    compared = []
    opcodes = lines.Levenshtein.opcodes
    monkeypatch.setattr(lines.Levenshtein, "opcodes", lambda a, b: compared.append(len(a) * len(b)) or opcodes(a, b))
    diff = file_diff("/in", "a.md", b"".join(old), b"".join(new)).splitlines()[2:]
    assert [line for line in diff if line.startswith((b"+", b"-"))] == [b"+and more"] * 99
    assert sum(compared) < len(old) ** 2 / 10


TEXTS = st.lists(st.sampled_from(["a", "b", " ", "\n", "\r\n", "\u2028"]), max_size=12).map("".join).filter(str.strip)


@given(TEXTS, TEXTS)
def test_a_rewrite_keeps_its_words_and_takes_only_the_form_of_its_source(source, rewrite):
    text = in_form_of(source, rewrite)
    assert text.strip().replace("\r\n", "\n") == rewrite.strip().replace("\r\n", "\n")
    assert text.partition(text.strip())[::2] == source.partition(source.strip())[::2]
    assert in_form_of(text, rewrite) == text and in_form_of(source, source) == source
    if "\n" in source and "\r" not in source:
        assert "\r" not in text
    if "\n" in source and source.count("\n") == source.count("\r\n"):
        assert text.count("\n") == text.count("\r\n")


@pytest.mark.parametrize("kept", ["all", []])
def test_a_folder_export_keeps_the_form_of_each_source(tmp_path, job_with, kept):
    put(tmp_path / "in", {"a.md": "The ferry leaves at teh pier.\n", "b.md": "\r\nteh\r\nend"})
    proofread(job_with({"output.keep_columns": kept}))
    export(tmp_path / "out", tmp_path / "new")
    assert contents(tmp_path / "new") == {"a.md": b"The ferry leaves at the pier.\n", "b.md": b"\r\nthe\r\nend"}


@both_ways
def test_a_legacy_encoding_is_kept_or_the_file_is_left(tmp_path, job_with, write_back):
    twice_spelled = b"teh \xfa\x4a\n"  # cp932 writes this numeral as 87 54
    put(tmp_path / "in", {"a.txt": "teh 語\n".encode("cp932"), "snow.txt": "SNOW", "twice.txt": twice_spelled})
    proofread(job_with({"input.encoding": "cp932"}))
    try:
        result = write_back(tmp_path / "out")
    except RedraftError as error:
        result = error.result
    assert causes(result["blocked"]) == {
        "snow.txt": "cp932 lacks the character '☃'",
        "twice.txt": "writing it as cp932 would change bytes that the rewrite doesn't",
    }
    expected = {"a.txt": "the 語\n".encode("cp932"), "snow.txt": b"SNOW", "twice.txt": twice_spelled}
    assert contents(tmp_path / "in") == expected


def test_a_compressed_source_stays_compressed(tmp_path, job_with):
    packed = {"gz": gzip.compress(b"teh\n"), "bz2": bz2.compress(b"teh\n"), "xz": lzma.compress(b"teh\n")}
    packed |= {name: pa.compress(b"teh\n", name, asbytes=True) for name in ("zstd", "lz4")}
    put(tmp_path / "in", {f"a.md.{suffix}": data for suffix, data in packed.items()})
    proofread(job_with())
    assert set(causes(by_patch(tmp_path / "out")["blocked"]).values()) == {
        "it is compressed, so only --in-place can change it"
    }
    assert in_place(tmp_path / "out")["rows"] == 5
    unpack = {"gz": gzip.decompress, "bz2": bz2.decompress, "xz": lzma.decompress}
    for suffix in packed:
        data = (tmp_path / "in" / f"a.md.{suffix}").read_bytes()
        assert (unpack[suffix](data) if suffix in unpack else pa.decompress(data, 4, suffix, asbytes=True)) == b"the\n"
    assert proofread(job_with()) == 0


@both_ways
def test_no_rewrite_that_would_lose_text_is_written_back(tmp_path, job_with, write_back):
    sources = {f"{fate}.md": f"{fate} teh\n".encode() for fate in FATES if fate != "SNOW"}
    put(tmp_path / "in", sources)
    proofread(job_with())
    assert causes(write_back(tmp_path / "out", unflagged=True)["first_left_out"]) == {
        "BLANK.md": "its rewrite is blank",
        "CHATTY.md": "it is flagged (preamble)",
        "CUT.md": "its rewrite covers only a part of it (truncated)",
        "FAILED.md": "it has no rewrite (error)",
        "PIECE.md": "it is flagged (source_kept)",
        "SHORTENED.md": "its rewrite covers only a part of it (input_truncated)",
    }
    assert contents(tmp_path / "in") == sources
    assert write_back(tmp_path / "out", status=["truncated", "error"])["rows"] == 0
    assert write_back(tmp_path / "out")["rows_by_flag"] == {"preamble": 1, "source_kept": 1}
    assert contents(tmp_path / "in") == sources | {"CHATTY.md": b"CHATTY the\n", "PIECE.md": b"PIECE the\n"}


def test_the_minimal_edits_of_a_reply_that_was_cut_off_are_taken(tmp_path, job_with):
    put(tmp_path / "in", {"a.md": "CUT teh\n"})
    proofread(job_with({"editing.minimal": True}))
    assert in_place(tmp_path / "out")["rows_by_status"] == {"truncated": 1}
    assert contents(tmp_path / "in") == {"a.md": b"CUT the\n"} and verify(tmp_path / "out")["ok"]
    with pytest.raises(JobError, match=r"can't change editing\.minimal"):
        retry(tmp_path / "out", {"editing.minimal": False})


def test_a_source_that_was_edited_is_named_and_left_even_with_its_old_size_and_time(tmp_path, job_with):
    put(tmp_path / "in", dict.fromkeys(["edited.md", "gone.md", "touched.md"], "teh cat\n"))
    proofread(job_with())
    before = (tmp_path / "in" / "edited.md").stat()
    put(tmp_path / "in", {"edited.md": "teh dog\n"})
    os.utime(tmp_path / "in" / "edited.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(tmp_path / "in" / "touched.md", (0, 0))
    (tmp_path / "in" / "gone.md").unlink()

    patched = CliRunner().invoke(main, ["export", str(tmp_path / "out"), "--to", str(tmp_path / "a b.patch")])
    assert (tmp_path / "a b.patch").read_text() == (
        "--- a/touched.md\n+++ b/touched.md\n@@ -1,1 +1,1 @@\n-teh cat\n+the cat\n"
    )
    assert patched.stdout.endswith(f"To apply it: git -C {tmp_path}/in apply '{tmp_path}/a b.patch'\n")
    written = CliRunner().invoke(main, ["export", str(tmp_path / "out"), "--in-place"])
    assert (patched.exit_code, written.exit_code) == (0, 1)
    for result in patched, written:
        assert "  edited.md: it has been edited since the run\n  gone.md: it is gone\n" in result.stdout
    assert contents(tmp_path / "in") == {"edited.md": b"teh dog\n", "touched.md": b"the cat\n"}
    assert (tmp_path / "in" / "touched.md").stat().st_mtime > 0
    put(tmp_path / "in", {"gone.md": "teh cat\n"})
    again = CliRunner().invoke(main, ["export", str(tmp_path / "out"), "--in-place", "--json"])
    result = json.loads(again.stdout)
    assert (again.exit_code, result["rows"], result["rows_applied"], result["edited_sources"]) == (
        0,
        1,
        1,
        ["edited.md"],
    )


def test_an_edit_during_the_export_wins(tmp_path, job_with, monkeypatch):
    put(tmp_path / "in", {"a.md": "teh"})
    proofread(job_with())
    monkeypatch.setattr(os, "fsync", lambda _: put(tmp_path / "in", {"a.md": "mine"}))
    with pytest.raises(RedraftError, match=r"1 rewrite was not written: a\.md"):
        in_place(tmp_path / "out")
    assert contents(tmp_path / "in") == {"a.md": b"mine"}


def test_a_killed_export_leaves_whole_files_and_the_next_one_finishes(tmp_path, job_with):
    put(tmp_path / "in", {"a.md": "teh a", "b.md": "teh b"})
    proofread(job_with())
    put(tmp_path / "in", {"a.md": "the a", f".b.md.{'0' * 32}.tmp": "th", ".mine.tmp": "mine"})  # what a kill leaves
    assert plan_run(job_with()).most_shards == 0
    assert in_place(tmp_path / "out")["rows"] == 1
    assert contents(tmp_path / "in") == {"a.md": b"the a", "b.md": b"the b", ".mine.tmp": b"mine"}


def test_permissions_are_kept_and_respected(tmp_path, job_with, monkeypatch):
    put(tmp_path / "in", {"private.md": "teh", "read-only.md": "teh"})
    proofread(job_with())
    private = tmp_path / "in" / "private.md"
    private.chmod(0o640)
    (tmp_path / "in" / "read-only.md").chmod(0o444)
    if os.getuid() == 0:  # who may write anything
        os.chown(private, 1234, 5678)
        monkeypatch.setattr(documents.os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    before = private.stat()
    with pytest.raises(RedraftError) as raised:
        in_place(tmp_path / "out")
    assert causes(raised.value.result["blocked"]) == {"read-only.md": "it is read-only"}
    after = private.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert contents(tmp_path / "in") == {"private.md": b"the", "read-only.md": b"teh"}


def test_links_stay_links(tmp_path, job_with, caplog):
    put(tmp_path, {"in/real.md": "teh real\n", "far/a.md": "teh far\n", "backup.md": "teh hard\n"})
    (tmp_path / "in" / "alias.md").symlink_to("real.md")
    (tmp_path / "in" / "far").symlink_to(tmp_path / "far")
    (tmp_path / "in" / "hard.md").hardlink_to(tmp_path / "backup.md")
    proofread(job_with())
    shutil.copytree(tmp_path / "in", tmp_path / "copy", symlinks=True)

    result = export(tmp_path / "out", tmp_path / "edits.patch")
    git(tmp_path / "copy", "apply", result["to"])
    assert causes(result["first_left_out"]) == {"real.md": "it is the same file as alias.md"}
    assert "a link leads out" in causes(result["blocked"])["far/a.md"]
    assert in_place(tmp_path / "out")["rows"] == 3
    for folder in tmp_path / "in", tmp_path / "copy":
        assert (folder / "alias.md").is_symlink()
        assert contents(folder) == {"alias.md": b"the real\n", "real.md": b"the real\n", "hard.md": b"the hard\n"}
    assert (tmp_path / "far" / "a.md").read_text() == "the far\n"
    assert (tmp_path / "backup.md").read_text() == "teh hard\n" and "hard links" in caplog.text
    assert proofread(job_with()) == 0


@both_ways
@pytest.mark.parametrize(
    ("paths", "folder", "changed"),
    [
        (["p/docs/deep"], "p/docs/deep", ["docs/deep/a.md"]),
        (["p/**/a.md"], "p", ["docs/deep/a.md", "[x]/a.md"]),
        (["p/[x]"], "p/[x]", ["[x]/a.md"]),
        (["p/docs/deep/a.md"], "p/docs/deep", ["docs/deep/a.md"]),
        (["p/docs/*/*.md", "p/[x]", "p/README.md"], "p", ["docs/deep/a.md", "[x]/a.md", "README.md"]),
    ],
)
def test_the_input_folder_is_the_nearest_that_holds_every_path(tmp_path, job_with, write_back, paths, folder, changed):
    put(tmp_path / "p", dict.fromkeys(["docs/deep/a.md", "[x]/a.md", "README.md"], "teh"))
    with chdir(tmp_path):
        proofread(job_with({"input.paths": paths}))
    assert write_back(tmp_path / "out")["input_folder"] == str(tmp_path / folder)
    assert {name for name, data in contents(tmp_path / "p").items() if data == b"the"} == set(changed)


def test_the_copy_of_a_project_never_writes_to_the_original(tmp_path, job_with):
    old, new = tmp_path / "old", tmp_path / "new"
    put(old / "in", {"a.md": "teh", "b.md": "teh"})
    proofread(job_with({"input.paths": [old / "in"], "output.path": old / "out"}))
    shutil.copytree(old, new)
    (new / "in" / "b.md").unlink()
    with pytest.raises(RedraftError, match=r"not written: b\.md"):
        in_place(new / "out")
    assert (contents(new / "in"), contents(old / "in")) == ({"a.md": b"the"}, {"a.md": b"teh", "b.md": b"teh"})


def test_documents_in_a_bucket_are_replaced(tmp_path, job_with, bucket):
    folder = locate(f"{bucket}/in")
    for name in "a.md", "b.md":
        folder.join(name).publish(b"teh\r\n")
    job = job_with({"input.paths": [f"{bucket}/in/"], "input.on_changed": "redo"})
    proofread(job)
    folder.join("b.md").publish(b"teh b")
    assert export(tmp_path / "out", tmp_path / "a.diff")["input_folder"] == f"{bucket}/in"
    assert (tmp_path / "a.diff").read_bytes().startswith(b"--- a/a.md\n")
    assert in_place(tmp_path / "out")["edited_sources"] == ["b.md"]
    assert [folder.join(name).read() for name in ("a.md", "b.md")] == [b"the\r\n", b"teh b"]
    assert proofread(job) == 1


def test_what_cannot_go_back_is_refused_before_anything_is_written(tmp_path, job_with):
    put(tmp_path, {"in/a.md": "teh", "in/b.md": "teh", "table/a.csv": "text\nteh\n", "old.patch": "mine"})
    proofread(job_with({"workers.shard_rows": 1}))
    proofread(job_with({"input.paths": [tmp_path / "table"], "output.path": tmp_path / "rows"}))
    shutil.copytree(tmp_path / "out", tmp_path / "half")
    (tmp_path / "half" / "part-00000001.parquet").unlink()
    before = contents(tmp_path)
    for run, options, message in (
        ("rows", {"in_place": True}, r"reads tables: a\.csv.*--to rewrites\.csv"),
        ("rows", {"to": tmp_path / "a.patch"}, "reads tables"),
        ("out", {}, "Say where to write"),
        ("out", {"to": tmp_path / "a.patch", "in_place": True}, "neither --to"),
        ("out", {"in_place": True, "include_edited": True}, "would undo the edits"),
        ("out", {"to": tmp_path / "old.patch"}, "--overwrite"),
        ("out", {"to": tmp_path / "in" / "a.md", "format": "patch", "overwrite": True}, "part of the run's input"),
        ("half", {"in_place": True}, "--partial"),
    ):
        with pytest.raises(JobError, match=message):
            export(tmp_path / run, **options)
    assert contents(tmp_path) == before
    assert not in_place(tmp_path / "half", partial=True)["complete"]
    assert contents(tmp_path / "in") == {"a.md": b"the", "b.md": b"teh"}


@both_ways
@pytest.mark.parametrize("kept", ["all", []])
def test_a_night_pays_only_for_what_people_have_edited(tmp_path, job_with, write_back, kept):
    def job(folder, on_changed):
        return job_with(
            {"input.paths": [tmp_path / folder], "input.on_changed": on_changed, "output.keep_columns": kept}
        )

    put(tmp_path / "in", {"a.md": "teh a\n", "b.md": "teh b\n", "c.md": "teh c\n", "fine.md": "fine\n"})
    assert proofread(job("in", "refuse")) == 4
    write_back(tmp_path / "out")
    assert verify(tmp_path / "out")["ok"] and export(tmp_path / "out", tmp_path / "a.csv")["rows"] == 4
    assert status(tmp_path / "out")["rows_done"] == 4
    write_report(tmp_path / "out", tmp_path / "report.html")
    assert re.search(r"<del[^>]*>teh", (tmp_path / "report.html").read_text())

    # A fresh clone elsewhere, in which one rewrite was edited further and one was undone.
    shutil.copytree(tmp_path / "in", tmp_path / "clone", copy_function=shutil.copy)
    assert proofread(job("clone", "refuse")) == 0
    put(tmp_path / "clone", {"b.md": "the b\nteh end\n", "c.md": "teh c\n"})
    with pytest.raises(JobError, match=r"other input: \S+/b\.md has changed\.\n"):
        plan_run(job("clone", "refuse"))
    with pytest.raises(RedraftError) as raised:
        verify(tmp_path / "out")
    assert [(problem["kind"], problem["name"]) for problem in raised.value.result["problems"]] == [("changed", "b.md")]
    start(job("clone", "redo"))  # killed before the part that holds all four was amended
    assert proofread(job("clone", "redo")) == 1

    result = write_back(tmp_path / "out")
    assert (result["rows"], result["rows_applied"], result["rows_unchanged"]) == (2, 1, 1)
    expected = {"a.md": b"the a\n", "b.md": b"the b\nthe end\n", "c.md": b"the c\n", "fine.md": b"fine\n"}
    assert contents(tmp_path / "clone") == expected
    shutil.rmtree(tmp_path / "out" / "_redraft" / "staged")
    assert plan_run(job("clone", "refuse")).most_shards == 0 and verify(tmp_path / "out")["ok"]


def test_a_retry_leaves_a_rewrite_that_was_accepted(tmp_path, job_with, caplog):
    put(tmp_path / "in", {"a.md": "CHATTY teh", "b.md": "CHATTY teh"})
    proofread(job_with())
    put(tmp_path / "in", {"a.md": "CHATTY the"})
    assert retry(tmp_path / "out", flags=["preamble"], dry_run=True)["rows_retried"] == 1
    assert "a.md" in caplog.text
