"""An optimizer's state, by the names of its parameters where the state has their model."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core import _torch, text
from . import state as states
from .manifest import Item, Role
from .models import Model
from .saved import Mismatch, Saved, Version
from .tensors import MeshPositions

# Schedulers add these to a group, and torch's releases have added those, with defaults for older states.
_ADDED_KEYS = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_SWITCHES = {"foreach", "fused", "maximize", "capturable", "differentiable", "decoupled_weight_decay"}
_WITH_OTHER_SHAPES = ("Adafactor", "LBFGS")


class ParameterName(NamedTuple):
    in_optimizer: str
    item: str
    """The flat name of the parameter itself."""


class SavedParameter(NamedTuple):
    parameter: Any
    key: Any
    """In the state that `load_state_dict` gets."""
    state: Saved
    """Empty if it has none."""
    item_names: list[str]
    """Those under which the parameter itself may have been saved."""

    def is_own_piece(self, item: Item) -> bool:
        """Whether this part of its state, in which the ranks differ, belongs to a parameter that did too."""
        if not item.dtype or (not item.size and self.parameter.dim()):
            return False
        manifests = [each.manifest for each in self.state.versions]
        for name in self.item_names:
            found = [each.items.get(name) for each in manifests]
            if found[0] and found[0].role is Role.REPLICA:
                continue
            if not all(each and each.digest for each in found) or len({each and each.digest for each in found}) > 1:
                return True
        return not self.item_names


class SavedGroup(NamedTuple):
    settings: Saved
    """Empty for a group with no parameters that no rank had."""
    parameters: list[SavedParameter]


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def parameter_names(state: Mapping[Any, Any]) -> dict[Any, ParameterName]:
    import torch

    names = {}
    for keys, module in states.leaves(state):
        if isinstance(module, torch.nn.Module):
            model = Model(module)
            for name, parameter in module.named_parameters():
                plain = ".".join(part for part in name.split(".") if part not in _torch.WRAPPER_ATTRIBUTES)
                names[parameter] = ParameterName(plain, states.flat_name((*keys, model.saved_name(name))))
    return names


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _own_names(optimizer: Any, names: Mapping[Any, ParameterName]) -> list[list[str]] | None:
    """By group, if each parameter has one to itself."""
    parameters = _parameters(optimizer)
    if not parameters or len({names[each].in_optimizer for each in parameters if each in names}) < len(parameters):
        return None
    return [[names[each].in_optimizer for each in group["params"]] for group in optimizer.param_groups]


def _state_dict(optimizer: Any) -> Any:
    import torch

    if not is_zero(optimizer):
        return optimizer.state_dict()
    # Its own would need all ranks' parts gathered on each.
    local = optimizer.optim.state
    state = {index: local[each] for index, each in enumerate(_parameters(optimizer)) if each in local}
    return torch.optim.Optimizer.state_dict(optimizer) | {"state": state}


def _is_standard(state: Any) -> bool:
    """Of a state or its outline."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(each, Mapping) and isinstance(each.get("params"), list) for each in groups
    )


def named_state(optimizer: Any, names: Mapping[Any, ParameterName]) -> Any:
    """As `get_state_dict` has it. That would make a fresh optimizer take a step."""
    state = _state_dict(optimizer)
    own = _own_names(optimizer, names)
    if own is None or not _is_standard(state) or _sizes(_groups(state)) != _sizes(own):
        return state
    keys = dict(zip(_flat(_groups(state)), _flat(own), strict=True))
    if not state["state"].keys() <= keys.keys():
        return state
    groups = [{**group, "params": each} for group, each in zip(state["param_groups"], own, strict=True)]
    return {**state, "state": {keys[key]: each for key, each in state["state"].items()}, "param_groups": groups}


def _groups(state: Mapping[str, Any]) -> list[list[Any]]:
    return [group["params"] for group in state["param_groups"]]


