import json
import time

import numpy as np
import pytest
from click.testing import CliRunner

from pipeline.cache.publish import Change, Contribution, missing_shards, publish
from pipeline.cache.store import Store
from pipeline.cache.versions import Source
from pipeline.cli.main import main
from pipeline.cluster.executor import map_here
from pipeline.config.sections import Cache
from pipeline.model.loading import fingerprint
from pipeline.ngram.passages import Passages, frame

from ..tiny import stock


@pytest.fixture
def store_with(tmp_path, llama):
    """Gives the tiny model's store in tmp_path/caches, or at `url`."""
    return lambda **keys: Store(Cache(**{"url": str(tmp_path / "caches"), **keys}), fingerprint(stock(llama)[1]))


@pytest.fixture
def command(tmp_path, llama):
    """Runs `redraft cache ...` on that store, and returns its JSON."""

    def invoke(*arguments, status=0):
        name, *rest = map(str, arguments)
        model = [] if any(word.startswith("--model") for word in rest) else ["--model", str(llama)]
        common = ["cache", name, *model, "--set", f"cache.url={tmp_path / 'caches'}", *rest]
        result = CliRunner().invoke(main, [*common, "--json"], catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        if name in ("list", "show", "evaluate", "export") and not status:
            assert CliRunner().invoke(main, common, catch_exceptions=False).stdout.strip()
        return json.loads(result.stdout)

    return invoke


def contribution(name, rows=20, days_old=0, **options):
    """A change that adds a made-up run of 30 tokens a row."""
    random = np.random.default_rng(list(name.encode()))
    passages = Passages.of([frame(random.integers(300, size=6), random.integers(300, size=30)) for _ in range(rows)])
    source = Source(id=name, kind="run", label=f"/runs/{name}", written_at=time.time() - days_old * 86400)

    def additions(base):
        return [Contribution.of(source, passages)] if missing_shards(base, name, [0]) else []

    return Change(name, additions, **options)


def add(store, name, **options):
    return publish(store, contribution(name, **options), map_here)


def names_in(version):
    return sorted(source.id for source in version.sources)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
