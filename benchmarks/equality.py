"""How many greedy texts equal those of transformers' `generate`, and how many speculation changes, by dtype."""

import json
import sys
import tempfile
from pathlib import Path

from .workloads import json_from, parser, show, show_header, workload


def main() -> None:
    options = parser(__doc__, ["proofread", "rename", "plain"])
    options.add_argument("--rows", type=int, default=32)
    options.add_argument("--dtypes", nargs="+", default=["float32"])
    arguments = options.parse_args()
    show_header(
        "workload", "dtype", "rows", "plain = float32 generate", "drafted = float32 generate", "drafted = plain"
    )
    for name in arguments.workloads:
        load = workload(arguments, name)
        with tempfile.TemporaryDirectory() as folder:
            saved, script = Path(folder, "tokens.json"), arguments.data / "peers" / "peers.py"
            settings = ["--model", load.model, "--rows", arguments.rows, "--save", saved]
            json_from([sys.executable, *map(str, [script, "hf", load.path, *settings])])
            stock = json.loads(saved.read_text())
        for dtype in arguments.dtypes:
            engines = (load.engine({"dtype": dtype}, speculation={"strategies": [own]}) for own in ("none", "auto"))
            plain, drafted = (
                [list(done.tokens) for done in own.generate(load.rows(arguments.rows))] for own in engines
            )
            pairs = (plain, stock), (drafted, stock), (drafted, plain)
            show(name, dtype, len(stock), *(sum(map(list.__eq__, *pair)) for pair in pairs))


if __name__ == "__main__":
    main()
