"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import io
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .checkpoint.loading import Checkpoint
from .flyte import _lightning, callbacks, lightning_best, lightning_record, lightning_resume
from .flyte.checkpoints import get_checkpoint
from .flyte.lightning_best import Best, BestModel
from .worker import saving
from .worker.reporting import report
from .worker.stopping import should_stop

# Lightning comes as two packages, and a Trainer takes only its own package's callbacks.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")):
    from pytorch_lightning.callbacks import ModelCheckpoint
    from pytorch_lightning.utilities.model_helpers import is_overridden
else:
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.utilities.model_helpers import is_overridden

__all__ = ["FlyteCheckpoint"]
_RESUME = "resume.ckpt"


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

    best_model_path: str

    def __init__(self, *args: Any, series: str | None = None, **kwargs: Any) -> None:
        """`series` is as for `save_checkpoint`. Each training in a task needs its own."""
        saving.check_series("FlyteCheckpoint", series)
        super().__init__(*args, **kwargs)
        self._series = series
        self._has_restored = False
        self._restored: Path | None = None
        self._resumed: Checkpoint | None = None
        self._best_model: BestModel | None = None
        self._is_own = False
        """Whether that is this job's checkpoint, and not a `fallback`."""
        self._loaded: dict[str, Any] = {}
        """What the restored checkpoint says of itself, until the fit has taken it."""
        self._fits = 0
        self._is_from_later_fit = False
        """Of the restored checkpoint."""
        self._is_due = False
        self._is_stopping = False
        self._is_at_batchs_end = False
        self._is_between_iterations = False
        self._just_written = ""
        """The path of a file since whose writing none of the user's code has run."""
        self._stored_step = 0
        self._stores = 0
        self._users_handler: Any = None
        self._trainer: Any = None
        self._recorder: lightning_record.Recorder | None = None
        self._wrappers = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A logger or a model may copy the trainer's callbacks during a fit."""
        left_out = dict.fromkeys(["_trainer", "_recorder", "_resumed", "_best_model"])
        return vars(self) | left_out | {"_wrappers": contextlib.ExitStack()}

    def restore(self, fallback: Checkpoint | str | None = None) -> str | None:
        """What `ckpt_path=` takes. `fallback` is as for `get_checkpoint`."""
        self._has_restored = True
        self._is_own = callbacks.begin_restore(self, self._series) is not None
        self._resumed = get_checkpoint(series=self._series, fallback=fallback)
        self._restored = self._resumed._download_for_resume() if self._resumed else None
        return str(self._restored / _RESUME) if self._restored else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self not in trainer.checkpoint_callbacks:
            raise TypeError(
                "FlyteCheckpoint was made for the other of the packages lightning and pytorch_lightning. Import yours "
                "before flytekitplugins.torchelastic.lightning."
            )
        if stage == "fit":
            callbacks.claim_series(self, self._series)
            self._fits += 1
        super().setup(trainer, pl_module, stage)
        self._trainer = trainer
        self._wrappers.close()
        self._wrappers.enter_context(callbacks.wrapped(trainer.strategy, "load_checkpoint", self._load_file))
        self._wrappers.enter_context(callbacks.wrapped(trainer.strategy, "broadcast", self._broadcast))
        if stage == "fit" and self._is_from_later_fit and self._restored:
            self._wrappers.enter_context(_lightning.loading_instead(trainer, str(self._restored / _RESUME)))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._wrappers.close()
        self._trainer = None
        self._recorder = None

    def _is_restored(self, path: object) -> bool:
        return self._restored is not None and isinstance(path, str | Path) and Path(path) == self._restored / _RESUME

    def _load_file(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        """Hyperparameters may be any objects, and the files beside this one are pickles too."""
        is_open = "weights_only" in inspect.signature(original).parameters and not args
        if self._is_restored(path) and is_open and kwargs.get("weights_only") is None:
            kwargs["weights_only"] = False
        return original(path, *args, **kwargs)

    def _broadcast(self, original: Callable[..., Any], obj: Any, src: int = 0) -> Any:
        """Sharded strategies read from the path that rank 0 names, and each node has the folder at another."""
        theirs = original(obj, src)
        return obj if self._is_restored(obj) else theirs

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

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["fit_number"] = self._fits
        checkpoint["has_stopped_early"] = trainer.should_stop
        checkpoint["is_between_iterations"] = checkpoint.get("is_between_iterations") or self._is_between_iterations
        if self._is_between_iterations:
            checkpoint["checkpoint_schedule"] = self.schedule

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not self._is_restored(trainer.ckpt_path):
            return
        self._is_from_later_fit = self._is_own and checkpoint.get("fit_number", 1) > self._fits
        self._loaded = {
            "is_between_iterations": checkpoint.get("is_between_iterations", False),
            "lightnings_loader_states": _lightning.saved_loader_states(checkpoint),
        }
        self.set_schedule(*checkpoint.get("checkpoint_schedule", (checkpoint["global_step"], False)))
        if self._is_own:
            trainer.should_stop = checkpoint.get("has_stopped_early", False)
            # The job has passed its sanity check, and an undisturbed run would make none here.
            self._wrappers.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
            trainer.num_sanity_val_steps = 0

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._recorder = lightning_record.Recorder(trainer, self._wrappers)
        # No hook comes after all that belongs to a batch or an epoch, such as the step of a scheduler.
        _lightning.FitLoop(trainer).wrap(
            self._wrappers, fit=self._fit, end_batch=self._end_batch, end_epoch=self._end_epoch, end_fit=self._end_fit
        )

    def _fit(self, original: Callable[[], None]) -> None:
        loaded = self._loaded
        self._loaded = {}
        resumed = self._resumed if loaded else None
        self._best_model = BestModel(self.monitor is not None, self._series, Best.of(self), resumed)
        self._stored_step = self._trainer.global_step
        if self._is_from_later_fit:
            return
        if not loaded:
            original()
            return
        assert self._recorder and self._restored
        resume = lightning_resume.Resume(self._trainer, self._recorder, self._restored, self._is_own, self._wrappers)
        resume.run(original, **loaded)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's own handler makes a collective, which the other ranks never join.
        callbacks.only_note_sigterm(self._users_handler)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        callbacks.only_note_sigterm(self._users_handler)
        callbacks.begin_training(self._series, trainer.global_step, self._has_restored, "ckpt_path")
        if timeout := _lightning.collective_timeout(trainer):
            callbacks.note_timeout(timeout.total_seconds(), "DDPStrategy(timeout=timedelta(minutes=10))")
        has_lasting_workers = any(
            getattr(each, "persistent_workers", False) for each in _lightning.FitLoop(trainer).loaders
        )
        if has_lasting_workers and self._is_restored(trainer.ckpt_path):
            callbacks.say("Persistent workers begin their random numbers anew, so what the dataset draws will differ.")
        if should_stop():
            raise SystemExit

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        callbacks.end_training(self._series, trainer.global_step)

    def on_checkpoint_considered(self) -> None:
        # While gradients are gathered, the same step comes again.
        if self._is_at_batchs_end and self._trainer.global_step != self._stored_step:
            self._is_due = True

    def on_checkpoint_due(self) -> None:
        self._is_due = True

    def on_checkpoint_written(self, path: str) -> None:
        is_last = self._trainer.callbacks[-1] is self
        self._just_written = path if is_last and not self.save_weights_only and "://" not in path else ""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._just_written = ""
        self._is_at_batchs_end = True
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._is_at_batchs_end = False
        # In manual optimization, Lightning may write the weights from before the step.
        if is_overridden("on_train_batch_end", pl_module) or not pl_module.automatic_optimization:
            self._just_written = ""
        self._report(trainer)
        self._is_stopping = should_stop()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._just_written = ""
        super().on_validation_end(trainer, pl_module)
        if is_overridden("on_validation_end", pl_module):
            self._just_written = ""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._just_written = ""
        super().on_train_epoch_end(trainer, pl_module)

    def _report(self, trainer: Any) -> None:
        # These are on the GPU still, unlike those of the progress bar.
        metrics = {name: each for name, each in trainer.logged_metrics.items() if name not in ("step", "epoch")}
        report(trainer.global_step, **metrics)

    def _end_batch(self, original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        loop = _lightning.FitLoop(self._trainer)
        if not (loop.ends_epoch_next or loop.is_accumulating):
            self._store(self._trainer)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        original()
        self._store(self._trainer)

    def _end_fit(self, original: Callable[[], None]) -> None:
        """Or a later fault would have the last steps made again."""
        self._is_due = self._trainer.global_step != self._stored_step
        self._store(self._trainer)
        original()

    def _store(self, trainer: Any) -> None:
        # A tuner runs the loop with callbacks of its own.
        is_idle = trainer.fast_dev_run or self not in trainer.callbacks
        if not saving.current or is_idle or not (self._is_due or self._is_stopping):
            return
        assert self._recorder and self._best_model
        self._is_due = False
        self._stores += 1
        self._stored_step = trainer.global_step
        record = self._recorder.record()
        name = f"lightning-{self._series or ''}-{self._stores}".replace("/", "-")
        # Sharded strategies write to the path that rank 0 names, on every node. Its scores decide what is best.
        shared, best = trainer.strategy.broadcast((str(saving.current.storage.shared), Best.of(self)))
        written = self._just_written or self._write_file(trainer, f"{shared}/{name}.ckpt")
        _lightning.await_writes(trainer)
        folder = Path(saving.current.storage.shared or "", name)
        folder.mkdir(exist_ok=True)
        self._write_own_files(record, folder / lightning_record.file_name(trainer.global_rank, trainer.world_size))
        best_path = self._best_model.file_to_save(best, trainer)
        for link, source in {_RESUME: written, lightning_best.FILE: best_path}.items():
            # Another node may have a file of that name from an earlier round, but only rank 0 writes a whole one.
            if trainer.local_rank == 0 and (os.path.isdir(source) or (trainer.is_global_zero and source)):
                (folder / link).symlink_to(os.path.abspath(source))
        tag = self._best_model.tag if best_path else None
        saving.current.series.vouch_for(trainer.global_step)
        saving.save_checkpoint(folder, trainer.global_step, tag=tag, series=self._series)
        self._best_model.stored = best
        trainer.strategy.barrier()
        if trainer.local_rank == 0:
            shutil.rmtree(folder)
            if not self._just_written:
                _remove(written)
        if self._is_stopping:
            raise SystemExit

    def _write_file(self, trainer: Any, path: str) -> str:
        self._is_between_iterations = True
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._is_between_iterations = False
        return path

    def _write_own_files(self, record: dict[str, Any], file: Path) -> None:
        assert self._recorder
        torch.save(record, file)
        if self._recorder.gradients and (gradients := self._recorder.gradients.gathered()):
            # A stream leaves the file's name out of it, so the ranks' equal gradients are stored once.
            torch.save(gradients, stream := io.BytesIO())
            file.with_suffix(".gradients").write_bytes(stream.getbuffer())

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if saving.current and self._best_model:
            self.best_model_path = self._best_model.put_on_every_node(Best.of(self), trainer) or self.best_model_path
