"""The state that a load fills, and what it has now."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, MutableMapping
from typing import Any

from . import optimizers, unwrapping
from . import state as states
from .manifest import MeshPosition
from .models import Model
from .targets import ABSENT
from .tensors import MeshPositions


class FreshState:
    """Each object is asked for its own only once, since that may take a collective."""

    def __init__(self, state: MutableMapping[Any, Any], known_names: Mapping[Any, optimizers.ParameterName]) -> None:
        """`known_names` are from earlier loads, since an optimizer may be loaded after its model."""
        states.top_level_names(state)
        self.state = state
        self.parameter_names = {**known_names, **optimizers.parameter_names(state)}
        self.positions = MeshPositions()
        self._states: dict[int, Any] = {}

    def state_of(self, value: Any) -> Any:
        import torch

        if id(value) not in self._states:
            self._states[id(value)] = ABSENT
            if isinstance(value, torch.nn.Module):
                self._states[id(value)] = Model(value).state()
            # Asking a loader would start its workers.
            elif not isinstance(value, torch.utils.data.DataLoader):
                # An object that has not begun may have none to give.
                with contextlib.suppress(Exception):
                    self._states[id(value)] = unwrapping.state_of(value)
        return self._states[id(value)]

    def mesh_positions(self) -> list[MeshPosition]:
        import torch

        tensors = list(self.parameter_names)
        for _, leaf in states.leaves(self.state):
            if isinstance(leaf, torch.optim.Optimizer):
                tensors += [each for group in leaf.param_groups for each in group["params"]]
            elif states.is_stateful(leaf) and not isinstance(leaf, torch.nn.Module):
                tensors += [each for _, each in states.leaves(self.state_of(leaf))]
            else:
                tensors.append(leaf)
        found = {id(each): each for each in map(self.positions.of, tensors) if each}
        return list(found.values())
