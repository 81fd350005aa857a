from pathlib import Path

import pytest

from pipeline import Job
from pipeline.input.columns import kept_schema, parse_prompts
from pipeline.input.discovery import discover_input

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize("name", ["proofread", "plain-english", "code-edit", "long-documents"])
def test_a_sample_job_fits_its_data(name):
    job = Job.load(JOBS / f"{name}.yaml")
    files = discover_input(job)
    assert sum(file.rows for file in files) > 1
    assert set(parse_prompts(job, files).fields) <= set(kept_schema(job, files).names)
