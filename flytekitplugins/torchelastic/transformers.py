"""The callback for Transformers' `Trainer`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from .checkpoint.loading import Checkpoint
from .flyte import _transformers, callbacks
from .flyte.checkpoints import at_fallback, get_checkpoint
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
        self._has_restored = self._is_stopping = self._is_extra = self._is_another_jobs = False
        self._saved: dict[str, Any] = {}
        self._found: dict[Path, int] = {}

    def restore(self, fallback: str | None = None) -> str | None:
        """What `resume_from_checkpoint=` takes. `fallback` is as for `get_checkpoint`."""
        self._has_restored = True
        for checkpoint in callbacks.own_checkpoints(self._series):
            if not _transformers.is_past_its_end(folder := checkpoint.download()):
                self._saved = _transformers.trainer_state(folder)
                return str(folder)
            callbacks.say(f"Training had ended at step {checkpoint.step}, so the steps up to that are done again.")
        if another_jobs := at_fallback(fallback, None, None, self._series):
            self._saved = _transformers.trainer_state(folder := another_jobs.download())
            self._is_another_jobs = True
            return str(folder)
        return None

    def _check(self, args: Any, state: Any) -> None:
        if args.save_only_model:
            raise ValueError("FlyteCheckpoint cannot resume with no optimizer. Set save_only_model=False.")
        saved = self._saved if state.global_step else {}
        has_resized = (
            saved and saved["max_steps"] * state.num_train_epochs != state.max_steps * saved["num_train_epochs"]
        )
        may_resize = saving.current and len(set(os.environ.get("PET_NNODES", "").split(":"))) > 1
        if args.max_steps <= 0 and (may_resize or (has_resized and not self._is_another_jobs)):
            raise ValueError(
                "With another number of ranks an epoch has other steps, and the Trainer would skip or repeat epochs. "
                "For a range of nodes, give max_steps instead of num_train_epochs. For example: max_steps=10_000"
            )
        if "EarlyStoppingCallback" in state.stateful_callbacks and not args.restore_callback_states_from_checkpoint:
            callbacks.say(
                "Early stopping forgets its patience in a restart. Set restore_callback_states_from_checkpoint."
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._check(args, state)
        if self._is_another_jobs:
            # That job's best model is not among this one's checkpoints.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        callbacks.begin_training(self, self._series, state.global_step, self._has_restored, "resume_from_checkpoint")
        callbacks.note_timeout(args.ddp_timeout, "TrainingArguments(ddp_timeout=600)")
        # The timer of Transformers' own handler would stop each rank at another step.
        self._handler = signal.getsignal(signal.SIGTERM)
        callbacks.only_note_sigterm(None if getattr(args, "enable_jit_checkpoint", False) else self._handler)
        self._found = {file: file.stat().st_mtime_ns for file in _transformers.checkpoint_files(args.output_dir)}
        if should_stop():
            raise SystemExit

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if saving.current and self._handler is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report(state.global_step)
        self._is_stopping = should_stop()
        # What the end of an epoch brings, such as an evaluation, would be skipped by a resume.
        if not float(state.epoch).is_integer():
            self._ask_for_save(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._ask_for_save(control)

    def _ask_for_save(self, control: Any) -> None:
        self._is_extra = self._is_stopping and not control.should_save
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = _transformers.checkpoint_folder(args.output_dir, state.global_step)
        if saving.current:
            _barrier()
            self._remove_stale_files(folder)
        is_best = state.best_global_step == state.global_step and (not self._is_extra or args.save_strategy == "best")
        tag = callbacks.BEST if is_best else None
        saving.save_checkpoint(folder if folder.exists() else None, state.global_step, tag=tag, series=self._series)
        awaits_epochs_end = float(state.epoch).is_integer() and args.eval_strategy == "epoch" != args.save_strategy
        if self._is_stopping and (self._is_extra or not awaits_epochs_end):
            raise SystemExit

    def _remove_stale_files(self, folder: Path) -> None:
        """What an earlier round left in this folder, perhaps as another rank, is no part of this checkpoint."""
        for file in [each for each in self._found if folder in each.parents]:
            with contextlib.suppress(FileNotFoundError):
                if self._found.pop(file) == file.stat().st_mtime_ns:
                    file.unlink()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not _transformers.is_last_log(logs):
            report(state.global_step, **{name: each for name, each in logs.items() if _is_charted(name, each)})
        elif saving.current and state.best_global_step and (best := self._best()):
            # This is the last event before the best model is loaded, which only rank 0's node had, or one that is gone.
            folder = state.best_model_checkpoint = str(_transformers.checkpoint_folder(args.output_dir, best.step))
            callbacks.once_a_node(best.uri, lambda: callbacks.copy_into_place(best.download(), folder))
            _barrier()

    def _best(self) -> Checkpoint | None:
        return get_checkpoint(tag=callbacks.BEST, series=self._series)


def _is_charted(name: str, value: object) -> bool:
    return (
        isinstance(value, int | float) and name not in ("step", "epoch") and not name.endswith(("_runtime", "_second"))
    )
