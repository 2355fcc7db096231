"""The fork server's early start under `pyflyte-execute`."""

import os
import subprocess
import sys

import pytest

from flytekitplugins.torchelastic.pod import NCCL_VARIABLES
from tests.harness import operator
from tests.harness.flyte import Attempt

SOURCE = """
import psutil

if "pyflyte-execute" in sys.argv[0] and "RANK" not in os.environ:
    os.environ |= {{"EARLY": " ".join(str(each.pid) for each in psutil.Process().children()), **{variables!r}}}

@task(task_config=Elastic(start_method={method!r}))
def work() -> dict[str, int]:
    import torch

    early = int(os.environ["EARLY"])
    facts = {{"serves": early == os.getppid(), "lives": psutil.pid_exists(early), "optimize": sys.flags.optimize}}
    return {{name: int(fact) for name, fact in facts.items()}} | {{"threads": torch.get_num_threads()}}
"""


@pytest.mark.parametrize(
    ("method", "variables", "expected"),
    [
        ("forkserver", {}, {"serves": 1, "lives": 1, "optimize": 0}),
        ("forkserver", {"PYTHONOPTIMIZE": "1"}, {"serves": 1, "lives": 1, "optimize": 1}),
        ("fork", {}, {"serves": 0, "lives": 0, "optimize": 0}),
    ],
)
def test_it_is_there_before_the_users_module_and_still_gets_its_variables(
    define, tmp_path, method, variables, expected
):
    work = define(SOURCE.format(method=method, variables=variables | {"OMP_NUM_THREADS": "1"})).work
    assert operator.run(Attempt(tmp_path, work)).verdict.outputs == {"o0": expected | {"threads": 1}}


def test_any_other_import_of_flytekit_starts_nothing_and_imports_nothing_heavy():
    code = (
        "import flytekit, psutil, sys; "
        "heavy = ('torch', 'flytekitplugins.torch', 'flytekitplugins.kfpytorch'); "
        "print(psutil.Process().children(), sorted(name for name in sys.modules if name.startswith(heavy)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | dict.fromkeys(NCCL_VARIABLES, "1"))
    ours = [f"flytekitplugins.torchelastic{part}" for part in ("", ".launch", ".launch.head_start")]
    assert printed.decode().strip() == f"[] {ours}"
