"""Every use of what Lightning keeps private, which its loops are. tests/test_private_names.py pins them."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from ..errors import UnsupportedVersionError

_CHECKED_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class CheckpointHooks:
    """Comes before `ModelCheckpoint` among the bases, and makes its two private steps ordinary hooks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base = type(self).__mro__[type(self).__mro__.index(CheckpointHooks) + 1]
        is_asked = all("_save_topk_checkpoint" in getattr(base, hook).__code__.co_names for hook in _CHECKED_HOOKS)
        if not (is_asked and hasattr(base, "_save_checkpoint") and hasattr(self, "_last_global_step_saved")):
            package = base.__module__.partition(".")[0]
            raise UnsupportedVersionError.of(package, "FlyteCheckpoint would not learn when a checkpoint is due")

    def on_checkpoint_due(self) -> None:
        raise NotImplementedError

    def on_checkpoint_written(self, path: str) -> None:
        raise NotImplementedError

    def _save_topk_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        self.on_checkpoint_due()
        super()._save_topk_checkpoint(trainer, monitor_candidates)  # type: ignore[misc]

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        super()._save_checkpoint(trainer, filepath)  # type: ignore[misc]
        self.on_checkpoint_written(filepath)

    def skip_checkpoint_of(self, step: int) -> None:
        self._last_global_step_saved = step


def collective_timeout(trainer: Any) -> timedelta | None:
    """Only some strategies have one."""
    return getattr(trainer.strategy, "_timeout", None)


def saved_loader_states(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


class FitLoop:
    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def epochs_done(self) -> int:
        return self._loop.epoch_progress.current.processed

    @property
    def is_mid_epoch(self) -> bool:
        return self._loop.epoch_progress.current.started > self.epochs_done

    @property
    def is_restarting(self) -> bool:
        return self._loop.restarting

    @property
    def is_accumulating(self) -> bool:
        return self._loop._should_accumulate()

    @property
    def validates_next(self) -> bool:
        return self._loop.epoch_loop._should_check_val_fx(self._loop._data_fetcher)

    def load_loader_states(self, states: Any) -> None:
        self._loop._combined_loader._load_state_dicts(states)

    def restart_loaders(self) -> None:
        iter(self._loop._data_fetcher)

    def skip_batches_done(self) -> None:
        fetcher = self._loop._data_fetcher
        done = self._loop.epoch_loop.batch_progress.current.processed
        for _ in range(done):
            if next(fetcher, None) is None:
                break
        # Lightning adds the batches that are done.
        fetcher.fetched -= done

    def step_epoch_schedulers(self) -> None:
        self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
