"""Kernels compute what numba's own do, and the processes of a machine share one compilation."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.compiling import hot, kernel, share_out

ROOT = Path(__file__).parents[1]
PROGRAM = """
import json, logging
from pipeline.compiling import hot, kernel

@hot
def double(number):
    return 2 * number

@kernel
def total(count):
    return sum([double(number) for number in range(count)])

logging.basicConfig(level="INFO")
print(flush=True)
input()
print(json.dumps({"total": total(4), "compiled": len(total.stats.cache_misses), "in": total.stats.cache_path}))
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))


def test_a_helper_is_compiled_once_for_all_constants_and_python_can_still_call_it():
    @hot
    def element(array, at):
        return array[at]

    @kernel
    def first_three(array):
        return element(array, 0) + element(array, 1) + element(array, 2)

    numbers = np.array([1, 20, 300])
    assert first_three(numbers) == 321
    assert len(element._callee.signatures) == 1 and not element.signatures
    assert element(numbers, 1) == 20 and gc.isenabled()


def test_options_and_errors_pass_through_a_helper():
    @kernel
    def strict(number):
        return 1 / number

    @kernel(error_model="numpy")
    def lenient(number):
        return 1 / number

    @kernel
    def either(number, is_strict):
        return strict(number) if is_strict else lenient(number)

    assert either(0.0, False) == np.inf
    with pytest.raises(ZeroDivisionError):
        either(0.0, True)


def test_of_two_processes_one_compiles_and_says_so_even_where_the_install_cant_be_written(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    variables = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path / "home")}
    variables.pop("NUMBA_CACHE_DIR", None)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [
        subprocess.Popen([sys.executable, tmp_path / "program.py"], env=variables, text=True, **pipes) for _ in range(2)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # both begin together
        print(file=process.stdin, flush=True)
    outputs = [process.communicate() for process in processes]
    results = [json.loads(stdout) for stdout, _ in outputs]

    assert [result["total"] for result in results] == [12, 12]
    assert sorted(result["compiled"] for result in results) == [0, 1]
    assert ["Compiling" in stderr for _, stderr in outputs] == [bool(result["compiled"]) for result in results]
    assert Path(results[0]["in"]).is_relative_to(tmp_path / "home")


def test_a_task_that_another_is_running_is_left_to_it():
    done = []
    others = {"first": lambda: done.append("first"), "second": lambda: done.append("second")}
    share_out({"first": lambda: share_out(others)})
    assert done == ["second"]
    share_out(others)
    assert done == ["second", "first", "second"]
