"""A catalog holds full addresses, so the test that reads the archive replaces FOLDER in them."""

import sys
import tarfile
from pathlib import Path

from tests.harness import operator
from tests.harness.flyte import Attempt, define

FOLDER = Path("/tmp/format2")
SOURCE = """
import torch
import torch.distributed as dist
from flytekitplugins.torchelastic import save_checkpoint
from tests.harness import parallel

@task(task_config=Elastic(nproc_per_node=4))
def released() -> None:
    dist.init_process_group("gloo")
    parallel.save("stages", stage=2, data=-1)
    parallel.save("experts", expert=2, part=-1)
    parallel.save("tp", data=-1, tp=2)
    parallel.save("hsdp", data=2, shard=-1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    values = {"sum": model(torch.ones(2)).sum().item(), "pair": (torch.ones(1), 2), "sparse": torch.eye(2).to_sparse()}
    save_checkpoint({"parts": (model, optimizer), "rank": dist.get_rank(), **values}, 7)
"""

operator.run(Attempt(FOLDER, define(FOLDER, SOURCE).released))
with tarfile.open(sys.argv[1], "w:gz") as archive:
    archive.add(FOLDER / "raw-0", "raw-0")
