"""An embedded Ray's workers are forked with their imports done, and say what they wait for."""

import logging
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from pipeline.cluster.forkserver import ForkServer
from pipeline.cluster.placement import WorkerLayout
from pipeline.cluster.start import connect, preload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")

SCRIPT = "import os, sys; open(sys.argv[1], 'w').write(f\"{'colorsys' in sys.modules} {os.environ['COLOUR']}\")"


def ends(process):
    return not psutil.wait_procs([process], timeout=15)[1] or process.status() == psutil.STATUS_ZOMBIE


@contextmanager
def pool_on(cluster, build):
    from pipeline.cluster.pool import Pool

    with closing(Pool(WorkerLayout(1, 1, 0, 1), cluster.worker_environment, build)) as pool:
        yield pool


def next_event(pool):
    return next(events[0] for _ in range(120) if (events := pool.events(timeout=1)))


def test_a_worker_is_forked_reports_while_it_loads_and_ends_when_it_is_released(caplog, monkeypatch):
    def build(resources):
        logging.getLogger("pipeline.model").info("Fetching the weights")
        return lambda: (os.getpid(), "colorsys" in sys.modules, os.path.expanduser("~"))

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 0}')
    caplog.set_level(logging.INFO, "pipeline")
    earlier = set(psutil.Process().children())
    with preload(["colorsys"], None) as forkserver, connect(None, forkserver) as cluster:
        children = set(psutil.Process().children()) - earlier
        [server] = [child for child in children if "--serve" in child.cmdline()]
        assert {child.name() for child in children - {server}} == {"gcs_server", "raylet"}
        with pool_on(cluster, build) as pool:
            pool.add_worker()
            name = next_event(pool).worker
            assert caplog.messages.count("Fetching the weights") == 1
            pool.call(name, "__call__")
            pid, has_module, home = next_event(pool).value
            worker = psutil.Process(pid)
            assert worker.parent() == server and has_module and home == os.path.expanduser("~")

            pool.release(name)
            assert ends(worker) and server.status() != psutil.STATUS_ZOMBIE
    assert not server.is_running()


@pytest.mark.parametrize(("modules", "is_forked"), [(["colorsys"], True), (["colorsys", "no_such_module"], False)])
def test_a_script_gets_its_arguments_and_environment_even_if_an_import_fails(tmp_path, modules, is_forked):
    (tmp_path / "script.py").write_text(SCRIPT)
    with closing(ForkServer(modules, [])) as server, server.in_place_of(str(tmp_path / "script.py")) as script:
        subprocess.run([sys.executable, script, tmp_path / "out"], env=os.environ | {"COLOUR": "red"}, check=True)
    assert (tmp_path / "out").read_text() == f"{is_forked} red"


def test_the_server_ends_with_a_driver_that_is_killed_while_it_imports(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(60)")
    program = (
        "from pipeline.cluster.forkserver import ForkServer\n"
        f"server = ForkServer(['slow'], [{str(tmp_path)!r}]); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2], **pipes) as driver:
        driver.stdout.readline()
        [server] = driver.children()
        driver.kill()
    assert ends(server)


def test_nothing_is_imported_for_a_cluster_elsewhere():
    with preload(["colorsys"], "127.0.0.1:1") as forkserver:
        assert forkserver is None
