"""Saves the attributes that a training changes in the user's module and callbacks, and that no checkpoint holds.

An *owner* is an object whose attributes are followed: the module and its submodules, the user's callbacks, and the
helpers and further models that those have when training starts. An attribute is saved as a pickle. In it, an object
that was there at the start stands as its path, so that after a resume it is the new round's object.
"""

from __future__ import annotations

import collections
import enum
import functools
import io
import numbers
import pickle
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import cloudpickle

from ...checkpoint import state as states
from ...checkpoint.digests import tensor_digest
from ...checkpoint.objects import generators
from ...checkpoint.tensors import has_memory, is_dtensor, local_part, storage_of
from ...core import _torch
from ...core.checksums import digest
from .. import ranks

Key = tuple[str, str]
"""An owner's name, and its attribute's."""
_WHOLE_STATE = "state"
"""The one attribute of a generator, or of a library's object with a `state_dict`."""
_PLAIN = (type(None), str, bytes, numbers.Number, enum.Enum, PurePath, range)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _Packed(NamedTuple):
    """An attribute's value. It is stored as a plain tuple."""

    pickled: bytes
    tensors: list[Any]
    is_first_container: bool
    """Whether it is still the list or dict that the attribute had at the start, which others may share."""


class _Pickler(cloudpickle.Pickler):
    """`refer` returns what is to stand for an object, or None if that is to be pickled."""

    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        self._refer = refer
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return self._refer(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        self._resolve = resolve
        super().__init__(file)

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("lightning", "pytorch_lightning")


def users_callbacks(trainer: Any) -> list[Any]:
    """Lightning's own callbacks, and their subclasses, keep what they need."""

    def extends_lightnings(callback: Any) -> bool:
        return any(_is_lightnings(kind) for kind in type(callback).__mro__ if kind.__name__ != "Callback")

    return [callback for callback in trainer.callbacks if not extends_lightnings(callback)]


def first_owners(trainer: Any) -> dict[str, Any]:
    """Returns the module, its submodules and the user's callbacks, by name."""
    owners = {f"model.{name}".rstrip("."): module for name, module in trainer.lightning_module.named_modules()}
    counts = collections.Counter[str]()
    for callback in users_callbacks(trainer):
        counts[name := type(callback).__name__] += 1
        owners[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return owners


def _inside(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container


def _can_be_read(tensor: Any) -> bool:
    """FSDP leaves tensors on its modules whose memory it has freed."""
    local = local_part(tensor)
    return not local.is_meta and not (has_memory(local) and local.untyped_storage().nbytes() == 0)


def _digest(tensor: Any) -> str:
    return tensor_digest(tensor) if has_memory(tensor) else repr(tensor)


@functools.cache
def _attributes_of_any(base: type) -> Collection[str]:
    return {*vars(base()), "_hparams", "_hparams_initial", "_hparams_name", "_metric_attributes"}


class Attributes:
    """It is made after `on_train_start`, and takes all that it finds then for unchanged."""

    def __init__(self, trainer: Any) -> None:
        model = trainer.lightning_module
        self._package = type(model).__module__.partition(".")[0]
        self._base = next(kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
        self._owners = first_owners(trainer)
        self._model = model
        self._in_model = set(map(id, model.modules()))
        self._objects: dict[str, Any] = {}
        """Those that were there at the start, by path. A tensor's reference is weak, so that it can be freed."""
        self._paths: dict[int, str] = {}
        self._containers: dict[Key, int] = {}
        self._weights = dict([*model.named_parameters(), *_torch.persistent_buffers(model)])
        self._storages = set(map(storage_of, self._weights.values()))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        lightnings = [trainer, trainer.datamodule, *trainer.callbacks, *trainer.optimizers, *schedulers]
        for path, value in [*self._owners.items(), *self._weights.items(), *enumerate(lightnings)]:
            self._know(str(path), value)
        for name, owner in list(self._owners.items()):
            self._explore_owner(name, owner)
        packed = self._pack_all()
        self._at_start = {key: self._digest(value) for key, value in packed.items()}
        for key in self._with_copies_of_weights(packed):
            # A resumed round would make these of other weights.
            del self._at_start[key]

    def _know(self, path: str, value: Any) -> None:
        import torch

        if value is not None and not self._path_of(value):
            self._objects[path] = weakref.ref(value) if torch.is_tensor(value) else lambda: value
            self._paths[id(value)] = path

    def _path_of(self, value: Any) -> str | None:
        path = self._paths.get(id(value))
        return path if path and self._objects[path]() is value else None

    def _is_users(self, kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_library = file.startswith(_LIBRARIES) if file else kind.__module__ in sys.builtin_module_names
        package = kind.__module__.partition(".")[0]
        is_other = is_library or package in ("flytekit", "flytekitplugins")
        return kind is types.SimpleNamespace or package == self._package or not is_other

    def _is_helper(self, value: Any) -> bool:
        import torch

        if isinstance(value, torch.nn.Module) or generators.is_generator(value):
            return True
        is_data = isinstance(value, Iterable | torch.utils.data.Dataset)
        if is_data or any(map(_is_lightnings, type(value).__mro__)):
            return False
        return states.has_state_methods(value) or (hasattr(value, "__dict__") and self._is_users(type(value)))

    def _explore_owner(self, name: str, owner: Any) -> None:
        import torch

        if self._has_whole_state(owner):
            return
        is_other_model = isinstance(owner, torch.nn.Module) and id(owner) not in self._in_model
        children = dict(owner.named_children()) if is_other_model else {}
        for attribute, value in (self._attributes(owner) | children).items():
            self._containers[name, attribute] = id(value)
            self._explore(f"{name}.{attribute}", value, set())

    def _explore(self, path: str, value: Any, above: set[int]) -> None:
        import numpy

        if isinstance(value, (*_PLAIN, numpy.ndarray, numpy.generic)) or self._path_of(value) or id(value) in above:
            return
        if isinstance(value, _CONTAINERS):
            for position, child in enumerate(_inside(value)):
                self._explore(f"{path}[{position}]", child, above | {id(value)})
            return
        self._know(path, value)
        if self._is_helper(value):
            self._owners[path] = value
            self._explore_owner(path, value)

    def _has_whole_state(self, owner: Any) -> bool:
        import torch

        if isinstance(owner, torch.nn.Module) or any(map(_is_lightnings, type(owner).__mro__)):
            return False
        return generators.is_generator(owner) or states.has_state_methods(owner)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        import torch

        if self._has_whole_state(owner):
            return {_WHOLE_STATE: generators.state_of(owner) if generators.is_generator(owner) else owner.state_dict()}
        if not isinstance(owner, torch.nn.Module):
            return dict(vars(owner))
        usual = _attributes_of_any(self._base if isinstance(owner, self._base) else torch.nn.Module)
        plain = {name: value for name, value in vars(owner).items() if name not in usual}
        tensors = dict([*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)])
        if id(owner) not in self._in_model:
            return plain | tensors
        return plain | {name: tensors[name] for name in _torch.transient_buffer_names(owner) if name in tensors}

    def _is_state(self, value: Any, above: frozenset[int] = frozenset()) -> bool:
        """Says whether the value can be made again in another process, as an open file or a client cannot."""
        import numpy
        import torch

        if isinstance(value, (*_PLAIN, numpy.ndarray, numpy.generic)) or id(value) in above:
            return True
        if torch.is_tensor(value):
            return self._is_weight(value) or (not torch.nn.parameter.is_lazy(value) and _can_be_read(value))
        if self._path_of(value) or isinstance(value, torch.nn.Module) or generators.is_generator(value):
            return True
        if not (isinstance(value, _CONTAINERS) or self._is_helper(value)):
            return isinstance(value, torch.dtype | torch.device)
        children = _inside(value) if isinstance(value, _CONTAINERS) else vars(value).values()
        inner = above | {id(value)}
        return all(self._is_state(child, inner) for child in children)

    def _is_weight(self, tensor: Any) -> bool:
        """Says whether it was there at the start as one of the model's tensors, or as a view of one."""
        path = self._path_of(tensor)
        return path is not None and (path in self._weights or storage_of(tensor) in self._storages)

    def _pack(self, key: Key, value: Any) -> _Packed:
        import torch

        tensors: list[Any] = []
        places: dict[int, int] = {}

        def refer(inner: Any) -> Any:
            if not torch.is_tensor(inner) or self._is_weight(inner):
                return self._path_of(inner)
            if places.setdefault(id(inner), len(tensors)) == len(tensors):
                tensors.append(inner)
            learns = inner.requires_grad if isinstance(inner, torch.nn.Parameter) else None
            whole_shape = tuple(inner.shape) if is_dtensor(inner) else None
            return places[id(inner)], self._path_of(inner), inner.is_cpu, learns, whole_shape

        try:
            _Pickler(stream := io.BytesIO(), refer).dump(value)
        except Exception as error:
            raise ValueError(
                f"FlyteCheckpoint: {'.'.join(key)} cannot be saved, so a restart would lose it: {error}. Make it in "
                "on_fit_start, or keep it through a state_dict."
            ) from error
        return _Packed(
            stream.getvalue(), [tensor.detach() for tensor in tensors], self._containers.get(key) == id(value)
        )

    def _pack_all(self) -> dict[Key, _Packed]:
        return {
            (name, attribute): self._pack((name, attribute), value)
            for name, owner in self._owners.items()
            for attribute, value in self._attributes(owner).items()
            if self._is_state(value)
        }

    @staticmethod
    def _digest(packed: _Packed) -> str:
        tensors = " ".join(_digest(local_part(tensor)) for tensor in packed.tensors)
        return digest(packed.pickled + tensors.encode())

    def _with_copies_of_weights(self, packed: Mapping[Key, _Packed]) -> Iterator[Key]:
        by_shape = collections.defaultdict(list)
        for parameter in filter(has_memory, self._model.parameters()):
            if parameter.requires_grad:
                by_shape[parameter.shape].append(local_part(parameter.detach()))
        digests = functools.cache(lambda shape: set(map(_digest, by_shape[shape])))
        for key, value in packed.items():
            alike = (tensor for tensor in value.tensors if tensor.shape in by_shape)
            if any(_digest(local_part(tensor)) in digests(tensor.shape) for tensor in alike):
                yield key

    def to_save(self, in_checkpoint: Collection[int]) -> dict[str, Any]:
        """Returns what this rank must save. All ranks call it, with the storages that Lightning's checkpoint has.

        What is equal on all ranks is saved by rank 0 alone.
        """
        changed = {}
        digests = {}
        for key, packed in self._pack_all().items():
            is_held = bool(packed.tensors) and all(storage_of(tensor) in in_checkpoint for tensor in packed.tensors)
            if not is_held and (found := self._digest(packed)) != self._at_start.get(key):
                changed[key] = tuple(packed._replace(tensors=list(map(local_part, packed.tensors))))
                digests[key] = f"{found} {ranks.own_rank()}" if any(map(is_dtensor, packed.tensors)) else found
        different = ranks.differing(digests)
        own = {key: value for key, value in changed.items() if key in different or ranks.own_rank() == 0}
        return {"values": own, "differing": sorted(different)}

    def put_back(self, of_rank_0: Mapping[str, Any], of_this_rank: Mapping[str, Any] | None) -> list[str]:
        """Returns the names of the attributes that keep their fresh values, as this rank's are not there."""
        different = of_rank_0["differing"]
        values = {key: value for key, value in of_rank_0["values"].items() if key not in different}
        left = [] if of_this_rank else list(different)
        for key, value in (values | (of_this_rank["values"] if of_this_rank else {})).items():
            try:
                self._set(key, _Packed(*value))
            except KeyError:
                # The program has changed, and no longer has the owner or an object that the value refers to.
                left.append(key)
        return [".".join(key) for key in left]

    def _unpack(self, packed: _Packed) -> Any:
        import torch

        @functools.cache
        def resolve(reference: Any) -> Any:
            if isinstance(reference, str):
                return self._objects[reference]()
            place, path, is_on_cpu, learns, whole_shape = reference
            saved = packed.tensors[place]
            own = self._objects[path]() if path in self._objects else None
            if torch.is_tensor(own) and local_part(own).shape == saved.shape:
                local_part(own.detach()).copy_(saved)
                return own
            tensor = saved.to("cpu" if is_on_cpu else self._model.device, copy=True)
            tensor = tensor if whole_shape is None else self._split_as_weight(tensor, whole_shape)
            return tensor if learns is None else torch.nn.Parameter(tensor, learns)

        return _Unpickler(io.BytesIO(packed.pickled), resolve).load()

    def _split_as_weight(self, local: Any, shape: tuple[int, ...]) -> Any:
        """Makes a DTensor again. One that is not a parameter is taken to be split as a parameter of its shape is."""
        like = next((each for each in self._model.parameters() if is_dtensor(each) and each.shape == shape), None)
        if like is None:
            raise KeyError(shape)
        return type(like.detach()).from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    def _set(self, key: Key, packed: _Packed) -> None:
        name, attribute = key
        owner = self._owners[name]
        value: Any = self._unpack(packed)
        own: Any = vars(owner).get(attribute) if hasattr(owner, "__dict__") else None
        if generators.is_generator(owner):
            generators.set_state(owner, value)
        elif self._has_whole_state(owner):
            owner.load_state_dict(value)
        elif packed.is_first_container and type(own) is type(value) and isinstance(own, dict | list):
            own.clear()
            own.update(value) if isinstance(own, dict) else own.extend(value)
        elif attribute in vars(owner):
            vars(owner)[attribute] = value
        else:
            setattr(owner, attribute, value)
