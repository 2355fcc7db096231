"""Turns a rank's state into a manifest and the values to store. Each tells whether another rank has the same."""

from __future__ import annotations

import functools
import io
import math
import pickle
import uuid
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...storage.checksums import digest
from ..format import outline
from ..format.manifest import LONE_RANK, Chunk, Item, Manifest, Role
from ..objects import _dcp, pickled, subclasses
from ..objects.archives import Archive
from ..objects.digests import tensor_digests
from ..objects.tensors import MeshPositions, sharding_of
from ..objects.unwrapping import UnwrappedState


@dataclass
class ValueToStore:
    """A whole value, or this rank's shard of one."""

    name: str
    data: Any
    """This is a plain tensor, an `Archive`, or else the bytes to store."""
    size: int
    digest: str
    identity: str = ""
    """This is equal on two ranks only if the data is."""
    chunks: list[tuple[str, Chunk]] = field(default_factory=list)
    """This says which chunk of which item the value is, as yet with no file. Tied weights have several."""
    lacks_digest: bool = False
    """Whether it is to be hashed as it is written. Its identity is incomplete until then."""


@dataclass
class _PlannedTensor:
    """A tensor or a shard that is to be stored, before it has been hashed."""

    name: str
    item: Item
    data: Any
    box: Any
    is_shard: bool
    is_compared: bool
    """This says whether another rank may have the same, or something else under its name."""

    @property
    def is_whole_on_cpu(self) -> bool:
        return self.is_compared and not self.is_shard and _is_plain(self.data) and self.data.is_cpu

    @functools.cached_property
    def key(self) -> Hashable:
        """This is equal for tied weights, so they are stored once."""
        if _is_plain(self.data):
            return _view_key(self.data), self.item.mesh, self.is_shard
        return self.name, str(self.box)


def _is_plain(tensor: Any) -> bool:
    import torch

    return type(tensor) is torch.Tensor and tensor.numel() > 0


def _view_key(tensor: Any) -> Hashable:
    """Returns what is equal for two tensors that are the same view of the same memory."""
    layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), layout


