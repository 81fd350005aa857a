"""A preview's estimate beside the real run. Both need an idle machine.

python -m benchmarks.estimate --workloads history [--run FINISHED_OUTPUT]
"""

import sys
from pathlib import Path
from typing import Any

from pipeline import status
from pipeline.commands.preview import preview_job
from pipeline.commands.report.timeline import timeline
from pipeline.output.folder import OutputFolder
from pipeline.output.status import finished_statistics

from . import workloads

_TOLERANCE = 0.25


def finished_run(output: Path) -> dict[str, Any]:
    summary, folder = status(output), OutputFolder(str(output))
    manifest = folder.read_manifest()
    if not manifest or not summary["complete"]:
        sys.exit(f"The run in {output} is unfinished.")
    return summary | {"generate_seconds": timeline(finished_statistics(folder, manifest).values()).seconds}


def main() -> None:
    parser = workloads.parser(__doc__, ["history"])
    parser.add_argument("--run", type=Path, help="a finished run of the one workload, instead of a new one")
    parser.add_argument("--rows", type=int, default=3)
    parser.set_defaults(repeats=1)
    options, errors = parser.parse_args(), []
    workloads.show_header("workload", "figure", "estimate", "run", "error")
    for name in options.workloads:
        workload = workloads.workload(options, name)
        real = finished_run(options.run) if options.run else workload.run()
        for _ in range(options.repeats):
            guess = preview_job(workload.job("memory://unused"), rows=options.rows)["estimate"]
            guess["generate_seconds"] = 3600 * guess["hours"]
            for key in "prompt_tokens", "output_tokens", "generate_seconds":
                errors.append(guess[key] / real[key] - 1)
                workloads.show(name, key, f"{guess[key]:,.0f}", f"{real[key]:,.0f}", f"{errors[-1]:+.1%}")
            print(f"from {guess['sample']['rows_rewritten']} rewrites, for {guess['workers']} workers", file=sys.stderr)
    if max(map(abs, errors)) > _TOLERANCE:
        sys.exit(f"An estimate is off by more than {_TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
