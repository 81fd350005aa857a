"""Ray's Jobs API: running one of our commands on a cluster's head node."""

import logging
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from ..errors import JobError, RedraftError, brief
from .ray_compat import RAY_VERSIONS, server_ray_version
from .start import environment

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
_POLL_SECONDS = 1
_PATIENCE_SECONDS = 120
_LAUNCHER = f"""import os, sys
from {_PACKAGE.name}.cli.main import main
main([*sys.argv[1:], os.path.join(os.path.dirname(__file__), "job.yaml")])
"""


class Outcome(NamedTuple):
    state: str  # pending, running, succeeded, failed or stopped
    exit_status: int | None
    message: str


class JobServer:
    def __init__(self, address: str) -> None:
        import ray
        from ray.job_submission import JobSubmissionClient

        if not address.startswith(("http://", "https://")):
            raise JobError(f"--address takes the dashboard's URL, such as http://127.0.0.1:8265; got {address}.")
        self.address = address
        logging.getLogger("ray.dashboard").setLevel(logging.WARNING)
        # Either variable would override the address.
        with self._explaining(JobError), environment(dict.fromkeys(["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"], address)):
            self._client: Any = JobSubmissionClient(address)
            self._version = server_ray_version(self._client)
        self._own_version = ray.__version__

    def submit(self, arguments: Sequence[str], job_file: str) -> str:
        """Run `redraft` with `arguments` on a job file with this text, and return the job's id."""
        if not SpecifierSet(RAY_VERSIONS).contains(self._version, prereleases=True):
            raise JobError(
                f"The cluster runs Ray {self._version}, and Redraft needs {RAY_VERSIONS}. "
                f"Install Ray {self._own_version}, the version here, on all its nodes."
            )
        if self._version != self._own_version:
            log.warning(f"The cluster runs Ray {self._version}, not {self._own_version}. The job uses the cluster's.")
        # Not as the working folder: a node that joins replaces that, under the driver too if they share a disk.
        with tempfile.TemporaryDirectory() as scratch, self._explaining(RedraftError):
            module = Path(scratch, "redraft_submitted")
            module.mkdir()
            (module / "job.yaml").write_text(job_file, encoding="utf-8")
            (module / "__main__.py").write_text(_LAUNCHER)
            return self._client.submit_job(
                entrypoint=shlex.join(["python", "-P", "-m", module.name, *arguments]),
                submission_id=f"redraft-{uuid.uuid4().hex[:12]}",
                runtime_env={"py_modules": [str(_PACKAGE), str(module)], "excludes": ["__pycache__"]},
            )

    def outcome(self, job: str) -> Outcome:
        with self._explaining(RedraftError, job):
            info = self._client.get_job_info(job)
        return Outcome(info.status.value.lower(), info.driver_exit_code, info.message or "")

    def follow(self, job: str, on_line: Callable[[str], None]) -> Outcome:
        """Until the job has ended. A tunnel may drop for a while."""
        shown = 0
        reached_at = time.monotonic()
        while True:
            try:
                outcome = self.outcome(job)
                with self._explaining(RedraftError):
                    *lines, unfinished = self._client.get_job_logs(job).split("\n")
            except RedraftError as error:
                if isinstance(error, JobError) or time.monotonic() - reached_at > _PATIENCE_SECONDS:
                    raise
            else:
                reached_at = time.monotonic()
                has_ended = outcome.state not in ("pending", "running")
                if has_ended and unfinished:
                    lines.append(unfinished)
                for line in lines[shown:]:
                    on_line(line)
                shown = max(shown, len(lines))
                if has_ended:
                    return outcome
            time.sleep(_POLL_SECONDS)

    def stop(self, job: str) -> None:
        with self._explaining(RedraftError, job):
            self._client.stop_job(job)

    @contextmanager
    def _explaining(self, kind: type[RedraftError], job: str | None = None) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise JobError(
                f"{self.address} and this machine don't agree on a token. Put the cluster's in RAY_AUTH_TOKEN, or "
                "name its file in RAY_AUTH_TOKEN_PATH. For a cluster without one, set RAY_AUTH_MODE=disabled."
            ) from error
        except Exception as error:  # the client raises its own and its libraries'
            if job and "status code 404" in str(error):
                raise JobError(f"{self.address} has no job '{job}'.") from error
            if "No available agent" in str(error):
                raise kind(
                    f"The head node of {self.address} has no agent to start jobs. Another Ray on that machine may hold "
                    "the agent's port; start the head with a free --dashboard-agent-listen-port."
                ) from error
            raise kind(
                f"Can't use the Jobs API at {self.address}: {brief(error).rstrip('.')}. "
                "Check the address; `ray dashboard cluster.yaml` opens a tunnel to it."
            ) from error
