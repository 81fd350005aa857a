"""Which changes to a model's files make it another model."""

import json
import os
from pathlib import Path

import pytest

from pipeline import RedraftError
from pipeline.checkpoints.resolve import pin
from pipeline.checkpoints.served import local_file
from pipeline.config.sections import Model
from pipeline.storage.files import Location, locate
from testbed.stand_in import model_folder

MB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    return model_folder(tmp_path)


def revision(folder):
    return pin(Model(name=str(folder))).revision


def save_zeros(folder, sizes):
    """Sparse weights, with a tensor of each size. Returns where each begins in the file."""
    starts = [sum(sizes[:at]) for at in range(len(sizes) + 1)]
    entries = [{"dtype": "U8", "shape": [size], "data_offsets": starts[at : at + 2]} for at, size in enumerate(sizes)]
    header = json.dumps(dict(enumerate(entries))).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / "model.safetensors", 8 + len(header) + starts[-1])
    return [8 + len(header) + start for start in starts]


def overwrite(folder, start, count):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(start)
        file.write(b"x" * count)


def test_results_notes_and_a_trainers_state_are_no_part_of_a_model(folder):
    before = revision(folder)
    for name in "eval_results.json", "trainer_state.json", "training_args.bin", "optimizer.bin", "notes.txt", "run.py":
        (folder / name).write_text("{}")
    assert revision(folder) == before


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "merges.txt", "chat_template.jinja", "spiece.model", "own.py"]
)
def test_a_config_a_tokenizer_and_a_models_own_code_are(folder, name):
    (folder / "config.json").write_text('{"auto_map": {"AutoModel": "own.Model"}}')
    (folder / name).write_text("a")
    before = revision(folder)
    (folder / name).write_text("b")
    assert revision(folder) != before


def test_one_byte_of_small_weights_is_seen(folder):
    save_zeros(folder, [16 * MB])
    before = revision(folder)
    overwrite(folder, 3 * MB, 1)
    assert revision(folder) != before


def test_a_tensor_or_a_stretch_of_large_weights_is_seen_by_reading_little(folder, monkeypatch):
    starts = save_zeros(folder, [1000 * MB, 64, 4000 * MB])
    read = []
    read_range = Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda file, a, b: (read.append(b - a), read_range(file, a, b))[1])
    seen = {revision(folder)}
    assert 0 < sum(read) < MB
    for start, count in (starts[1], 64), (starts[2] + 77 * MB, 32 * MB):
        overwrite(folder, start, count)
        seen.add(revision(folder))
    assert len(seen) == 3
    assert revision(folder) == "files2-acd08d9b5df142152dff1f8dd60325be"  # runs have stored such values


def test_a_worker_refuses_weights_that_have_changed_since_the_driver_pinned_them(folder):
    model = pin(Model(name=str(folder)))
    os.utime(folder / "model.safetensors", (0, 0))  # as a node's own copy may be
    assert model.local_settings().name == str(folder)
    overwrite(folder, 0, 1)
    with pytest.raises(RedraftError, match="has changed since the job began"):
        model.local_settings()


def test_a_model_may_move_to_a_bucket_and_a_node_keeps_no_copy_that_was_written_over(folder, bucket, monkeypatch):
    monkeypatch.setattr("pipeline.checkpoints.fingerprint._WHOLE_BYTES", 1000)
    save_zeros(folder, [MB])
    remote, unchanged = locate(f"{bucket}/model"), revision(folder)
    for byte in 0, 1:
        overwrite(folder, 5000, byte)  # between two samples
        for file in folder.iterdir():
            remote.join(file.name).publish(file.read_bytes())
        model = pin(Model(name=remote.url))
        assert model.revision == unchanged
        for copy in (
            Path(model.local_settings().name, "model.safetensors"),
            local_file(f"{remote.url}/model.safetensors"),
        ):
            assert Path(copy).read_bytes() == (folder / "model.safetensors").read_bytes()
