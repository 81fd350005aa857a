"""What a run stores about an input file that is a part of another run's output."""

from typing import NamedTuple


class EarlierStep(NamedTuple):
    """How a job reads the run whose output is its input. It is decided when the job first runs."""

    column: str  # that run's output.column
    renamed: dict[str, str]  # its columns that have another name in this job
    text_field: str  # the field that this job rewrites
    rewrite_fields: tuple[str, ...]  # the fields of this job that stand for the earlier rewrite

    def name_of(self, column: str) -> str:
        return self.renamed.get(column, column)
