"""ResNet-18 on an image folder, on as many of 2 to 4 nodes as there are. Needs torchvision.

    pyflyte run examples/resnet.py train --images FOLDER

FOLDER has `train/<class>/` and `val/<class>/`, with the images in them.
"""

import math
import os
from pathlib import Path
from typing import NamedTuple

import flytekit
import torch
import torch.distributed as dist
from flytekit import FlyteDirectory, FlyteFile, Resources, task
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, models, transforms

from flytekitplugins.torchelastic import Elastic, ElasticSampler, Steps, report


class Trained(NamedTuple):
    model: FlyteFile
    accuracy: float


class SeededImages(datasets.ImageFolder):
    """An image is cropped and flipped the same way in a step, whichever rank and worker loads it."""

    def __getitem__(self, key: tuple[int, int]) -> tuple[torch.Tensor, int]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(key))
            return super().__getitem__(key[1])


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
    training = SeededImages(root / "train", transforms.Compose([*augment, transforms.ToTensor()]))
    validation = datasets.ImageFolder(root / "val", transforms.Compose([*centre, transforms.ToTensor()]))

    torch.manual_seed(0)
    model = models.resnet18(num_classes=len(training.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    steps_in_epoch = math.ceil(len(training) / global_batch)
    steps = Steps({"model": model, "optimizer": optimizer}, epochs * steps_in_epoch, save_every=steps_in_epoch)

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    # The global batch stays the same when the job shrinks or grows, so the learning rate can too.
    sampler = ElasticSampler(training, global_batch, start=steps.start)
    keys = ([(step, index) for index in batch] for step, batch in enumerate(sampler, steps.start + 1))
    loader = DataLoader(training, batch_sampler=keys, num_workers=4 if on_gpu else 1)
    for step, (pixels, labels) in steps.over(loader):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(parallel(pixels.to(device)), labels.to(device))
        (loss * sampler.loss_scale).backward()
        optimizer.step()
        report(step, loss=loss)
        if step % steps_in_epoch == 0 and rank == 0:
            print(f"epoch {step // steps_in_epoch}/{epochs} on {world} ranks")

    # Each rank has its own batch-norm statistics, and the accuracy must be that of the model that is returned.
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    file = Path(context.working_directory) / "resnet18.pt"
    right = torch.zeros((), device=device)
    with torch.no_grad():
        own = Subset(validation, range(rank, len(validation), world))
        for pixels, labels in DataLoader(own, global_batch // world):
            right += (model.eval()(pixels.to(device)).argmax(1) == labels.to(device)).sum()
    dist.all_reduce(right)
    if rank == 0:
        torch.save(model.state_dict(), file)
    dist.destroy_process_group()
    return Trained(FlyteFile(str(file)), right.item() / len(validation))
