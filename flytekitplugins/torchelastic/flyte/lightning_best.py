"""Carries Lightning's best model across rounds. Its file is on rank 0's node alone, or on one that is gone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..checkpoint.loading import Checkpoint
from ..worker import saving
from . import callbacks
from .checkpoints import get_checkpoint

FILE = "best.ckpt"


class Best(NamedTuple):
    path: str = ""
    score: str = ""
    """As text, since NaN differs from itself."""

    @classmethod
    def of(cls, callback: Any) -> Best:
        if not callback.best_model_path:
            return cls()
        score = callback.best_model_score
        return cls(callback.best_model_path, "" if score is None else repr(float(score)))


@dataclass
class BestModel:
    """For one fit. Rank 0's scores decide."""

    has_monitor: bool
    series: str | None
    stored: Best
    resumed: Checkpoint | None

    def __post_init__(self) -> None:
        self._at_start = self.stored
        self._resumed_file = ""

    @property
    def tag(self) -> str | None:
        """With no `monitor` each file is the best, and a tag would make each save wait for the store."""
        is_tagged = self.has_monitor or not saving.current or saving.current.stores_every_save
        return callbacks.BEST if is_tagged else None

    def file_to_save(self, best: Best, trainer: Any) -> str:
        """Its path, or none. If it gets no tag, it is in every save."""
        if "://" in best.path:
            return ""
        if self.tag:
            return best.path if trainer.strategy.broadcast(best != self.stored) else ""
        if not (best.path and self.resumed and trainer.strategy.broadcast(best == self._at_start)):
            return best.path
        if trainer.is_global_zero and not self._resumed_file:
            self._resumed_file = str(self.resumed.download() / FILE)
        return self._resumed_file

    def put_on_every_node(self, best: Best, trainer: Any) -> str:
        """Returns its path, or none if it is not among the checkpoints."""
        path, is_stored = trainer.strategy.broadcast((best.path, best == self.stored))
        if not path or "://" in path or not is_stored:
            return ""
        found = get_checkpoint(tag=self.tag, series=self.series)
        if found is None:
            return ""
        callbacks.once_a_node(found._stored.save, lambda: callbacks.copy_into_place(found.download() / FILE, path))
        return path
