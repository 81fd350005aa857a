"""The rows that a preview tokenizes, the same on every call."""

import random

import pyarrow as pa

from ..batch.columns import parse_prompts
from ..batch.messages import Order
from ..batch.plan import match_input
from ..batch.reading import ShardReader
from ..batch.survey import survey_input
from ..benchmark.sample import spread
from ..config.fields import PromptTemplates
from ..config.job import Job
from ..errors import JobError, listing
from .messages import Row

_MOST_ROWS = 4096
_FEWEST_ROWS = 64
_TEXT_BYTES = 16 << 20


def draw_sample(job: Job, at_least: int) -> tuple[PromptTemplates, list[Row], int]:
    """The job's prompts, rows from across its input in random order, and how many rows the job has."""
    files = survey_input(job)
    templates, planned = parse_prompts(job, files), match_input(job, None, files)
    if not planned.rows:
        raise JobError(f"The input {listing(job.input.paths)} has no rows to preview.")
    affordable = int(_TEXT_BYTES * planned.rows / max(1.0, planned.text_bytes))
    spans = spread(planned.files, max(at_least, _FEWEST_ROWS, min(_MOST_ROWS, affordable)))
    read = ShardReader(pa.schema([]), templates.fields).read(Order(0, tuple(spans), 1))
    rows = list(map(Row, read.fields, read.sources))
    random.Random(0).shuffle(rows)
    return templates, rows, planned.rows
