"""Whether this machine can use its GPU, and if not, what it lacks."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from ...errors import brief
from ..slow_paths import SlowPaths

_DRIVERS = {"12": 525, "13": 580}  # the oldest NVIDIA driver for each major version of CUDA
_BFLOAT16_CAPABILITY = (8, 0)  # Ampere


def usable_device(device: torch.device, *, allow_slow_paths: bool) -> torch.device:
    """`device`, unless it is a GPU that torch can't compute on. That is an error, or if allowed, gives the CPU."""
    if device.type != "cuda" or not (fault := find_fault(device)):
        return device
    cause, fix = fault
    SlowPaths(allow_slow_paths).take(
        f"torch can't use the GPU: {cause}.",
        fix=f"{fix}, or set workers.gpus: 0 for a job that is meant for CPUs.",
        instead="with the CPU",
    )
    return torch.device("cpu")


def find_fault(device: torch.device) -> tuple[str, str] | None:
    """Why torch can't compute on this GPU, and the fix. None if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA", "Install a CUDA build of torch"
    try:
        # `is_available` would hide the cause, and is true for a card that this build has no kernels for.
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # CUDA's errors come as several types
        if "out of memory" in str(error):
            return "its memory is full", "End the program that holds it, which nvidia-smi names"
        cuda = torch.version.cuda or ""
        oldest = _DRIVERS.get(cuda.partition(".")[0])
        driver = f"NVIDIA driver {oldest} or later" if oldest else "a driver for it"
        return brief(error).rstrip("."), (
            f"This torch is built for CUDA {cuda}, which needs {driver}. Check the driver and the card with nvidia-smi "
            "where the worker runs, and install a build of torch that supports both"
        )
    return None


def has_bfloat16(device: torch.device) -> bool:
    """False for a GPU that only emulates it, such as a T4."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _BFLOAT16_CAPABILITY


def triton_fix() -> str | None:
    """What to install for Triton, which builds a Python extension in C when it first launches a kernel."""
    if not find_spec("triton"):
        return "Install the version of triton that this torch asks for."
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler ({' or '.join(compilers)})")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing.append("Python's headers")
    if not missing:
        return None
    return (
        f"Triton needs {' and '.join(missing)}, which this machine lacks. "
        f"On Debian or Ubuntu: apt-get install gcc libc6-dev python{sysconfig.get_python_version()}-dev."
    )
