"""What Transformers' `Trainer` writes and logs without promising to. tests/test_private_names.py pins it."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..errors import UnsupportedVersionError
from .callbacks import wrapped

# Of those that restore a storage. Two of one priority cannot be sorted.
_LAST_PRIORITY = 1009
_PATIENCE = "early_stopping_patience_counter"


def checkpoint_folder(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def checkpoint_files(output_dir: str) -> list[Path]:
    return [file for file in Path(output_dir).glob("checkpoint-*/**/*") if file.is_file()]


def trainer_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "trainer_state.json").read_text())


def has_ended(state: Mapping[str, Any]) -> bool:
    control = state["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    return bool(control.get("should_training_stop"))


def is_between_logs(state: Mapping[str, Any]) -> bool:
    """Whether steps have been made since the loss was last logged. A resume forgets their losses."""
    logged = [entry["step"] for entry in state["log_history"] if "loss" in entry]
    return state["global_step"] > max(logged, default=0)


def restore_patience(trainer: Any, state: Mapping[str, Any]) -> None:
    """Of `EarlyStoppingCallback`, which the Trainer restores only on request."""
    for callback in trainer.callback_handler.callbacks:
        saved = state["stateful_callbacks"].get(type(callback).__name__)
        if hasattr(callback, _PATIENCE) and isinstance(saved, Mapping) and _PATIENCE in saved.get("attributes", {}):
            setattr(callback, _PATIENCE, saved["attributes"][_PATIENCE])


def load_random_states(trainer: Any, folder: Path) -> None:
    trainer._load_rng_state(str(folder))


def keeping_random_states(trainer: Any) -> AbstractContextManager[None]:
    """The Trainer would load them once more, after it has fetched the first batches."""
    return wrapped(trainer, "_load_rng_state", lambda *_: None)


def is_last_log(logs: dict[str, Any]) -> bool:
    return "train_runtime" in logs


def calling_trainer() -> Any:
    """A callback is not given its Trainer."""
    from transformers import Trainer

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise UnsupportedVersionError.of("transformers", "FlyteCheckpoint cannot find the Trainer that calls it")
    return frame.f_locals["self"]


def wrapping_best_load(trainer: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    return wrapped(trainer, "_load_best_model", wrapper)


@functools.cache
def allow_numbered_cpus() -> None:
    """On several CPU ranks, older versions load the optimizer onto "cpu:0", which `torch.load` does not know."""
    import torch

    torch.serialization.register_package(
        _LAST_PRIORITY, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
