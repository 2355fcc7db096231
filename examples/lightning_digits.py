"""Lightning on two nodes, resuming from Flyte's checkpoint. Needs `pip install lightning scikit-learn`.

pyflyte run examples/lightning_digits.py train
"""

import os
from pathlib import Path

import flytekit
import lightning
import torch
from flytekit import Resources, task
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.torchelastic import Elastic


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def on_train_epoch_end(self) -> None:
        context = flytekit.current_context()
        file = Path(context.working_directory) / "last.ckpt"
        self.trainer.save_checkpoint(file)
        if self.trainer.is_global_zero:
            context.checkpoint.save(file)
            print(f"epoch {self.current_epoch + 1} saved")


@task(
    task_config=Elastic(nnodes=2, max_restarts=3, dshm_size_limit="256Mi", preload=("lightning", "sklearn.datasets")),
    requests=Resources(cpu="1", mem="2Gi"),
)
def train(epochs: int = 10) -> float:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels).float() / 16, torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 0
    trainer = lightning.Trainer(
        accelerator="gpu" if torch.cuda.is_available() else "cpu",
        strategy="ddp",
        # From the round, not the config, so that a range of nodes works too.
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, restored = Classifier(), flytekit.current_context().checkpoint.restore()
    loader = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=32, shuffle=True)
    trainer.fit(model, loader, ckpt_path=restored / "last.ckpt" if restored else None)
    return (model.cpu().layers(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
