"""Import and export, against llama.cpp's own programs where they are on the PATH."""

import re
import shutil
import struct
import subprocess
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.speculation import Speculation
from pipeline.drafting.registry import make_chain
from pipeline.drafting.replay import replay
from pipeline.ngram.levels import Levels
from pipeline.ngram.llamacpp import read_cache, write_cache
from pipeline.ngram.passages import KnownRow, shard_passages
from pipeline.ngram.static import Segment, encode_segment
from testbed.gguf_writer import write_gguf

from ..conftest import SMOL
from ..tiny import TEXTS

TOKENS = st.integers(0, 5)
TABLES = st.dictionaries(
    st.lists(TOKENS, min_size=1, max_size=4).map(tuple), st.dictionaries(TOKENS, st.integers(1, 2**31 - 1), min_size=1)
)


def packed(table):
    records = (
        [*context, *[-1] * (4 - len(context)), len(followers), *(word for pair in followers.items() for word in pair)]
        for context, followers in table.items()
    )
    return b"".join(struct.pack(f"<{len(record)}i", *record) for record in records)


def unpacked(data):
    words, table = list(struct.unpack(f"<{len(data) // 4}i", data)), {}
    while words:
        end = 5 + 2 * words[4]
        table[tuple(word for word in words[:4] if word >= 0)] = dict(zip(words[5:end:2], words[6:end:2], strict=True))
        del words[:end]
    return table


@given(TABLES)
def test_an_imported_file_is_exported_unchanged(table):
    assert unpacked(write_cache([read_cache(packed(table), 6)], [1, 2, 3, 4])[0]) == table


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=9), max_size=40))
def test_an_export_counts_the_outputs_and_nothing_of_the_sources(outputs):
    passages = shard_passages([KnownRow(np.array([7, 8, 9]), 0, np.array(output)) for output in outputs])
    table = unpacked(write_cache([passages], [2])[0])
    counts = {(*context, token): count for context, followers in table.items() for token, count in followers.items()}
    assert counts == Counter(tuple(output[at : at + 3]) for output in outputs for at in range(len(output) - 2))


def test_an_imported_file_drafts_its_commonest_followers():
    table = {(token, token + 1): {token + 2: 5, 3: 2} for token in range(10, 400)}
    levels = Levels(0, [Segment.decode(encode_segment("tokenizer", read_cache(packed(table), 500)))])
    result = replay(make_chain(Speculation(), 1, levels), [KnownRow(np.array([1, 2]), 0, np.arange(10, 400))], 0.1)
    assert result.accepted["static"] > 300


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (packed({(5, 7): {9: 3}})[:-4], "middle of a record"),
        (packed({(5, 7): {9: 3}}) + b"\0", "middle of a record"),
        (packed({(5, 7): {9: 0}}), "count below 1"),
        (packed({(5, 7): {}}), "no followers"),
        (packed({(5, 7): {99999: 1}}), "another tokenizer"),
        (b"Some notes, and no cache at all.", "not a llama.cpp"),
    ],
)
def test_a_bad_file_is_refused(command, tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    assert cause in command("import", "--from", tmp_path / "file", status=2)["error"]
    assert not (tmp_path / "caches").exists()


@pytest.mark.skipif(not shutil.which("llama-lookup-create"), reason="needs llama.cpp")
def test_both_directions_agree_with_llama_cpp(command, tmp_path):
    def llama(*arguments):
        result = subprocess.run(list(map(str, arguments)), cwd=tmp_path, capture_output=True, text=True, check=True)
        return result.stdout + result.stderr

    def accepted(file):
        report = llama("llama-lookup-stats", "-m", "model.gguf", "-f", "text.txt", "-c", 64, "-lcs", file)
        return int(re.search(r"n_accept\s*=\s*(\d+)", report)[1])

    (tmp_path / "text.txt").write_text(" ".join(TEXTS * 4))
    (tmp_path / "empty.bin").touch()
    write_gguf(SMOL, tmp_path / "model.gguf")
    llama("llama-lookup-create", "-m", "model.gguf", "-f", "text.txt", "-c", 512, "-lcs", "theirs.bin")

    command("build", "--model", SMOL, "--corpus", tmp_path / "text.txt")
    command("export", "--model", SMOL, "--to", tmp_path / "ours.bin")
    assert unpacked((tmp_path / "ours.bin").read_bytes()) == unpacked((tmp_path / "theirs.bin").read_bytes())
    assert accepted("ours.bin") == accepted("theirs.bin") > accepted("empty.bin")

    assert command("import", "--model", SMOL, "--from", tmp_path / "theirs.bin")["published"]
    assert not command("import", "--model", SMOL, "--from", tmp_path / "theirs.bin")["published"]
    command("export", "--model", SMOL, "--to", tmp_path / "both.bin")
    llama("llama-lookup-merge", "ours.bin", "theirs.bin", "merged.bin")
    assert unpacked((tmp_path / "both.bin").read_bytes()) == unpacked((tmp_path / "merged.bin").read_bytes())
