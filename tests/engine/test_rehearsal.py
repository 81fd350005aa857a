"""The rehearsal compiles what a real model's decode loop then uses."""

import sys
import threading

import pytest
from numba.core.dispatcher import Dispatcher

from pipeline import Engine
from pipeline.backends import native
from pipeline.config.sections import Model
from pipeline.model import files


def signatures():
    return {
        (name, kernel.__name__, signature)
        for name, module in list(sys.modules.items())
        if name.startswith(("pipeline.engine.", "pipeline.drafting."))
        for kernel in vars(module).values()
        if isinstance(kernel, Dispatcher)
        for signature in kernel.signatures
    }


@pytest.mark.parametrize("sections", [{}, {"editing": {"keep_bias": 2}}])
def test_nothing_of_the_loop_is_compiled_once_the_weights_load(llama, monkeypatch, sections):
    def assemble(*arguments, **options):
        rehearsed.update(signatures())
        return real(*arguments, **options)

    rehearsed, real = set(), native.assemble
    monkeypatch.setattr(native, "assemble", assemble)
    monkeypatch.setattr("pipeline.engine.rehearsal.share_out", lambda tasks: [task() for task in tasks.values()])
    engine = Engine(llama, sampling={"max_new_tokens": 40}, device="cpu", **sections)
    engine.generate(["one two three " * 9, "four"])
    assert rehearsed and signatures() == rehearsed


def test_missing_weights_download_during_the_block(monkeypatch, caplog):
    def snapshot_download(name, *, revision, allow_patterns):
        asked.append((name, allow_patterns))
        has_begun.set()
        raise ConnectionError  # left for the loader to explain

    asked, has_begun = [], threading.Event()
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr(files, "read_json", lambda *_: {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    caplog.set_level("INFO", "pipeline")
    with files.downloading_weights(Model(name="nobody/nothing")):
        assert has_begun.wait(30)
    assert asked == [("nobody/nothing", ["1.safetensors", "2.safetensors"])]
    assert caplog.messages == ["Downloading nobody/nothing"]
