"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

import importlib.util
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from .flyte import _lightning, callbacks
from .flyte.checkpoints import get_checkpoint
from .worker import saving
from .worker.reporting import report
from .worker.stopping import should_stop

# Lightning comes as two packages, and a Trainer takes only its own package's callbacks.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")):
    from pytorch_lightning.callbacks import ModelCheckpoint
else:
    from lightning.pytorch.callbacks import ModelCheckpoint

__all__ = ["FlyteCheckpoint"]
_RESUME = "resume.ckpt"
_BEST = "best.ckpt"


def _random_states() -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    states = {"python": random.getstate(), "numpy": numpy and numpy.random.get_state(), "torch": torch.get_rng_state()}
    return states | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def _set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if states["numpy"]:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])


def _set_epoch(loader: Any, epoch: int) -> None:
    samplers: list[Any] = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    for sampler in samplers + [getattr(each, "sampler", None) for each in samplers]:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


class FlyteCheckpoint(_lightning.CheckpointHooks, ModelCheckpoint):
    """A `ModelCheckpoint` that also stores what a resume needs, each time that it is due and before a node goes.

    checkpoints = FlyteCheckpoint(monitor="val_loss")
    Trainer(..., callbacks=[checkpoints]).fit(model, ckpt_path=checkpoints.restore())
    """

    def __init__(self, *args: Any, series: str | None = None, **kwargs: Any) -> None:
        """`series` is as for `save_checkpoint`. Each training in a task needs its own."""
        saving.check_series("FlyteCheckpoint", series)
        super().__init__(*args, **kwargs)
        self._series = series
        self._has_restored = self._is_own = self._is_due = self._is_stopping = False
        self._restored: Path | None = None
        self._just_written = self._stored_best = ""
        self._at_epochs_start: dict[str, Any] = {}
        self._pending_epoch_start: dict[str, Any] | None = None
        self._users_handler: Any = None
        self._loaders: Any = None
        self._stores = 0

    def restore(self, fallback: str | None = None) -> str | None:
        """What `ckpt_path=` takes. `fallback` is as for `get_checkpoint`."""
        self._has_restored = True
        self._is_own = bool(callbacks.own_checkpoints(self._series))
        checkpoint = get_checkpoint(series=self._series, fallback=fallback)
        self._restored = checkpoint.download() if checkpoint else None
        return str(self._restored / _RESUME) if self._restored else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self not in trainer.checkpoint_callbacks:
            raise TypeError(
                "FlyteCheckpoint was made for the other of the packages lightning and pytorch_lightning. Import yours "
                "before flytekitplugins.torchelastic.lightning."
            )
        super().setup(trainer, pl_module, stage)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With a logger, the folder has a new version in each round, and Lightning would forget the best score."""
        before = state_dict.get("dirpath")

        def moved(path: str) -> str:
            return f"{self.dirpath}{path[len(before) :]}" if before and path.startswith(before) else path

        paths = {key: moved(value) for key, value in state_dict.items() if key.endswith("path") and value}
        best = {moved(path): score for path, score in state_dict.get("best_k_models", {}).items()}
        # Another job's best model is not among this one's checkpoints.
        if self._is_own or not self._restored:
            super().load_state_dict(state_dict | paths | {"best_k_models": best} if self._restored else state_dict)
        self._stored_best = self._best_identity()

    def _best_identity(self) -> str:
        return f"{self.best_model_path} {self.best_model_score}" if self.best_model_path else ""

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["has_stopped_early"] = trainer.should_stop

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaders = _lightning.saved_loader_states(checkpoint)
        if self._is_own and trainer.state.fn == "fit":
            trainer.should_stop = checkpoint.get("has_stopped_early", False)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._users_handler = signal.getsignal(signal.SIGTERM)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's own handler makes a collective, which the other ranks never join.
        callbacks.only_note_sigterm(self._users_handler)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        callbacks.only_note_sigterm(self._users_handler)
        callbacks.begin_training(self, self._series, trainer.global_step, self._has_restored, "ckpt_path")
        if timeout := _lightning.collective_timeout(trainer):
            callbacks.note_timeout(timeout.total_seconds(), "DDPStrategy(timeout=timedelta(minutes=10))")
        if self._restored and trainer.ckpt_path == str(self._restored / _RESUME):
            self.skip_checkpoint_of(trainer.global_step)
            self._resume_data(trainer, self._restored / f"rank-{trainer.global_rank}-of-{trainer.world_size}.pt")
        if should_stop():
            raise SystemExit

    def _resume_data(self, trainer: Any, own_file: Path) -> None:
        """Lightning restores no random state, and would begin the loader again, whatever batch it goes on from."""
        own = torch.load(own_file, "cpu", weights_only=False) if own_file.exists() else {}
        loop = _lightning.FitLoop(trainer)
        self._at_epochs_start = own.get("epoch", {})
        is_stateful = self._loaders and all(hasattr(each, "load_state_dict") for each in loop.loaders)
        if own:
            _set_random_states(own["epoch" if loop.is_mid_epoch else "now"])
        for loader in loop.loaders:
            _set_epoch(loader, loop.epochs_done)
        if is_stateful and loop.is_mid_epoch:
            loop.load_loader_states(self._loaders)
        if loop.epochs_done or is_stateful:
            loop.restart_loaders()
        if not loop.is_mid_epoch:
            self._pending_epoch_start = own.get("now")
            # The checkpoint of an epoch's end is written before these have had their turn.
            if own and not trainer.should_stop:
                trainer.callback_metrics.update(own["metrics"])
                loop.step_epoch_schedulers()
            return
        if not is_stateful:
            loop.skip_batches_done()
        if own:
            _set_random_states(own["now"])

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._at_epochs_start = self._pending_epoch_start or _random_states()
        self._pending_epoch_start = None

    def on_checkpoint_due(self) -> None:
        self._is_due = True

    def on_checkpoint_written(self, path: str) -> None:
        self._just_written = "" if self.save_weights_only or "://" in path else path

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._just_written = ""
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._report(trainer)
        self._is_stopping = should_stop()
        # A resume would skip the validation or the end of the epoch that comes next, and lose gathered gradients.
        loop = _lightning.FitLoop(trainer)
        if not (trainer.is_last_batch or loop.validates_next or loop.is_accumulating):
            self._store(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._just_written = ""
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer)
            if not (trainer.is_last_batch or _lightning.FitLoop(trainer).is_accumulating):
                self._store(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._just_written = ""
        super().on_train_epoch_end(trainer, pl_module)
        self._store(trainer)
        loop = _lightning.FitLoop(trainer)
        if self._restored and loop.is_restarting:
            # Lightning leaves them out in an epoch that it has resumed.
            loop.step_epoch_schedulers()

    def _report(self, trainer: Any) -> None:
        # These are on the GPU still, unlike those of the progress bar.
        metrics = {name: each for name, each in trainer.logged_metrics.items() if name not in ("step", "epoch")}
        report(trainer.global_step, **metrics)

    def _store(self, trainer: Any) -> None:
        if not saving.current or trainer.fast_dev_run or not (self._is_due or self._is_stopping):
            return
        self._is_due = False
        self._stores = self._stores + 1
        states = _random_states()
        # Sharded strategies write to the path that rank 0 names, on every node.
        shared = trainer.strategy.broadcast(str(saving.current.storage.shared))
        folder = Path(saving.current.storage.shared or "", f"lightning-{self._stores}")
        written = self._just_written or f"{shared}/lightning-{self._stores}.ckpt"
        if not self._just_written:
            trainer.save_checkpoint(written, weights_only=False)
        folder.mkdir(exist_ok=True)
        own = {"now": states, "epoch": self._at_epochs_start, "metrics": dict(trainer.callback_metrics)}
        torch.save(own, folder / f"rank-{trainer.global_rank}-of-{trainer.world_size}.pt")
        has_new_best = self._best_identity() != self._stored_best and "://" not in self.best_model_path
        for name, source in {_RESUME: written, _BEST: self.best_model_path if has_new_best else ""}.items():
            # Another node may have a file of that name from an earlier round, but only rank 0 writes a whole one.
            if trainer.local_rank == 0 and (os.path.isdir(source) or (trainer.is_global_zero and source)):
                (folder / name).symlink_to(os.path.abspath(source))
        tag = callbacks.BEST if has_new_best else None
        saving.save_checkpoint(folder, trainer.global_step, tag=tag, series=self._series)
        self._stored_best = self._best_identity()
        trainer.strategy.barrier()
        if trainer.local_rank == 0:
            shutil.rmtree(folder)
            if not self._just_written:
                _remove(written)
        if self._is_stopping:
            raise SystemExit

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """`best_model_path` was on rank 0's node alone, or on one that is gone."""
        path = self.best_model_path
        is_stored = path and "://" not in path and self._best_identity() == self._stored_best
        if saving.current and is_stored and (best := get_checkpoint(tag=callbacks.BEST, series=self._series)):
            callbacks.once_a_node(best.uri, lambda: callbacks.copy_into_place(best.download() / _BEST, path))
