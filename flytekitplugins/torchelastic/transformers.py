"""The callback for Transformers' `Trainer`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from .checkpoint.loading import Checkpoint
from .flyte import _transformers, callbacks
from .flyte.checkpoints import at_fallback, get_checkpoint
from .flyte.transformers_position import Tracker
from .worker import saving
from .worker.reporting import report
from .worker.stopping import should_stop

__all__ = ["FlyteCheckpoint"]


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


class FlyteCheckpoint(TrainerCallback):
    """Stores each checkpoint that the Trainer writes. Before a node goes, it has one written and leaves the function.

    checkpoints = FlyteCheckpoint()
    Trainer(..., callbacks=[checkpoints]).train(resume_from_checkpoint=checkpoints.restore())
    """

    def __init__(self, *, series: str | None = None) -> None:
        """`series` is as for `save_checkpoint`. Each training in a task needs its own."""
        saving.check_series("FlyteCheckpoint", series)
        self._series = series
        self._has_restored = False
        self._restored: Path | None = None
        self._is_another_jobs = False
        self._is_stopping = False
        self._is_extra = False
        """Whether the Trainer saves only because the job stops."""
        self._is_postponed = False
        self._is_loss_partial = False
        """Whether the next logged loss lacks some steps from before the resume."""
        self._found: dict[Path, int] = {}
        self._wrappers = contextlib.ExitStack()

    def restore(self, fallback: Checkpoint | str | None = None) -> str | None:
        """What `resume_from_checkpoint=` takes. `fallback` is as for `get_checkpoint`."""
        self._has_restored = True
        _transformers.allow_numbered_cpus()
        own = callbacks.begin_restore(self, self._series)
        checkpoint = own or at_fallback(fallback, None, None, self._series)
        self._is_another_jobs = checkpoint is not own
        self._restored = checkpoint._download_for_resume() if checkpoint else None
        return str(self._restored) if self._restored else None

    def _check(self, args: Any, state: Any, saved: dict[str, Any]) -> None:
        if args.save_only_model:
            raise ValueError("FlyteCheckpoint cannot resume with no optimizer. Set save_only_model=False.")
        has_resized = (
            saved and saved["max_steps"] * state.num_train_epochs != state.max_steps * saved["num_train_epochs"]
        )
        may_resize = saving.current and len(set(os.environ.get("PET_NNODES", "").split(":"))) > 1
        if args.max_steps <= 0 and (may_resize or (has_resized and not self._is_another_jobs)):
            raise ValueError(
                "With another number of ranks an epoch has other steps, and the Trainer would skip or repeat epochs. "
                "For a range of nodes, give max_steps instead of num_train_epochs. For example: max_steps=10_000"
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        callbacks.claim_series(self, self._series)
        saved = _transformers.trainer_state(self._restored) if self._restored else {}
        # The Trainer may have been given another checkpoint, or none.
        restored = self._restored if saved.get("global_step") == state.global_step else None
        self._check(args, state, saved if restored else {})
        callbacks.begin_training(self._series, state.global_step, self._has_restored, "resume_from_checkpoint")
        callbacks.note_timeout(args.ddp_timeout, "TrainingArguments(ddp_timeout=600)")
        self._wrappers.close()
        trainer = _transformers.calling_trainer()
        self._tracker = Tracker(trainer, train_dataloader, self._wrappers)
        if restored:
            self._tracker.resume(restored)
        if self._is_another_jobs:
            # That job's best model is not among this one's checkpoints.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        elif restored:
            self._go_on(trainer, saved, control)
        self._wrappers.enter_context(_transformers.wrapping_best_load(trainer, self._load_best))
        self._trainer = trainer
        # The timer of Transformers' own handler would stop each rank at another step.
        self._handler = signal.getsignal(signal.SIGTERM)
        callbacks.only_note_sigterm(None if getattr(args, "enable_jit_checkpoint", False) else self._handler)
        self._found = {file: file.stat().st_mtime_ns for file in _transformers.checkpoint_files(args.output_dir)}
        if should_stop():
            raise SystemExit

    def _go_on(self, trainer: Any, saved: dict[str, Any], control: Any) -> None:
        """From this job's own checkpoint."""
        args = trainer.args
        _transformers.restore_patience(trainer, saved)
        self._is_loss_partial = _transformers.is_between_logs(saved)
        if args.ignore_data_skip:
            callbacks.say(
                "With ignore_data_skip the data begins anew, so some samples are repeated and others left out."
            )
        elif args.dataloader_num_workers:
            callbacks.say("Loader workers begin their random numbers anew, so anything that they draw will differ.")
        if args.eval_on_start:
            # It would count against the patience, and step a scheduler.
            args.eval_on_start = False
            self._wrappers.callback(setattr, args, "eval_on_start", True)
        if trainer.state.best_global_step and (best := self._best()):
            trainer.state.best_model_checkpoint = str(_transformers.checkpoint_folder(args.output_dir, best.step))
        if _transformers.has_ended(saved) or trainer.state.global_step >= trainer.state.max_steps:
            # The Trainer looks at that only after a step.
            self._tracker.withhold_batches()
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._wrappers.close()
        callbacks.end_training(self._series, state.global_step)
        if saving.current and self._handler is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tracker.begin_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report(state.global_step)
        self._is_stopping = should_stop()
        # What the end of an epoch brings, such as an evaluation, would be skipped by a resume.
        if not (self._tracker.has_length and float(state.epoch).is_integer()):
            self._ask_for_save(control)
        elif args.eval_strategy == "epoch":
            self._is_postponed = control.should_save
            control.should_save = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tracker.end_epoch(control)
        if self._is_postponed:
            control.should_save = True
            self._is_postponed = False
        self._ask_for_save(control)

    def _ask_for_save(self, control: Any) -> None:
        self._is_extra = self._is_stopping and not control.should_save
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = _transformers.checkpoint_folder(args.output_dir, state.global_step)
        is_best = state.best_global_step == state.global_step and (not self._is_extra or args.save_strategy == "best")
        if saving.current:
            self._tracker.write(folder)
            _barrier()
            self._remove_stale_files(folder)
            saving.current.series.vouch_for(state.global_step)
            if is_best:
                # On a node that lacks the folder, the Trainer would not load the best model.
                state.best_model_checkpoint = str(folder)
        tag = callbacks.BEST if is_best else None
        saving.save_checkpoint(folder if folder.exists() else None, state.global_step, tag=tag, series=self._series)
        if self._is_stopping:
            raise SystemExit

    def _remove_stale_files(self, folder: Path) -> None:
        """What an earlier round left in this folder, perhaps as another rank, is no part of this checkpoint."""
        for file in [each for each in self._found if folder in each.parents]:
            with contextlib.suppress(FileNotFoundError):
                if self._found.pop(file) == file.stat().st_mtime_ns:
                    file.unlink()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if _transformers.is_last_log(logs):
            self._fetch_best(args, state)
            return
        charted = {name: each for name, each in logs.items() if _is_charted(name, each)}
        if self._is_loss_partial and "loss" in charted:
            self._is_loss_partial = False
            del charted["loss"]
        report(state.global_step, **charted)

    def _load_best(self, original: Callable[[], None]) -> None:
        """Some versions do so before the last log."""
        self._fetch_best(self._trainer.args, self._trainer.state)
        original()

    def _fetch_best(self, args: Any, state: Any) -> None:
        """Only rank 0's node had it, or one that is gone."""
        if saving.current and state.best_global_step and (best := self._best()):
            folder = state.best_model_checkpoint = str(_transformers.checkpoint_folder(args.output_dir, best.step))
            callbacks.once_a_node(best._stored.save, lambda: callbacks.copy_into_place(best.download(), folder))
            _barrier()

    def _best(self) -> Checkpoint | None:
        return get_checkpoint(tag=callbacks.BEST, series=self._series)


def _is_charted(name: str, value: object) -> bool:
    return (
        isinstance(value, int | float) and name not in ("step", "epoch") and not name.endswith(("_runtime", "_second"))
    )
