"""Answers in a fixed shape: whether they fit, whether speculation changes them, and what the shape costs.

The same rows and prompt run with and without the schema, in turns. Speed is output tokens over the whole time.
"""

import argparse
import json
import time
from statistics import median
from typing import Any

import jsonschema
import torch

from pipeline import Completion, Engine
from pipeline.config.speculation import Speculation
from testbed.workloads import Workload

from .common import backend_of, chosen_workloads, count, parser, show, show_header, spread

SCHEMA = {
    "type": "object",
    "properties": {
        "rewrite": {"type": "string"},
        "topic": {"enum": ["payment", "termination", "liability", "other"]},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 3},
    },
    "required": ["rewrite", "topic", "keywords"],
    "additionalProperties": False,
}
_SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {}, "sampled": {"temperature": 0.7, "top_p": 0.9}}


def timed(engine: Engine, workload: Workload, strategies: str) -> tuple[list[Completion], float]:
    """The completions and their tokens a second, from an engine that has learnt and cached nothing."""
    backend = backend_of(engine)
    backend.reconfigure(Speculation.model_validate({"strategies": strategies}), backend.info.batch_size)
    started = time.perf_counter()
    completions = engine.generate(workload.rows)
    return completions, sum(done.output_tokens for done in completions) / (time.perf_counter() - started)


def fits(text: str | None) -> bool:
    try:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text or ""))
    except ValueError:
        return False


def measure(arguments: argparse.Namespace, workload: Workload, label: str) -> None:
    sampling = {"max_new_tokens": workload.max_new_tokens, **_SAMPLINGS[label]}
    free, shaped = (
        Engine(arguments.model, workload.prompt, sampling=sampling | shape, fields=workload.fields)
        for shape in ({}, {"json_schema": SCHEMA})
    )
    free_speeds, speeds = [], []
    for _ in range(arguments.repeats):
        free_rows, speed = timed(free, workload, "auto")
        free_speeds.append(speed)
        rows, speed = timed(shaped, workload, "auto")
        speeds.append(speed)
    undrafted, _ = timed(shaped, workload, "none")
    ok = [done for done in rows if done.status == "ok"]
    show(
        f"{workload.name}, {label}",
        f"{len(ok)} of {len(rows)}",
        f"{sum(fits(done.text) for done in ok)} of {len(ok)}",
        sum(done.status == "error" for done in rows),
        f"{sum(own.tokens == other.tokens for own, other in zip(rows, undrafted, strict=True))} of {len(rows)}",
        *(f"{sum(done.output_tokens for done in own) / len(own):.0f}" for own in (free_rows, rows)),
        spread(free_speeds),
        spread(speeds),
        f"{median(speeds) / median(free_speeds):.2f}",
    )


def main() -> None:
    options = parser(__doc__, ["plain"])
    options.add_argument("--rows", type=count, default=128)
    arguments = options.parse_args()
    torch.set_num_threads(1)
    show_header(
        *("workload", "ok", "ok rows that fit", "errors", "same without speculation"),
        *("tokens a row, free", "with the schema", "tokens/s, free", "with the schema", "ratio"),
    )
    for workload in chosen_workloads(arguments, arguments.rows):
        for label in _SAMPLINGS:
            measure(arguments, workload, label)


if __name__ == "__main__":
    main()
