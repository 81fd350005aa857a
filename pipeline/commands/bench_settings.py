"""What a benchmark is asked to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..config.job import Job
from ..config.speculation import Speculation
from ..config.strategies import strategy_name
from ..errors import JobError

PLAIN = "none"
_MOST_ROWS_IN_FLIGHT = 65536


@dataclass(frozen=True)
class Request:
    speculations: dict[str, Speculation]  # by label, plain decoding first
    batch_sizes: tuple[int, ...]  # empty: what the job would use
    repeats: int


def make_request(
    job: Job, strategies: Sequence[str] | None, batch_sizes: Sequence[int] | None, rows: int, repeats: int,
) -> Request:  # fmt: skip
    """An entry of `strategies` is a name, or a chain of names joined by `+`."""
    if isinstance(strategies, str):
        raise JobError(f"strategies must be a list of names, such as ['{strategies}'].")
    for option, values in ("--rows", [rows]), ("--repeats", [repeats]), ("--batch-sizes", batch_sizes or ()):
        for value in values:
            if not isinstance(value, int) or not 1 <= value <= _MOST_ROWS_IN_FLIGHT:
                raise JobError(f"{option} takes whole numbers from 1 to {_MOST_ROWS_IN_FLIGHT}; got {value!r}.")
    if not strategies:
        strategies = [label(job.speculation) if job.speculation.chain() else "auto"]
    chosen = (_speculation(job, [strategy_name(name) for name in chain.split("+")]) for chain in [PLAIN, *strategies])
    sizes = batch_sizes or ([] if job.workers.batch_size == "auto" else [job.workers.batch_size])
    return Request({label(entry): entry for entry in chosen}, tuple(sorted(set(sizes))), repeats)


def label(speculation: Speculation) -> str:
    return "+".join(entry.name for entry in speculation.strategies)


def strategy_entries(speculation: Speculation) -> list[Any]:
    """As a job file has them."""
    entries = (entry.model_dump(exclude_unset=True) for entry in speculation.strategies)
    return [entry["name"] if len(entry) == 1 else {"name": entry["name"], **entry} for entry in entries]


def _speculation(job: Job, names: list[str]) -> Speculation:
    """The job's own section with another chain. A strategy that the job names keeps its settings."""
    if names == [PLAIN]:
        return Speculation.model_validate({"strategies": names})
    if "+".join(names) == label(job.speculation):
        return job.speculation
    own = dict(zip(label(job.speculation).split("+"), strategy_entries(job.speculation), strict=True))
    values = job.model_dump(exclude_unset=True)
    values["speculation"] = values.get("speculation", {}) | {"strategies": [own.get(name, name) for name in names]}
    try:
        return Job(**values).speculation
    except JobError as error:
        raise JobError(f"--strategies {'+'.join(names)}: {error}") from None