class FlattenedState:
    """A rank's state, split into the items that are stored.

    `values` has the data to write, and `manifest` describes it, though its items have no chunks until they are given
    files. `weights` names the items in which the agent is to look for NaN.
    """

    def __init__(
        self, state: Mapping[Any, Any], ranks: int, can_resize: bool, hashed_later_from: float = math.inf
    ) -> None:
        """A whole tensor on the CPU of at least `hashed_later_from` bytes gets its digest through `add_digest`."""
        from torch.distributed.checkpoint import DefaultSavePlanner

        unwrapped = UnwrappedState(state, can_resize)
        self._ranks = ranks
        self._roles = unwrapped.roles
        self.weights = unwrapped.weights
        self._with_possible_shards = unwrapped.with_possible_shards
        self._positions = MeshPositions()
        self._planner = DefaultSavePlanner()
        try:
            self._planner.set_up_planner(unwrapped.plain, None, False)
        except ValueError as error:
            raise ValueError(
                f"save_checkpoint: two values would be stored under one name, as keys such as 1 and '1' are ({error}). "
                "Rename one."
            ) from None
        self.values: dict[Hashable, ValueToStore] = {}
        self.manifest = Manifest(classes=unwrapped.classes, partial=unwrapped.partial, structs=unwrapped.structs)
        for name, key in unwrapped.keys.items():
            of_key = outline.outline_of(unwrapped.plain[name], (name,), self._planner.state_dict)
            self.manifest.outlines[name] = outline.encode(of_key)
            if name != key:
                self.manifest.keys[name] = outline.encode(key)
        writes = _dcp.plan_writes(self._planner.state_dict)
        planned = [write if write.tensor_data is None else self._plan_tensor(write) for write in writes]
        tensors = [entry for entry in planned if isinstance(entry, _PlannedTensor)]
        self._hashed_later = {
            tensor.key
            for tensor in tensors
            if ranks > 1 and tensor.is_whole_on_cpu and tensor.data.nbytes >= hashed_later_from
        }
        self._digests = self._hash_tensors([tensor for tensor in tensors if tensor.key not in self._hashed_later])
        for entry in planned:
            if isinstance(entry, _PlannedTensor):
                self._add_tensor(entry)
            else:
                self._add_pickle(entry)

    def add_digest(self, value: ValueToStore, found: str) -> None:
        value.digest = found
        value.identity += found
        for name, _ in value.chunks:
            self.manifest.items[name] = replace(self.manifest.items[name], digest=found)

    def _add_pickle(self, write_item: Any) -> None:
        import torch

        name = write_item.index.fqn
        stream: Any = io.BytesIO()
        given = self._planner.state_dict[name]
        try:
            if isinstance(given, outline.Records):
                # torch's own protocol takes twice the room for NumPy's scalars.
                torch.save(given.container, stream, pickle_protocol=4)
            else:
                torch.save(outline.without_wrappers(given), stream)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The state's {name} cannot be pickled: {error}. Leave it out, or give it state_dict and "
                "load_state_dict."
            ) from error
        data = stream.getbuffer()
        value = self.values[name] = ValueToStore(name, data, data.nbytes, digest(data))
        value.identity = f"{name} {value.digest}"
        value.chunks.append((name, Chunk("", 0, [], [])))
        item = Item(list(self._planner.mappings[name]), [], value.digest)
        if self._ranks > 1 and name in self._with_possible_shards:
            item = replace(item, digest=pickled.digest_on_any_device(given), role=Role.STATE)
        self.manifest.items[name] = item

    def _plan_tensor(self, write_item: Any) -> _PlannedTensor:
        name = write_item.index.fqn
        whole = self._planner.state_dict[name]
        resolved: Any = self._planner.resolve_data(write_item)
        data = subclasses.copy_attributes(resolved, resolved.detach())
        placements = getattr(whole, "placements", ())
        if any(placement.is_partial() for placement in placements):
            raise ValueError(f"save_checkpoint: {name} is a partial DTensor. Reduce it first, with full_tensor().")
        item = Item(
            list(self._planner.mappings[name]),
            [],
            dtype=str(data.dtype).removeprefix("torch."),
            size=list(write_item.tensor_data.size),
            sharding=list(sharding_of(whole)),
            role=self._roles.get(name, Role.OTHER),
            device="" if data.is_cpu else data.device.type,
            is_subclass=subclasses.is_subclass(data),
        )
        is_shard = write_item.type.name == "SHARD"
        is_compared = not is_shard
        if position := self._positions.of(whole):
            item = replace(item, mesh=digest(position.to_json()))
            self.manifest.meshes[item.mesh] = position
            # A load must know whether other meshes had the same.
            is_compared = whole.device_mesh.size() < self._ranks
        return _PlannedTensor(name, item, data, write_item.tensor_data.chunk, is_shard, is_compared)

    def _hash_tensors(self, planned: list[_PlannedTensor]) -> dict[Hashable, str]:
        """Returns the digests of the plain tensors that are compared with other ranks', by their keys."""
        tensors = {tensor.key: tensor.data for tensor in planned if tensor.is_compared and _is_plain(tensor.data)}
        return dict.fromkeys(tensors, LONE_RANK) if self._ranks == 1 else tensor_digests(tensors)

    def _add_tensor(self, planned: _PlannedTensor) -> None:
        name, item, box, is_shard = planned.name, planned.item, planned.box, planned.is_shard
        key = planned.key
        if key not in self.values:
            value = self.values[key] = self._tensor_value(planned)
            # Within a mesh, the same shard is the same data.
            owner = (item.mesh or uuid.uuid4().hex) if is_shard else value.digest
            value.identity = f"{name} {item.dtype} {box} {owner}"
            value.lacks_digest = key in self._hashed_later
        value = self.values[key]
        value.chunks.append((name, Chunk("", 0, list(box.offsets), list(box.sizes), value.digest if is_shard else "")))
        self.manifest.items.setdefault(name, item if is_shard else replace(item, digest=value.digest))

    def _tensor_value(self, planned: _PlannedTensor) -> ValueToStore:
        if _is_plain(planned.data):
            return ValueToStore(planned.name, planned.data, planned.data.nbytes, self._digests.get(planned.key, ""))
        archive = Archive(planned.data)
        size, found = archive.size_and_digest(planned.is_compared and self._ranks > 1)
        return ValueToStore(planned.name, archive, size, LONE_RANK if planned.is_compared and not found else found)
