"""Trainings in which a parameter counts the steps. Each returns the best model's step, by its name and by its count."""

import os
import re
import signal
import threading

import torch

from flytekitplugins.torchelastic import get_checkpoint
from flytekitplugins.torchelastic.worker.round import current_round


def stall_once_copied(step, folder):
    """Waits until a neighbour has the step's save, says so with a file named after the rank, and never returns."""
    this_round = current_round()
    this_round.channel.wait(
        lambda: any(held.is_copied and held.checkpoint.step == step for held in this_round.known.settled.held)
    )
    (folder / f"copied-{os.environ['RANK']}").touch()
    threading.Event().wait()


class Counter(torch.nn.Module):
    def __init__(self, kill_at=None, nan_at=None, drops_count=False, stall=None):
        super().__init__()
        self.count, self.other = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
        self._kill_at, self._nan_at, self._stall = kill_at, nan_at, stall
        if drops_count:
            self.register_state_dict_post_hook(lambda _, state, prefix, __: state.__delitem__(f"{prefix}count"))

    def forward(self, rows=None, labels=None):
        if self.training and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if self.count + 1 == self._kill_at:
                get_checkpoint()
                os.kill(os.getpid(), signal.SIGKILL)
            if self._stall and self.count == self._stall[0]:
                stall_once_copied(*self._stall)
            if self.count + 1 == self._nan_at and os.environ["RANK"] == "1":
                self.other.data.fill_(torch.nan)
        return {"loss": -self.count.sum()}


def transformers(folder, scores, **faults):
    import transformers

    from flytekitplugins.torchelastic.transformers import FlyteCheckpoint

    class Trainer(transformers.Trainer):
        def evaluate(self, **_):
            self.control.should_evaluate = False
            return {"eval_loss": scores[self.state.global_step - 1]}

    model, checkpoints = Counter(**faults), FlyteCheckpoint()
    model._keys_to_ignore_on_save = None
    fixed = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": "none", "max_grad_norm": 0}
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    steps = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_steps": len(scores)}
    arguments, rows = transformers.TrainingArguments(str(folder), **fixed | best | steps), [{"rows": 0}] * 99
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(checkpoints)
    trainer.train(checkpoints.restore())
    return [int(trainer.state.best_model_checkpoint.rpartition("-")[2]), int(model.count)]


def lightning(folder, scores, **faults):
    import lightning

    from flytekitplugins.torchelastic.lightning import FlyteCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.counter = Counter(**faults)

        def training_step(self, rows):
            self.log("score", float(scores[self.global_step]))
            return self.counter()["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    # As under Hydra, the program cannot reach the trainer's callback, and asks another for the path.
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp_find_unused_parameters_true",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=len(scores),
        callbacks=[FlyteCheckpoint(folder, monitor="score", every_n_train_steps=1)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(range(99)), ckpt_path=FlyteCheckpoint().restore())
    path = trainer.checkpoint_callback.best_model_path
    count = torch.load(path, weights_only=False)["state_dict"]["counter.count"]
    return [int(re.findall(r"step=(\d+)", path)[0]), int(count)]
