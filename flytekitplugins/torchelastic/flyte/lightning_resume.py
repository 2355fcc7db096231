"""Makes a resumed `fit()` go the way that an undisturbed one went.

An epoch that was under way begins again, with its hooks and the random states that it had, and reads up to its batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoint.objects.loaders import keeps_its_place
from ..core import text
from . import _lightning, callbacks, lightning_hooks, training_state
from .lightning_record import Recorder, attribute_owners, file_name, samples_a_batch, score_keepers
from .training_state import generators_of, set_random_states


class Resume:
    """A key may be missing from what an earlier release has recorded."""

    def __init__(
        self, trainer: Any, recorder: Recorder, folder: Path, is_own_job: bool, stack: contextlib.ExitStack
    ) -> None:
        import torch

        self._trainer = trainer
        self._model = trainer.lightning_module
        self._loop = _lightning.FitLoop(trainer)
        self._recorder = recorder
        self._is_own_job = is_own_job
        self._stack = stack
        own_file = folder / file_name(trainer.global_rank, trainer.world_size)
        file = own_file if own_file.exists() else next(folder.glob("rank-0-of-*.pt"), None)
        self._saved = torch.load(file, "cpu", weights_only=False) if file else {}
        self._own = self._saved if own_file.exists() else {}
        """Empty at another world size."""
        self._gradients = file.with_suffix(".gradients") if file else None
        self._counters: dict[str, Any] | None = None
        """Of the epoch that was under way."""
        self._is_before_epoch = False
        self._has_begun = False
        self._loop.wrap(
            stack,
            begin_fit=self._begin_fit,
            make_loaders=self._make_loaders,
            begin_epoch=self._begin_epoch,
            begin_batches=self._begin_batches,
        )

    def run(self, fit: Callable[[], None], is_between_iterations: bool, lightnings_loader_states: Any) -> None:
        self._loader_states = self._own.get("loader states") or lightnings_loader_states
        self._loop.forget_restart()
        self._make_first_loaders()
        self._trainer.callback_metrics.update(self._saved.get("metrics", {}))
        if not is_between_iterations:
            self._loop.finish_iteration()
        self._batches = self._batches_to_skip()
        self._check_loader_states()
        if self._loop.is_mid_epoch:
            self._counters = self._loop.rewind_epoch()
        self._is_before_epoch = True
        fit()
        if self._is_own_job and not self._has_begun:
            # Lightning skips a fit that had ended, and with it the hooks that put averaged weights in place.
            self._loop.run_start_and_end()

    def _make_first_loaders(self) -> None:
        """As they were made, since they may depend on the epoch."""
        training, validation = self._saved.get("loaded at", (self._trainer.current_epoch, float("-inf")))
        if "loaders made" in self._own:
            set_random_states(self._own["loaders made"])
        self._loop.make_loaders(training)
        self._loop.make_validation_loaders(validation)

    def _batches_to_skip(self) -> int:
        """At another world size, as many as make the samples that the epoch has had."""
        done = self._loop.batches_done
        if "samples a batch" not in self._saved or not self._loop.loaders:
            return done
        before = self._saved["samples a batch"]
        now = samples_a_batch(self._trainer)
        callbacks.note_global_batch(
            before * self._saved["accumulation"][0],
            now * self._recorder.accumulation,
            "The epoch goes on from the sample that it had reached, less part of a step, but later ones have another "
            "number of steps",
            "accumulate_grad_batches",
        )
        if before == now:
            return done
        steps = done * before // (now * self._recorder.accumulation)
        return steps * self._recorder.accumulation

    def _check_loader_states(self) -> None:
        """They count one rank's batches, which at another world size or batch size are other samples."""
        import torch

        if not self._loader_states or not self._loop.loaders:
            return
        now = samples_a_batch(self._trainer)
        if self._own and self._own.get("samples a batch", now) == now:
            return
        datasets = [getattr(each, "dataset", None) for each in self._loop.loaders]
        if any(each is None or isinstance(each, torch.utils.data.IterableDataset) for each in datasets):
            callbacks.say(
                "The loader's state is of another world size or batch size. Unless the loader allows for that, some "
                "samples are repeated and others left out."
            )
        else:
            self._loader_states = None

    def _begin_fit(self, original: Callable[[], None]) -> None:
        original()
        if self._has_begun:
            return
        self._has_begun = True
        if begin_averaging := _lightning.prepare_averaging(self._trainer):
            with training_state.put_back(self._model, self._trainer.optimizers, ()):
                begin_averaging()
        if self._is_own_job:
            self._restore_pruning()
            self._restore_settings()
            self._restore_own_values()
        self._restore_gradients()
        if self._counters is None:
            self._load_loaders_between_epochs()
            self._restore_random_states("now")

    def _restore_pruning(self) -> None:
        if pruned := self._saved.get("pruned"):
            training_state.prune_as(self._model, pruned)
            _lightning.reset_pruned_weights(self._trainer)
            for name, (value, _) in pruned.items():
                self._model.get_parameter(f"{name}_orig").detach().copy_(value)

    def _restore_settings(self) -> None:
        """What hooks have changed in earlier epochs."""
        if "modes" in self._saved:
            training_state.set_modes(self._model, self._saved["modes"])
            first, last = self._saved["accumulation"]
            if last != first:
                self._trainer.accumulate_grad_batches = last

    def _restore_own_values(self) -> None:
        for key, callback in score_keepers(self._trainer).items():
            if self._trainer.global_rank and key in self._own.get("scores", {}):
                callback.load_state_dict(self._own["scores"][key])
        for name, (value, state) in self._own.get("unsynchronized", {}).items():
            parameter = self._model.get_parameter(name)
            parameter.detach().copy_(value)
            for optimizer in self._trainer.optimizers:
                for key, each in optimizer.state.get(parameter, {}).items():
                    optimizer.state[parameter][key] = (
                        state[key].to(each.device) if hasattr(each, "device") else state[key]
                    )

    def _restore_gradients(self) -> None:
        import torch

        if not (self._recorder.gradients and self._gradients and self._gradients.exists()):
            return
        if self._own or isinstance(self._trainer.model, torch.nn.parallel.DistributedDataParallel):
            self._recorder.gradients.restore(torch.load(self._gradients, "cpu", weights_only=True))
        else:
            callbacks.say(
                "The shards of the gradients that were being gathered do not fit this world size, and are lost."
            )

    def _restore_random_states(self, moment: str) -> None:
        if self._own.get(moment):
            set_random_states(self._own[moment], generators_of(self._loop.loaders))

    @property
    def _has_stateful_loaders(self) -> bool:
        return bool(self._loader_states) and all(map(keeps_its_place, self._loop.loaders))

    def _load_loaders_between_epochs(self) -> None:
        if not self._has_stateful_loaders:
            return
        self._loop.load_loader_states(self._loader_states)
        for loader in self._loop.loaders:
            # TorchData's next iterator would go on with the epoch that has ended.
            if hasattr(loader, "next_iter_state"):
                iter(loader)

    def _make_loaders(self, original: Callable[[], None]) -> None:
        if self._is_before_epoch:
            return
        original()
        if self._counters is not None:
            self._restore_random_states("epoch")
            self._recorder.note_epochs_start()

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        if not self._is_before_epoch:
            original()
            return
        self._is_before_epoch = False
        trainer = self._trainer
        owners = attribute_owners(trainer)
        before = training_state.numbers(owners)
        if self._counters is None:
            original()
        else:
            with lightning_hooks.saved_state_kept(trainer):
                original()
        if self._is_own_job:
            self._settle_numbers(owners, before)

    def _settle_numbers(self, owners: dict[str, Any], before: dict[tuple[str, str], Any]) -> None:
        """`before` is from before the epoch's first hooks."""
        after = training_state.numbers(owners)
        lost = []
        for (owner, attribute), saved in self._own.get("numbers", {}).items():
            key = (owner, attribute)
            if owner not in owners or after.get(key) == saved:
                continue
            if after.get(key) == before.get(key):
                lost.append(f"{owner}.{attribute}")
            elif self._counters is not None:
                setattr(owners[owner], attribute, saved)
        if public := [each for each in lost if "._" not in each]:
            callbacks.say(
                f"{text.listing(public, 4)} had another value at the checkpoint, which does not hold it. If training "
                "depends on that, keep it through on_save_checkpoint and on_load_checkpoint, or a state_dict."
            )

    def _begin_batches(self, original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        if self._counters is None:
            return
        counters = self._counters
        self._counters = None
        if self._has_stateful_loaders:
            self._loop.load_loader_states(self._loader_states)
            self._loop.restart_loaders(self._own.get("prefetched", []))
        else:
            self._loop.skip_batches(self._batches)
        self._loop.forward(counters, self._batches)
        if self._is_own_job:
            self._restore_settings()
        self._loop.continue_logged_sums(self._stack, self._own.get("logged sums", {}))
        training_state.set_metric_states(self._model, self._own.get("metric states", {}))
        self._restore_random_states("now")
