"""Makes a resumed `fit()` go the way that an undisturbed one went.

An epoch that was under way begins again, with its hooks and the random states that it had, and reads up to its batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from ...checkpoint.objects.loaders import keeps_its_place
from ...core import text
from ...worker.loader import ElasticLoader
from .. import random_states, ranks
from ..weights import SavedWeights
from . import _private, hooks, model_state
from .data import Data, is_stream
from .owners import first_owners
from .record import RESUME_FILE, Recorder, is_replicated, score_keepers


class Resume:
    """It is made when Lightning has read the checkpoint's file, and takes the fit loop over when that starts."""

    def __init__(self, trainer: Any, data: Data, checkpoint: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._loop = _private.FitLoop(trainer)
        self._data = data
        self._saved = data.saved
        self._own = data.saved.of_this_rank
        self._stack = stack
        self._is_between_iterations = checkpoint.get("is_between_iterations", False)
        self._loader_states = self._own.get("loader states") or _private.saved_loader_states(checkpoint)
        self._prefetched = self._own.get("prefetched", [])
        self._reseeded: Collection[str | int] = ()
        self._counters: dict[str, Any] | None = None
        """Those of the epoch that was under way, until it has been read up to its batch."""
        self._is_before_epoch = True
        self._has_begun = False

    def run(self, fit: Callable[[], None], recorder: Recorder) -> None:
        self._recorder = recorder
        self._loop.forget_restart()
        self._make_first_loaders()
        self._trainer.callback_metrics.update(self._saved.closest.get("metrics", {}))
        if not self._is_between_iterations:
            self._loop.finish_iteration()
        self._fit_loader_states()
        self._place = self._data.find_place()
        if self._loop.is_mid_epoch:
            self._counters = self._loop.rewind_epoch()
        self._loop.wrap(
            self._stack,
            begin_fit=self._begin_fit,
            make_loaders=self._make_loaders,
            begin_epoch=self._begin_epoch,
            begin_batches=self._begin_batches,
        )
        fit()
        if self._saved.is_own and not self._has_begun:
            # Lightning skips a fit that had ended, and with it the hooks that put averaged weights in place.
            self._loop.run_start_and_end()

    def _make_first_loaders(self) -> None:
        """Makes them as they were made, since they may depend on the epoch."""
        saved = self._saved.closest
        training, validation = saved.get("loaded at", (self._trainer.current_epoch, float("-inf")))
        if not self._own:
            self._reseeded = random_states.reseed_ranks_own(self._trainer.global_step)
        random_states.put_back(saved.get("loaders made", {}), but=self._reseeded)
        self._loop.make_loaders(training)
        if not self._own:
            self._reseeded = random_states.reseed_ranks_own(self._trainer.global_step, self._data.generators)
        self._loop.make_validation_loaders(validation)

    def _fit_loader_states(self) -> None:
        """They count one rank's batches, which at another world size or batch size are other samples."""
        loaders = self._loop.loaders
        if not (self._loader_states and loaders) or self._data.has_same_batches:
            return
        if len(loaders) == 1 and isinstance(loaders[0], ElasticLoader):
            self._deal_parts_anew()
        elif not any(map(is_stream, loaders)):
            self._loader_states = None
        elif not ranks.can_resize():
            ranks.say(
                "The loader's state is of another world size or batch size. Unless the loader allows for that, some "
                "samples are repeated and others left out."
            )

    def _deal_parts_anew(self) -> None:
        """Gives this rank its parts of an `ElasticLoader`, and their batches that Lightning had fetched ahead."""
        records = list(self._saved.of_all_ranks())
        self._loader_states = [{key: each for record in records for key, each in record["loader states"][0].items()}]
        place = self._trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        self._prefetched = []
        for fetches in zip(*(record["prefetched"] for record in records), strict=True):
            batches = [batch for of_rank, *_ in fetches for batch in of_rank]
            share = len(batches) // place["num_replicas"]
            self._prefetched.append((batches[place["rank"] * share :][:share], *fetches[0][1:]))

    def _begin_fit(self, original: Callable[[], None]) -> None:
        settings = model_state.GroupSettings(self._trainer.optimizers)
        original()
        if self._has_begun:
            return
        self._has_begun = True
        if begin_averaging := _private.prepare_averaging(self._trainer):
            with model_state.put_back(self._model, self._trainer.optimizers, ()):
                begin_averaging()
        if self._saved.is_own:
            self._restore_pruning()
        if self._ensure_weights():
            # A hook has changed them. If it was a schedule-free optimizer's `train()`, the mode goes back with them.
            settings.put_back()
        if self._saved.is_own:
            self._restore_settings()
            self._restore_own_values()
        self._restore_gradients()
        self._restore_attributes()
        if self._counters is None:
            self._load_loaders_between_epochs()
            self._restore_random_states("now")

    def _ensure_weights(self) -> bool:
        def from_file(_: object) -> dict[str, Any]:
            checkpoint = self._trainer.strategy.load_checkpoint(str(self._saved.folder / RESUME_FILE))
            # `WeightAveraging` puts the average in the model's place.
            return checkpoint.get("current_model_state") or checkpoint["state_dict"]

        found = self._saved.of_rank_0.get("weights", {}), self._own.get("weights", {})
        has_whole_file = (self._saved.folder / RESUME_FILE).is_file()
        saved = SavedWeights(*found, is_replicated(self._trainer) and has_whole_file, self._saved.is_own)
        return saved.ensure(self._model, [from_file], f"the checkpoint of step {self._trainer.global_step}")

    def _restore_pruning(self) -> None:
        if pruned := self._saved.of_rank_0.get("pruned"):
            model_state.prune_as(self._model, pruned)
            _private.reset_pruned_weights(self._trainer)
            for name, (value, _) in pruned.items():
                self._model.get_parameter(f"{name}_orig").detach().copy_(value)

    def _restore_settings(self) -> None:
        """Puts back what hooks have changed in earlier epochs."""
        if "modes" in (saved := self._saved.closest):
            model_state.set_modes(self._model, saved["modes"])
            first, last = saved["accumulation"]
            if last != first:
                self._trainer.accumulate_grad_batches = last

    def _restore_own_values(self) -> None:
        for key, callback in score_keepers(self._trainer).items():
            if self._trainer.global_rank and key in self._own.get("scores", {}):
                callback.load_state_dict(moved_to_folder_of(callback, self._own["scores"][key]))
        for name, (value, state) in self._own.get("unsynchronized", {}).items():
            parameter = self._model.get_parameter(name)
            parameter.detach().copy_(value)
            for optimizer in self._trainer.optimizers:
                for key, each in optimizer.state.get(parameter, {}).items():
                    optimizer.state[parameter][key] = (
                        state[key].to(each.device, copy=True) if hasattr(each, "device") else state[key]
                    )

    def _restore_gradients(self) -> None:
        import torch

        if not (self._recorder.gradients and (file := self._saved.gradients_file(self._trainer))):
            return
        if self._own or isinstance(self._trainer.model, torch.nn.parallel.DistributedDataParallel):
            self._recorder.gradients.restore(torch.load(file, "cpu", weights_only=True))
        else:
            ranks.say("The shards of the gradients that were being gathered do not fit this world size, and are lost.")

    def _restore_attributes(self) -> None:
        assert self._recorder.attributes
        saved = self._saved.of_rank_0.get("attributes")
        if saved and (left := self._recorder.attributes.put_back(saved, self._own.get("attributes"))):
            ranks.say(
                f"{text.listing(left)} could not be put back, and begin anew. At another world size, that is so for "
                "whatever differed between the ranks. Keep what training needs through a state_dict."
            )

    def _restore_random_states(self, moment: str) -> None:
        random_states.put_back(self._saved.closest.get(moment, {}), self._data.generators, self._reseeded)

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
            self._data.note_epochs_start()

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        self._is_before_epoch = False
        if self._counters is None:
            original()
            return
        owners = first_owners(self._trainer)
        before = model_state.numbers(owners)
        with hooks.saved_state_kept(self._trainer):
            original()
        # The rest of the epoch may have set a number back to its first value, and so not among the saved attributes.
        for (owner, attribute), _ in model_state.numbers(owners).items() - before.items():
            if self._saved.is_own and (owner, attribute) in self._own.get("numbers", {}):
                setattr(owners[owner], attribute, self._own["numbers"][owner, attribute])
        self._restore_attributes()

    def _begin_batches(self, original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        if self._counters is None:
            return
        counters = self._counters
        self._counters = None
        done, to_drop = self._place
        if self._has_stateful_loaders:
            self._loop.load_loader_states(self._loader_states)
            self._loop.restart_loaders(self._prefetched)
        else:
            self._loop.skip_batches(to_drop)
        self._loop.forward(counters, done)
        if self._saved.is_own:
            self._restore_settings()
        self._loop.continue_logged_sums(self._stack, self._own.get("logged sums", {}))
        # Format 3 has TorchMetrics' states by themselves, and not among the attributes.
        model_state.set_metric_states(self._model, self._own.get("metric states", {}))
        if to_drop or self._has_stateful_loaders:
            self._restore_random_states("now")


def moved_to_folder_of(callback: Any, state: dict[str, Any]) -> dict[str, Any]:
    """With a logger, the folder has a new version in each round, and `ModelCheckpoint` would forget the best score."""
    if not (before := state.get("dirpath")):
        return state

    def moved(path: str) -> str:
        return f"{callback.dirpath}{path[len(before) :]}" if path.startswith(before) else path

    paths = {key: moved(value) for key, value in state.items() if key.endswith("path") and value}
    return state | paths | {"best_k_models": {moved(path): score for path, score in state["best_k_models"].items()}}
