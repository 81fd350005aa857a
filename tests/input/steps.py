"""The steps from files to a shard's rows, without Ray."""

from pipeline.cluster.placement import WorkerLayout
from pipeline.driver.plan import plan_run
from pipeline.driver.run import store_plan
from pipeline.input.reader import ShardReader


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def start(job):
    """What the driver does before it deals shards."""
    run_plan = plan_run(job)
    with run_plan.folder.leased() as lease:
        store_plan(run_plan, run_plan.manifest(WorkerLayout(1, 1, 0, 1)), lease)
    return run_plan.folder.read_manifest()


def read(manifest):
    spans = tuple((manifest.files[file], start, stop) for shard in manifest.shards for file, start, stop in shard)
    return ShardReader(manifest.kept, manifest.fields).read(spans)


def packs(tmp_path):
    return sorted((tmp_path / "out" / "_redraft" / "staged").glob("*"))
