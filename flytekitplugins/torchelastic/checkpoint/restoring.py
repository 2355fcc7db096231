"""Fills a user's state from a checkpoint's items, in two steps, so that nothing changes unless all is there.

The checkpoint gives the shape of the containers, since a fresh optimizer or loader does not have it yet.
"""

from __future__ import annotations

import collections
import math
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from ..core import text
from . import _dcp
from . import state as states
from .manifest import Item, Manifest
from .state import Keys, children, flat_name

_ABSENT: Any = object()
_ON_META = "is on the meta device, and holds no data. Call to_empty() on the model first"
Finish = Callable[[], Any]


class Mismatch(ValueError):
    """The state has something that the checkpoint has not."""


def _is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "placements")


def _in_place(own: Any, value: Any) -> Any:
    """The caller may have another name for a list or a generator, and go on with that."""
    kind = type(own).__name__
    if type(own) is not type(value):
        return value
    if isinstance(own, list):
        own[:] = value
    elif kind == "ndarray" and own.shape == value.shape and own.flags.writeable:
        own[...] = value
    elif isinstance(own, set):
        own.clear()
        own.update(value)
    elif isinstance(own, collections.deque):
        own.clear()
        own.extend(value)
    elif isinstance(own, random.Random):
        own.setstate(value.getstate())
    elif kind == "RandomState":
        own.set_state(value.get_state())
    elif hasattr(own, "bit_generator"):
        own.bit_generator.state = value.bit_generator.state
    else:
        return value
    return own


def _address(tensor: Any) -> int:
    return (tensor.to_local() if _is_dtensor(tensor) else tensor).data_ptr()


