"""An epoch's first hooks run again in a resume, and what they did to the saved state is in the checkpoint already."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from . import _private, model_state
from .owners import users_callbacks

_LIGHTNINGS_KEYS = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "hyper_parameters")
_BASES = ("Callback", "ModelHooks", "CheckpointHooks")


def _overrides(owner: Any, hook: str) -> bool:
    return getattr(getattr(owner, hook), "__qualname__", "").partition(".")[0] not in _BASES


@contextlib.contextmanager
def saved_state_kept(trainer: Any) -> Iterator[None]:
    model = trainer.lightning_module
    harmless = [*trainer.checkpoint_callbacks, trainer.progress_bar_callback]
    hooked = [each for each in trainer.callbacks if each not in harmless and _overrides(each, "on_train_epoch_start")]
    with contextlib.ExitStack() as stack:
        # This takes a copy of the weights, so only where a hook could change them.
        if hooked or _overrides(model, "on_train_epoch_start"):
            stateful = [*_schedulers(trainer), *hooked, *filter(None, [trainer.datamodule])]
            stack.enter_context(_replacements_filled(trainer))
            stack.enter_context(model_state.put_back(model, trainer.optimizers, stateful))
            stack.enter_context(_users_entries_kept(trainer))
        yield


def _schedulers(trainer: Any) -> list[Any]:
    return [each.scheduler for each in trainer.lr_scheduler_configs]


@contextlib.contextmanager
def _replacements_filled(trainer: Any) -> Iterator[None]:
    """A hook may make new optimizers and schedulers."""
    optimizers = list(trainer.optimizers)
    schedulers = _schedulers(trainer)
    yield
    pairs = [*zip(optimizers, trainer.optimizers, strict=False), *zip(schedulers, _schedulers(trainer), strict=False)]
    for old, new in pairs:
        if new is not old and type(new) is type(old):
            new.load_state_dict(old.state_dict())


def _users_entries(checkpoint: dict[str, Any]) -> bytes:
    return pickle.dumps({key: value for key, value in checkpoint.items() if key not in _LIGHTNINGS_KEYS})


@contextlib.contextmanager
def _users_entries_kept(trainer: Any) -> Iterator[None]:
    """What `on_save_checkpoint` adds. It is loaded again only if it has changed, since loading may do much else."""
    model = trainer.lightning_module
    callbacks = users_callbacks(trainer)
    if not any(_overrides(each, "on_save_checkpoint") for each in (model, *callbacks)):
        yield
        return
    before = _users_entries(_private.present_checkpoint(trainer))
    yield
    checkpoint = _private.present_checkpoint(trainer)
    if _users_entries(checkpoint) != before:
        checkpoint |= pickle.loads(before)
        model.on_load_checkpoint(checkpoint)
        for each in callbacks:
            each.on_load_checkpoint(trainer, model, checkpoint)
