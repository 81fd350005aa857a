"""Times `redraft run` on 16 short rows: the first start, which compiles the kernels, and later ones.

Each checkout is copied without its compiled kernels. The model's download is not timed: it is fetched beforehand, and
the runs are offline. Python's own bytecode is there, as after `pip install`.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from huggingface_hub import snapshot_download

from pipeline import Job

from .common import count, show, show_header

ROOT = Path(__file__).parents[1]
JOB = ROOT / "jobs" / "notices.yaml"

# Reads the libraries from disk once, so that the checkout which comes first doesn't pay for both.
_WARM_UP = "import numba, pyarrow.parquet, ray, transformers.models.llama.modeling_llama"


class Checkout:
    def __init__(self, source: Path, folder: Path) -> None:
        shutil.copytree(source / "pipeline", folder / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1)
        self._folder = folder
        self.seconds: list[float] = []
        self.texts: list[list[str]] = []  # of each run

    def run(self, job: Path) -> None:
        output = self._folder / f"run-{len(self.seconds)}"
        started = time.perf_counter()
        _python(self._folder, "-m", "pipeline", "run", str(job), "--output", str(output))
        self.seconds.append(time.perf_counter() - started)
        self.texts.append(pq.read_table(output)[Job.load(job).output.column].to_pylist())


def _python(folder: Path, *arguments: str) -> None:
    unset = ("NUMBA_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    variables |= {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="FOLDER", help="another checkout, to time in turn with this one")
    parser.add_argument("--job", type=Path, default=JOB, help="its model must be on the hub")
    parser.add_argument("--repeats", type=count, default=2, help="of the later start")
    arguments = parser.parse_args()
    sources = [ROOT, *filter(None, [arguments.beside])]
    job = arguments.job.resolve()

    model = Job.load(job).model
    snapshot_download(model.name, revision=model.revision, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    _python(ROOT, "-c", _WARM_UP)
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = [Checkout(source, Path(scratch, str(at))) for at, source in enumerate(sources)]
        for _ in range(1 + arguments.repeats):
            for checkout in checkouts:
                checkout.run(job)

    times = [(checkout.seconds[0], median(checkout.seconds[1:])) for checkout in checkouts]
    show_header("checkout", "first start, s", f"later start, s (median of {arguments.repeats})")
    for name, own in zip(["this one", arguments.beside], times, strict=False):
        show(name, *(f"{seconds:.1f}" for seconds in own))
    if arguments.beside:
        show("ratio", *(f"{ours / theirs:.2f}" for ours, theirs in zip(*times, strict=True)))
    by_row = list(zip(*(texts for checkout in checkouts for texts in checkout.texts), strict=True))
    same = sum(len(set(texts)) == 1 for texts in by_row)
    print(f"{same} of {len(by_row)} rows got the same text in every run. The model's download is not timed.")


if __name__ == "__main__":
    main()
