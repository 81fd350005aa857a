import threading
import time
from functools import partial

import pyarrow.parquet as pq
import pytest

from pipeline import Job, RedraftError, run
from pipeline.driver import computing
from testbed.stand_in import model_folder

from ..tables import write
from .doubles import Moody


class Stage:
    """A job from tmp_path/in to tmp_path/out, whose model writes its texts in capitals."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.diary, self._patch = folder, folder / "out", folder / "diary", monkeypatch
        self.diary.touch()
        self.behave()

    def behave(self, **options):
        self._patch.setattr(computing, "make_decoder", partial(Moody, diary=self.diary, **options))

    def write(self, name, texts, **columns):
        write(self.folder / "in" / f"{name}.parquet", text=texts, **columns)
        return texts

    def job(self, overrides=None):
        base = {
            "input.paths": [self.folder / "in"],
            "output.path": self.out,
            "model.name": model_folder(self.folder),
            "prompt.user": "{text}",
            "workers": {"count": 1, "shard_rows": 4, "batch_size": 2},
        }
        return Job.load(None, base | (overrides or {}))

    def run(self, overrides=None, **options):
        return run(self.job(overrides), **options)

    def column(self, name="output"):
        return pq.read_table(self.out)[name].to_pylist()

    def shards(self, name):
        return pq.read_table(self.out / "_redraft" / "stats.parquet")[name].to_pylist()

    def decoded(self):
        """Since the last call."""
        texts = self.diary.read_text().splitlines()
        self.diary.write_text("")
        return texts


@pytest.fixture
def stage(tmp_path, monkeypatch):
    return Stage(tmp_path, monkeypatch)


def rows(count, word="row"):
    return [f"{word} {row}" for row in range(count)]


def capitals(texts):
    return [text.upper() for text in texts]


def in_background(action):
    outcome = []

    def attempt():
        try:
            outcome.append(action())
        except RedraftError as error:
            outcome.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    return lambda: (thread.join(), outcome[0])[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
