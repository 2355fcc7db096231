"""What a worker is told by its agent. The two talk through files in the round's folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..checkpoint.copies import CheckpointCopies
from ..core.blobs import Blobs
from ..core.records import Record
from . import serialization

STREAMS = {1: "stdout", 2: "stderr"}


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    # In place, since the agent has set room aside for the outcome, and the folder may be full by now.
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT), "w") as file:
        file.write(text)
        file.truncate()
    draft.replace(path)


class Context(Protocol):
    """What the user's function sees of Flyte."""

    def enter(self, round_id: str, index: str, rank: int, round_folder: Path) -> Blobs: ...
    def on_publish(self, action: Callable[[], None]) -> None: ...
    def secret_values(self) -> list[str]: ...
    def decks(self) -> list[Any]: ...
    def output_metadata(self, output: Any) -> Any: ...


@dataclass
class Setup:
    """What is the same for all of a node's workers in all rounds."""

    context: Context
    call_file: Path
    script: str | None
    argv: list[str]
    collective_timeout: float | None
    has_outputs: bool
    spans_machines: bool
    copies: CheckpointCopies
    log_ranks: str | tuple[int, ...] | None


@dataclass
class Assignment:
    setup: Setup
    rank: int
    round_id: str
    index: str
    folder: Path
    environment: dict[str, str]

    @property
    def is_first_round(self) -> bool:
        return self.environment["TORCHELASTIC_RESTART_COUNT"] == "0"

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.rank}.{kind}"

    def write(self, kind: str, record: Record) -> None:
        replace_file(self.file(kind), record.to_json())

    @staticmethod
    def load(path: str) -> Assignment:
        return serialization.load(Path(path))
