import shutil

import pytest

from .steps import put, read, start


@pytest.fixture
def rows_of(tmp_path, job_with):
    def rows(files, overrides=None):
        for folder in "in", "out":
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        put(tmp_path / "in", files)
        return read(start(job_with(overrides)))

    return rows