class Restorer:
    def __init__(self, manifest: Manifest, state: MutableMapping[str, Any]) -> None:
        self.manifest = manifest
        self._state = state
        self._mesh = None
        self.targets: dict[str, Any] = {}
        """By item: the tensor to read into, or None for another value, which the reading puts here."""
        self._owners: dict[int, Any] = {}
        """By the address of each tensor that is filled in place, the state's key that has it."""
        self._resizable: set[int] = set()
        # A model comes before any dict that shares its tensors.
        keys = sorted(state or manifest.outlines, key=lambda key: not states.is_stateful(state.get(key)))
        if missing := [repr(key) for key in keys if str(key) not in manifest.outlines]:
            raise Mismatch(f"it has no {text.listing(missing)}, only {text.listing([*map(repr, manifest.outlines)])}")
        outlines = {key: states.read_outline(manifest.outlines[str(key)]) for key in keys}
        self._finishes = {key: self._plan(state.get(key, _ABSENT), outlines[key], (key,), True) for key in keys}
        self.reads = _dcp.plan_reads(self.targets, manifest.items)
        self._check_coverage()

    def finish(self) -> None:
        for key, finish in self._finishes.items():
            if (value := finish()) is not self._state.get(key, _ABSENT):
                self._state[key] = value

    def _plan(self, own: Any, saved: Any, keys: Keys, is_strict: bool, like: Any = None) -> Finish:
        """`is_strict`: the user's tensors are filled in place, and each must be in the checkpoint with its shape."""
        import torch

        if states.is_stateful(own) or isinstance(own, torch.Generator):
            return self._plan_object(own, saved, keys)
        if not isinstance(saved, Mapping | list) or flat_name(keys) in self.manifest.items:
            return self._plan_item(own, keys, is_strict, like)
        mine = dict(children(list(own) if isinstance(own, tuple) else own))
        wanted = dict(children(saved))
        for key in mine:
            if not is_strict or key in wanted:
                continue
            if any(torch.is_tensor(each) or states.is_stateful(each) for each in states.leaves(mine[key])):
                # Another rank may have saved it.
                wanted[key] = {} if isinstance(mine[key], Mapping) else ...
        likes = like if isinstance(like, dict) else dict.fromkeys(wanted, like)
        finishes = {
            key: self._plan(mine.get(key, _ABSENT), each, (*keys, key), is_strict, likes.get(key))
            for key, each in wanted.items()
        }

        def finish() -> Any:
            found = {key: each() for key, each in finishes.items()}
            if not is_strict or not isinstance(own, list if isinstance(saved, list) else MutableMapping):
                made = states.with_children(saved, found)
                return tuple(made) if isinstance(own, tuple) else made
            if isinstance(own, list):
                own[:] = found.values()
            else:
                for key, value in found.items():
                    if mine.get(key, _ABSENT) is not value:
                        own[key] = value
            return own

        return finish

    def _plan_object(self, own: Any, saved: Any, keys: Keys) -> Finish:
        import torch

        if saved is ... and flat_name(keys) not in self.manifest.items:
            raise Mismatch(f"it has no {flat_name(keys)}")
        if isinstance(own, torch.optim.Optimizer):
            inner = self._plan_optimizer(own, saved, keys)
        elif isinstance(own, torch.nn.Module):
            # Older versions of torch leave such tensors out of the state.
            if any(each.is_meta for each in own.parameters()):
                raise Mismatch(f"{flat_name(keys)} {_ON_META}")
            current = states.state_of(own)
            # Those of quantisation take their shapes from the checkpoint.
            self._resizable |= {_address(each) for each in own.buffers() if not torch.nn.parameter.is_lazy(each)}
            # Ranks that hold different parts of a model, as a pipeline's stages do, may divide it differently now.
            its_items = [item for item in self.manifest.items.values() if item.path[: len(keys)] == list(keys)]
            is_whole = len(its_items) <= len(saved)
            if is_whole and (unexpected := [key for key in saved if key not in current]):
                raise Mismatch(f"its {flat_name(keys)} has {text.listing(unexpected, 3)}, which this model has not")
            inner = self._plan(current, {key: saved.get(key, ...) for key in current}, keys, True)
        else:
            # Asking a loader for its state would start its workers.
            is_loader = isinstance(own, torch.utils.data.DataLoader)
            inner = self._plan(_ABSENT if is_loader else states.state_of(own), saved, keys, False)

        def finish() -> Any:
            states.set_state(own, inner())
            return own

        return finish

    def _plan_optimizer(self, own: Any, saved: Any, keys: Keys) -> Finish:
        orders = [group["params"] for group in saved["param_groups"]]
        saved_sizes = [len(each) for each in orders]
        own_sizes = [len(group["params"]) for group in own.param_groups]
        if saved_sizes != own_sizes:
            raise Mismatch(f"its {flat_name(keys)} has groups of {saved_sizes} parameters, and this has {own_sizes}")
        # Groups that are made from sets have another order in each process.
        names = states.parameter_names(self._state)
        by_name = [[names.get(each) for each in group["params"]] for group in own.param_groups]
        if list(map(collections.Counter, by_name)) == list(map(collections.Counter, orders)):
            orders = by_name
        parameters = states.parameters_by_key(own, {"param_groups": [{"params": each} for each in orders]})
        current = {"state": {key: own.state.get(each, {}) for key, each in parameters.items()}}
        inner = self._plan(current, saved, keys, False, {"state": parameters})

        def finish() -> Any:
            state = inner()
            for group, order in zip(state["param_groups"], orders, strict=True):
                group["params"] = order
            return state

        return finish

    def _plan_item(self, own: Any, keys: Keys, is_strict: bool, like: Any) -> Finish:
        import torch

        name = flat_name(keys)
        if (item := self.manifest.items.get(name)) is None:
            raise Mismatch(f"it has no {name}")
        if _is_dtensor(own):
            self._mesh = own.device_mesh
        is_tensor = (torch.is_tensor(own) or hasattr(own, "local_shards")) and not torch.nn.parameter.is_lazy(own)
        if is_tensor and item.dtype and self._may_fill(own, item, keys, is_strict):
            self.targets[name] = own
        elif item.dtype:
            self.targets[name] = self._allocate(item, own if is_tensor and like is None else like)
        else:
            self.targets[name] = None

        def finish() -> Any:
            value = self.targets[name]
            if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == states.SPARSE:
                return value[1]
            return _in_place(own, value) if is_strict else value

        return finish

    def _may_fill(self, own: Any, item: Item, keys: Keys, is_strict: bool) -> bool:
        import torch

        name = flat_name(keys)
        dtype = getattr(torch, item.dtype)
        if not torch.is_tensor(own) or hasattr(own, "local_shards"):
            return True
        if list(own.shape) != item.size:
            if is_strict and own.numel() and _address(own) not in self._resizable:
                raise Mismatch(f"its {name} has the shape {item.size}, and this has the shape {list(own.shape)}")
            return False
        if is_strict and own.is_meta:
            raise Mismatch(f"{name} {_ON_META}")
        # A model's tied weights share a tensor and a value. Other tensors that are one now may have been two then.
        owner = keys[0] if is_strict else name
        is_own = not _address(own) or self._owners.setdefault(_address(own), owner) == owner
        return is_own and (own.dtype == dtype or (is_strict and own.is_floating_point() and dtype.is_floating_point))

    def _allocate(self, item: Item, like: Any) -> Any:
        """`like` is the parameter, for an optimizer's state."""
        import torch

        dtype = getattr(torch, item.dtype)
        if torch.is_tensor(like) and like.dim() and list(like.shape) == item.size:
            return torch.empty_like(like, dtype=dtype)
        mesh = like.device_mesh if _is_dtensor(like) else self._mesh
        if mesh is None or mesh.ndim != len(item.sharding):
            return torch.empty(item.size, dtype=dtype)
        from torch.distributed import tensor

        placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in item.sharding]
        return tensor.empty(item.size, dtype=dtype, device_mesh=mesh, placements=placements)

    def _check_coverage(self) -> None:
        """torch would leave the rest of a tensor as it is."""
        covered = dict.fromkeys(self.targets, 0)
        for read in self.reads:
            covered[read.dest_index.fqn] += math.prod(read.lengths)
        for name, target in self.targets.items():
            local = target.to_local() if _is_dtensor(target) else target
            if local is not None and not hasattr(local, "local_shards") and covered[name] < local.numel():
                raise Mismatch(f"it has only some shards of {name}. Every rank must save its own")
