"""A run's figures for Prometheus. Ray serves them from the driver's node, with the prefix `ray_`."""

from collections.abc import Mapping

from ray.util import metrics


class Metrics:
    def __init__(self, run_id: str) -> None:
        def counter(name: str, description: str, tag: str) -> tuple[metrics.Counter, str]:
            return metrics.Counter(f"redraft_{name}", description, ("run", tag)).set_default_tags(run), tag

        def gauge(name: str, description: str) -> metrics.Gauge:
            return metrics.Gauge(f"redraft_{name}", description, ("run",)).set_default_tags(run)

        run = {"run": run_id}
        self._rows = counter("rows", "Rows stored, by status.", "status")
        self._tokens = counter("tokens", "Tokens of the stored rows: prompt, output, drafted and accepted.", "kind")
        self._failures = counter("failures", "Workers lost, by cause.", "cause")
        self._acceptance = gauge("acceptance_rate", "Accepted draft tokens, as a share of those verified.")
        self._workers = gauge("workers", "Workers that hold a GPU or cores.")
        self._rows_left = gauge("rows_left", "Rows still to be rewritten.")
        self._drafted = self._accepted = 0

    def count_stored(self, rows: Mapping[str, int], tokens: Mapping[str, int]) -> None:
        _add(*self._rows, rows)
        _add(*self._tokens, tokens)
        self._drafted += tokens["drafted"]
        self._accepted += tokens["accepted"]
        if self._drafted:
            self._acceptance.set(self._accepted / self._drafted)

    def count_failure(self, cause: str) -> None:
        _add(*self._failures, {cause: 1})

    def show_state(self, workers: int, rows_left: int) -> None:
        self._workers.set(workers)
        self._rows_left.set(rows_left)


def _add(counter: metrics.Counter, tag: str, counts: Mapping[str, int]) -> None:
    for value, count in counts.items():
        if count:  # Ray refuses 0
            counter.inc(count, {tag: value})
