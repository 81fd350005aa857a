import threading
import time
from functools import partial

import pyarrow.parquet as pq
import pytest

from pipeline import Job, RedraftError
from pipeline.commands.retry import retry_rows
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from testbed.stand_in import load_stand_in, model_folder

from ..tables import write
from .doubles import Moody


class Stage:
    """A job from tmp_path/in to tmp_path/out, whose model writes its texts in capitals."""

    def __init__(self, folder):
        self.folder, self.out, self.diary = folder, folder / "out", folder / "diary"
        self.diary.touch()
        self.behave()

    def behave(self, **options):
        self.load = partial(load_stand_in, backend=partial(Moody, diary=self.diary, **options))

    def write(self, name, texts, **columns):
        write(self.folder / "in" / f"{name}.parquet", text=texts, **columns)
        return texts

    def job(self, overrides=None):
        base = {
            "input.paths": [self.folder / "in"],
            "output.path": self.out,
            "model.name": model_folder(self.folder),
            "prompt.user": "{text}",
            "speculation.strategies": "none",
            "workers": {"count": 1, "shard_rows": 4, "batch_size": 2},
        }
        return Job.load(None, base | (overrides or {}))

    def run(self, overrides=None, restart=False):
        return execute(plan_run(self.job(overrides), restart=restart), load=self.load)

    def retry(self, output, overrides=None, **options):
        return retry_rows(output, overrides or {}, load=self.load, **options)

    def column(self, name="output"):
        return pq.read_table(self.out)[name].to_pylist()

    def shards(self, name):
        return pq.read_table(self.out / "_redraft" / "stats.parquet")[name].to_pylist()

    def decoders(self):
        """The processes in which a MoodyCodec has decoded."""
        return set(map(int, (self.folder / "decoders").read_text().split()))

    def decoded(self):
        """Since the last call."""
        texts = self.diary.read_text().splitlines()
        self.diary.write_text("")
        return texts


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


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
