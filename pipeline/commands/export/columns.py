"""The columns of an exported table: the run's own and its answers' fields, or those that `--columns` names."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...config.fields import find_column
from ...errors import JobError, listing, suggest
from ...output.parts import stored_result_fields
from ...storage.schemas import field_paths
from ..lineage import Run
from .answers import AnswerColumns, answers_in_json

log = logging.getLogger(__name__)


class TableColumns:
    """Every part gets the same `schema`."""

    def __init__(self, run: Run, shards: Sequence[int], typed: Sequence[str]) -> None:
        settings = run.manifest.settings[0]
        planned = [*run.manifest.kept, *stored_result_fields(settings)]
        fields = list(run.folder.read_part(shards[0]).schema) if shards else planned  # parquet changes some types
        self._answers = None
        if answers_in_json(settings):
            answers = (run.folder.read_part(shard, [run.column]).column(0) for shard in shards)
            self._answers = AnswerColumns(settings, answers, [field.name for field in fields])
            # Those of a schema are what the job is for, so they come before the raw answer and its statistics.
            at = len(run.manifest.kept) if settings.decisive["sampling.json_schema"] else len(fields)
            fields[at:at] = self._answers.fields
        paths = field_paths(pa.schema(fields))
        keys = self._answers.names if self._answers else {}
        names = _find_columns(typed, list(paths), keys) if typed else [field.name for field in fields]
        self._steps = [paths[name][0] for name in names]
        self.schema = pa.schema([(name, paths[name][1]) for name in names])

    def of(self, part: pa.Table) -> pa.Table:
        if self._answers:
            part = self._answers.add_to(part)
        columns = [pc.struct_field(part[name], inner) if inner else part[name] for name, *inner in self._steps]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def summary(self) -> dict[str, Any]:
        return {"columns": self.schema.names, **(self._answers.summary() if self._answers else {})}


def _find_columns(typed: Sequence[str], known: Sequence[str], keys: Mapping[str, str]) -> list[str]:
    """Each entry is a name or several with commas between them. A name may hold spaces, or even a comma.

    `keys` has the column for each key of the answers.
    """
    names = []
    for entry in typed:
        for name in [entry] if find_column(entry, known) else filter(None, map(str.strip, entry.split(","))):
            found = keys[name] if name in keys and name not in known else find_column(name, known)
            if found is None:
                raise JobError(
                    f"--columns names '{name}', but there is no such column.{suggest(name, known)}\n"
                    f"The columns are: {listing(known, 60)}."
                )
            if keys.get(name, found) != found:
                log.warning(f"'{name}' is a column of the run. The answers' field of that name is '{keys[name]}'.")
            names.append(found)
    if not names:
        raise JobError("--columns names no column. Give their names, as in --columns id,output.")
    return list(dict.fromkeys(names))
