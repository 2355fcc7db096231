"""What Transformers' `Trainer` writes and logs without promising to. tests/test_private_names.py pins it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def checkpoint_folder(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def checkpoint_files(output_dir: str) -> list[Path]:
    return [file for file in Path(output_dir).glob("checkpoint-*/**/*") if file.is_file()]


def trainer_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "trainer_state.json").read_text())


def is_past_its_end(folder: Path) -> bool:
    """Resumed from the end of its training, the Trainer takes another step unless it has also finished its epochs."""
    state = trainer_state(folder)
    control = state["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    return bool(control.get("should_training_stop")) and state["epoch"] < state["num_train_epochs"]


def is_last_log(logs: dict[str, Any]) -> bool:
    """It comes just before the best model is loaded."""
    return "train_runtime" in logs
