"""Format 1 holds full addresses, so the test that reads the archive replaces FOLDER in them."""

import sys
import tarfile
from pathlib import Path

from tests.harness import operator
from tests.harness.flyte import OURS, STOCK, Attempt, define

FOLDER = Path("/tmp/format1")
SOURCE = """
import tempfile
import torch.distributed as dist

def write(name, text):
    (file := Path(folder := tempfile.mkdtemp(), name)).parent.mkdir(exist_ok=True)
    file.write_text(text)
    return folder if "/" in name else str(file)

@task(task_config=Elastic(nproc_per_node=2))
def released() -> None:
    checkpoint, rank = flytekit.current_context().checkpoint, int(os.environ["RANK"])
    dist.init_process_group("gloo")
    if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
        checkpoint.write(b"bytes") if rank else checkpoint.save(write("sub/config", "first attempt"))
    for step in "1" if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0" else "23":
        for layer in (0, 1):
            checkpoint.save(write(f"layer{layer}_rank{rank}.pt", step))
    dist.barrier()
    raise RuntimeError

@task(task_config=Elastic())
def stock() -> None:
    flytekit.current_context().checkpoint.save(write("a/b", "1"))
"""

for name, plugin, numbers in (("released", OURS, (0, 1)), ("stock", STOCK, (1,))):
    task, attempt = getattr(define(FOLDER / name, SOURCE, plugin), name), None
    for number in numbers:
        operator.run(attempt := Attempt(FOLDER / name, task, number=number, previous=attempt))
with tarfile.open(sys.argv[1], "w:gz") as archive:
    for folder in sorted(FOLDER.glob("*/raw-*")):
        archive.add(folder, folder.relative_to(FOLDER))
