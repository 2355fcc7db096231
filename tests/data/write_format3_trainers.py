import sys
import tarfile
from pathlib import Path

from tests.harness import operator
from tests.harness.flyte import Attempt, define

FOLDER = Path("/tmp/format3-trainers")
SOURCE = """
import torch.distributed as dist
from flytekit import current_context
from tests.harness import released_trainers

@task(task_config=Elastic(nproc_per_node=2, keep_checkpoints=1))
def released() -> None:
    dist.init_process_group("gloo")
    released_trainers.leave_each(Path(current_context().working_directory))
"""

operator.run(Attempt(FOLDER, define(FOLDER, SOURCE).released))
with tarfile.open(sys.argv[1], "w:gz") as archive:
    archive.add(FOLDER / "raw-0", "raw-0")
