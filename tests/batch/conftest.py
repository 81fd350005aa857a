import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import Job


def write(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def sentences(count):
    return [f"Party {row} shall pay {row * 7} dollars." for row in range(count)]


@pytest.fixture
def job_with(tmp_path, llama):
    """Gives a job from tmp_path/in to tmp_path/out, with overrides by dotted key."""
    base = {
        "input.paths": [tmp_path / "in"],
        "output.path": tmp_path / "out",
        "model.name": llama,
        "prompt.user": "Fix: {text}",
        "sampling.max_new_tokens": 12,
    }
    return lambda overrides=None: Job.load(None, base | (overrides or {}))