def _sizes(groups: list[list[Any]]) -> list[int]:
    return [len(each) for each in groups]


def _flat(groups: list[list[Any]]) -> list[Any]:
    return [key for group in groups for key in group]


def is_standard(saved: Saved) -> bool:
    return _is_standard(saved.versions[0].node)


class Pairing:
    """Finds the saved settings of each of an optimizer's groups, and the saved state of each parameter."""

    def __init__(
        self, optimizer: Any, saved: Saved, names: Mapping[Any, ParameterName], positions: MeshPositions
    ) -> None:
        self._optimizer = optimizer
        self._names = names
        self._positions = positions
        self._saved = saved.where(lambda each: _is_standard(each.node))
        self._group_numbers = {
            id(each.manifest): {key: number for number, group in enumerate(_groups(each.node)) for key in group}
            for each in self._saved.versions
        }
        self._is_partial = saved.name in saved.manifest.partial
        self._local = set(_parameters(optimizer.optim if is_zero(optimizer) else optimizer))
        self._by_last_key: dict[Any, list[str]] = collections.defaultdict(list)
        for name, item in saved.manifest.items.items():
            self._by_last_key[item.path[-1]].append(name)

    def groups(self) -> list[SavedGroup]:
        groups = []
        index = 0
        for number, (group, keys) in enumerate(zip(self._optimizer.param_groups, self._saved_keys(), strict=True)):
            listings = [self._listing(parameter, key) for parameter, key in zip(group["params"], keys, strict=True)]
            parameters = []
            for parameter, key, listing in zip(group["params"], keys, listings, strict=True):
                item_names = [self._names[parameter].item] if parameter in self._names else self._by_last_key[key]
                state = self._state(parameter, key, listing)
                parameters.append(SavedParameter(parameter, index if isinstance(key, str) else key, state, item_names))
                index += 1
            groups.append(SavedGroup(self._settings(number, keys, listings), parameters))
        return groups

    def other_state(self) -> Saved:
        """What an optimizer keeps among its parameters' states, for none of them."""
        return self._saved.child("state")

    def is_parameter(self, key: Any) -> bool:
        return key in self._group_numbers[id(self._saved.manifest)]

    def _saved_keys(self) -> list[list[Any]]:
        """For each parameter, by group."""
        saved = self._saved
        first = _groups(saved.versions[0].node)
        own = _own_names(self._optimizer, self._names)
        # Groups that are made from sets have another order in each process.
        if own and list(map(set, own)) == list(map(set, first)):
            return own
        if own and any(isinstance(key, str) for key in _flat(first)):
            saved.sources.require_all()
        known = {key for each in self._group_numbers.values() for key in each}
        is_divided = any(each.keys() != known for each in self._group_numbers.values())
        is_named = all(isinstance(key, str) for key in known)
        if own and is_divided and known.issuperset(_flat(own)):
            return own
        if is_divided and (is_named or not self._has_mesh()) and not saved.sources.is_same_layout:
            raise Mismatch(
                f"the ranks that saved its {saved.name} had different parameters, and nothing tells which are this "
                "rank's. Put the model into the state too, with the names that it had"
            )
        parameters = _parameters(self._optimizer)
        if parameters:
            first = _groups(self._nearest(saved, parameters[0]).versions[0].node)
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        if _sizes(first) != sizes:
            raise Mismatch(f"its {saved.name} has groups of {_sizes(first)} parameters, and this has {sizes}")
        self._check_names(_flat(first), parameters)
        return first

    def _has_mesh(self) -> bool:
        return any(map(self._positions.of, _parameters(self._optimizer)))

    def _check_names(self, keys: list[Any], parameters: list[Any]) -> None:
        """Positions decide, as in `load_state_dict`, unless a saved name is that of another parameter here."""
        present = {each.in_optimizer for each in self._names.values()}
        for key, parameter in zip(keys, parameters, strict=True):
            name = self._names[parameter].in_optimizer if parameter in self._names else key
            if key in present and key != name:
                raise Mismatch(f"its {self._saved.name} has {key} in the place where this has {name}")

    def _nearest(self, saved: Saved, parameter: Any) -> Saved:
        """With the ranks first that were where this one is on the whole mesh."""
        position = self._positions.of(parameter)
        if position is None or saved.sources.is_same_layout:
            return saved
        return saved.sorted_by(lambda each: not all(map(position.agrees_with, each.manifest.meshes.values())))

    def _number(self, version: Version, key: Any) -> int | None:
        return self._group_numbers[id(version.manifest)].get(key)

    def _listing(self, parameter: Any, key: Any) -> Saved:
        """The ranks that had this parameter."""
        listing = self._saved.where(lambda each: self._number(each, key) is not None)
        if parameter in self._names:
            item = self._names[parameter].item
            listing = listing.where(lambda each: item in each.manifest.items) or listing
        return self._nearest(listing, parameter)

    def _state(self, parameter: Any, key: Any, listing: Saved) -> Saved:
        state = listing.child("state").child(key)
        is_firsts = bool(state) and state.manifest is listing.manifest
        if self._is_partial and not is_firsts and parameter in self._local:
            state.sources.require_all()
        # A rank may have had no gradient for it.
        had_none = not is_firsts and not self._is_partial and state.sources.is_same_layout
        if had_none or parameter not in self._local:
            return state.where(lambda _: False)
        self._check_shapes(parameter, state)
        return state

    def _check_shapes(self, parameter: Any, state: Saved) -> None:
        kind = type(self._optimizer)
        if not kind.__module__.startswith("torch.optim.") or kind.__name__ in _WITH_OTHER_SHAPES:
            return
        for key in ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "prev", "ax"):
            moment = state.child(key)
            sizes = [item.size for item in map(moment.item_of, moment.versions) if item]
            if any(sizes) and list(parameter.shape) not in sizes:
                raise Mismatch(
                    f"its {moment.name} has the shape {sizes[0]}, and this parameter has the shape "
                    f"{list(parameter.shape)}"
                )

    def _settings(self, number: int, keys: list[Any], listings: list[Saved]) -> Saved:
        if not keys:
            return self._saved.child("param_groups").child(number)
        found: dict[tuple, Saved] = {}
        for key, listing in zip(keys, listings, strict=True):
            found.setdefault((id(listing.manifest), self._number(listing.versions[0], key)), listing)
        settings = [listing.child("param_groups").child(saved_number) for (_, saved_number), listing in found.items()]
        if len(set(map(_fingerprint, settings))) > 1:
            raise Mismatch(
                f"its {self._saved.name} has different settings for {text.listing(list(map(str, keys)), 3)}, which "
                "this has in one group"
            )
        self._check_settings(settings[0])
        return settings[0]

    def _check_settings(self, settings: Saved) -> None:
        """The same for an optimizer that is not torch's, and for a checkpoint that does not say whose it is."""
        own = getattr(self._optimizer, "defaults", {}).keys() - _ADDED_KEYS - _SWITCHES
        saved = set(settings.keys) - _ADDED_KEYS - _SWITCHES
        if own - saved and saved - own:
            raise Mismatch(
                f"its {self._saved.name} is of another kind, with the settings {sorted(saved - own)}, and this "
                f"{type(self._optimizer).__name__} has {sorted(own - saved)}"
            )


def setting_names(settings: Saved) -> list[str]:
    return [key for key in settings.keys if key not in ("params", "param_names")]


def _fingerprint(settings: Saved) -> frozenset:
    return frozenset((key, item.digest) for key in setting_names(settings) for item in settings.child(key).items())


def load(optimizer: Any, state: Any) -> None:
    if is_zero(optimizer):
        # It would keep the state of a parameter that has none in the checkpoint.
        optimizer.optim.state.clear()
    optimizer.load_state_dict(state)
