import sys
import tarfile
from pathlib import Path

from tests.harness import operator
from tests.harness.flyte import Attempt, define

FOLDER = Path("/tmp/format3")
SOURCE = """
import torch
from flytekit import current_context
from flytekitplugins.torchelastic import save_checkpoint
from tests.harness import released as states

@task(task_config=Elastic(nproc_per_node=2))
def released() -> None:
    rank = int(os.environ["RANK"])
    folder = Path(current_context().working_directory, f"model-{rank}")
    folder.mkdir()
    (folder / "weights").write_bytes(bytes(range(256)))
    save_checkpoint(folder, 1, series="folder")
    save_checkpoint(states.nested_lists(), 1, series="lists")
    # What a program saved once it had resumed from those lists.
    save_checkpoint(states.nested_lists(), 1, series="lists").result().load(wrapped := {})
    save_checkpoint(wrapped, 2, series="lists")
    objects = {"run": states.Run(*states.training(3)), "learners": [states.Learner(*states.training(3))]}
    save_checkpoint(objects, 3, series="objects")
    save_checkpoint(states.eight_bit_training(3), 3, series="8-bit")
    save_checkpoint({"own": torch.full([2], float(rank))}, 1, series="differing")
    for step in (2, 3):
        model, optimizer = states.training(step)
        model.unused = torch.nn.Parameter(torch.tensor(torch.nan))
        save_checkpoint({"model": model, "optimizer": optimizer}, step)
"""

operator.run(Attempt(FOLDER, define(FOLDER, SOURCE).released))
with tarfile.open(sys.argv[1], "w:gz") as archive:
    archive.add(FOLDER / "raw-0", "raw-0")
