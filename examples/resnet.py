"""ResNet-18 on an image folder, on as many of 2 to 4 nodes as there are. Needs torchvision.

    pyflyte run examples/resnet.py train --images FOLDER

FOLDER has `train/<class>/` and `val/<class>/`, with the images in them.
"""

import os
from pathlib import Path
from typing import NamedTuple

import flytekit
import torch
import torch.distributed as dist
from flytekit import FlyteDirectory, FlyteFile, Resources, task
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import datasets, models, transforms

from flytekitplugins.torchelastic import Elastic, get_checkpoint, report, save_checkpoint, should_stop


class Trained(NamedTuple):
    model: FlyteFile
    accuracy: float


@task(
    task_config=Elastic(
        nnodes="2:4",
        nproc_per_node="auto",
        max_restarts=3,
        max_preemptions=20,
        dshm_size_limit="8Gi",
        preload=["torchvision"],
    ),
    requests=Resources(cpu="8", mem="32Gi", gpu="1"),
    interruptible=True,
    retries=2,
)
def train(images: FlyteDirectory, epochs: int = 10, side: int = 224, global_batch: int = 256) -> Trained:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = "cuda" if on_gpu else "cpu"
    dist.init_process_group("nccl" if on_gpu else "gloo")
    context, rank, world = flytekit.current_context(), dist.get_rank(), dist.get_world_size()

    # Every rank asks, and each node downloads once.
    root = Path(images.download())
    augment = [transforms.RandomResizedCrop(side, scale=(0.5, 1)), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(side), transforms.CenterCrop(side)]
    training = datasets.ImageFolder(root / "train", transforms.Compose([*augment, transforms.ToTensor()]))
    validation = datasets.ImageFolder(root / "val", transforms.Compose([*centre, transforms.ToTensor()]))

    model = models.resnet18(num_classes=len(training.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # In images, not in batches, since a rank's batch changes with the number of ranks.
    state, step = {"model": model, "optimizer": optimizer, "epoch": 0, "seen": 0}, 0
    if checkpoint := get_checkpoint():
        checkpoint.load(state)
        step = checkpoint.step

    parallel, sampler = torch.nn.parallel.DistributedDataParallel(model), DistributedSampler(training)
    # The global batch stays the same when the job shrinks or grows, so the learning rate can too.
    batch = max(2, global_batch // world)
    for epoch in range(state["epoch"], epochs):
        sampler.set_epoch(epoch)
        left = list(sampler)[state["seen"] // world :]
        loader = DataLoader(
            training, batch, sampler=left, num_workers=4 if on_gpu else 1, drop_last=len(sampler) > batch
        )
        for pixels, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(parallel(pixels.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            step, state["seen"] = step + 1, state["seen"] + batch * world
            report(step, loss=loss)
            if should_stop():
                save_checkpoint(state, step)
                raise SystemExit
        state.update(epoch=epoch + 1, seen=0)
        save_checkpoint(state, step)
        if rank == 0:
            print(f"epoch {epoch + 1}/{epochs} on {world} ranks")

    file = Path(context.working_directory) / "resnet18.pt"
    right = torch.zeros((), device=device)
    with torch.no_grad():
        for pixels, labels in DataLoader(Subset(validation, range(rank, len(validation), world)), batch):
            right += (model.eval()(pixels.to(device)).argmax(1) == labels.to(device)).sum()
    dist.all_reduce(right)
    if rank == 0:
        torch.save(model.state_dict(), file)
    dist.destroy_process_group()
    return Trained(FlyteFile(str(file)), right.item() / len(validation))
