"""Finds the objects whose attributes a training may change, and gives a path to each object that is there at its start.

An *owner* is the module, a submodule, a callback of the user's, or a helper or further model that one of those has.
The same program gives the same paths in each round.
"""

from __future__ import annotations

import collections
import enum
import functools
import numbers
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from typing import Any

from ...checkpoint.format import containers
from ...checkpoint.objects import generators
from ...checkpoint.objects.tensors import has_memory, local_part, storage_of
from ...core import _torch

AttributeKey = tuple[str, str]
"""A key is an owner's name and the name of its attribute."""
_WHOLE_STATE = "state"
"""A generator, or a helper with a `state_dict`, counts as having just one attribute, of this name."""
_PLAIN = (type(None), str, bytes, numbers.Number, enum.Enum, PurePath, range)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_MAX_EXPLORED_ITEMS = 1000
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("lightning", "pytorch_lightning")


def _extends_lightnings(value: Any) -> bool:
    return any(map(_is_lightnings, type(value).__mro__))


def users_callbacks(trainer: Any) -> list[Any]:
    """Returns the user's own callbacks. Lightning's callbacks, and their subclasses, save what they need themselves."""

    def is_users(callback: Any) -> bool:
        return not any(_is_lightnings(kind) for kind in type(callback).__mro__ if kind.__name__ != "Callback")

    return list(filter(is_users, trainer.callbacks))


def direct_owners(trainer: Any) -> dict[str, Any]:
    """Returns the module, its submodules and the user's callbacks, by name."""
    owners = {f"model.{name}".rstrip("."): module for name, module in trainer.lightning_module.named_modules()}
    counts = collections.Counter[str]()
    for callback in users_callbacks(trainer):
        counts[name := type(callback).__name__] += 1
        owners[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return owners


def _items_of(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container


def _shallow_hash(container: Any) -> int:
    """Returns a hash that changes with a large container's own items, and is quick even for the rows of a data set."""
    import torch

    def identity_of(item: Any) -> Any:
        if torch.is_tensor(item):
            return id(item), _torch.version_of(item)
        return repr(item) if containers.is_scalar(item) else id(item)

    return hash(tuple(map(identity_of, _items_of(container))))


def _is_plain_value(value: Any) -> bool:
    """Says whether the value is saved as it is, with nothing inside to look at. An array that maps a file is data."""
    import numpy

    return isinstance(value, (*_PLAIN, numpy.ndarray, numpy.generic)) and not isinstance(value, numpy.memmap)


def _can_be_read(tensor: Any) -> bool:
    """Says whether the tensor has values to read. FSDP leaves tensors on its modules whose memory it has freed."""
    import torch

    if torch.nn.parameter.is_lazy(tensor) or (local := local_part(tensor)).is_meta:
        return False
    return not has_memory(local) or local.untyped_storage().nbytes() > 0


def _has_whole_state(owner: Any) -> bool:
    """Says whether the owner is saved through its own state, and not attribute by attribute."""
    import torch

    if isinstance(owner, torch.nn.Module) or _extends_lightnings(owner):
        return False
    return generators.is_generator(owner) or containers.has_state_methods(owner)


@functools.cache
def _standard_attributes_of(base: type) -> Collection[str]:
    """Returns the names of the attributes that torch and Lightning give every object of this base class."""
    return {*vars(base()), "_hparams", "_hparams_initial", "_hparams_name", "_metric_attributes"}


class AttributeOwners:
    """Knows the owners of one fit, reads and assigns their attributes, and has a path for each object at the start.

    A saved attribute that refers to such an object is stored with the path, and gets the next round's object back.
    """

    def __init__(self, trainer: Any) -> None:
        self.model = model = trainer.lightning_module
        self._base = next(kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
        self._owners: dict[str, Any] = direct_owners(trainer) | (
            {"hparams": model.hparams} if isinstance(model.hparams, dict) else {}
        )
        self._in_model = set(map(id, model.modules()))
        self._objects: dict[str, Callable[[], Any]] = {}
        """Each function returns the object at its path. A tensor's reference is weak, so that it can be freed."""
        self._paths: dict[int, str] = {}
        self._shallow_hashes: dict[str, int] = {}
        self._first_value_ids: dict[AttributeKey, int] = {}
        self.classes: dict[str, type] = {}
        """These are the classes of the values at the start, by module and name.

        A class that a function defines cannot be found in any other way.
        """
        self._weights = dict([*model.named_parameters(), *_torch.persistent_buffers(model)])
        self._storages = set(map(storage_of, self._weights.values()))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        lightnings = [trainer, trainer.datamodule, *trainer.callbacks, *trainer.optimizers, *schedulers]
        for path, value in [*self._owners.items(), *self._weights.items(), *enumerate(lightnings)]:
            self._give_path(str(path), value)
        for name, owner in list(self._owners.items()):
            self._explore_owner(name, owner)

    def _give_path(self, path: str, value: Any) -> None:
        import torch

        if value is not None and not self.path_of(value):
            self._objects[path] = weakref.ref(value) if torch.is_tensor(value) else lambda: value
            self._paths[id(value)] = path

    def path_of(self, value: Any) -> str | None:
        """Returns the object's path, or None for a new object and for a large container that has changed."""
        path = self._paths.get(id(value))
        if not path or self._objects[path]() is not value:
            return None
        return path if path not in self._shallow_hashes or self._shallow_hashes[path] == _shallow_hash(value) else None

    def object_at(self, path: str) -> Any:
        """Returns the object at the path, or None if this round has nothing there, or no longer has."""
        return self._objects[path]() if path in self._objects else None

    def _is_users_class(self, kind: type) -> bool:
        """Says whether the class is of the user's program, and not of a library. `SimpleNamespace` counts as such."""
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        package = kind.__module__.partition(".")[0]
        if kind is types.SimpleNamespace or package == type(self.model).__module__.partition(".")[0]:
            return True
        is_library = file.startswith(_LIBRARY_FOLDERS) if file else kind.__module__ in sys.builtin_module_names
        return not is_library and package not in ("flytekit", "flytekitplugins")

    def _is_helper(self, value: Any) -> bool:
        """Says whether an attribute's value is an owner itself, whose own attributes are followed."""
        import torch

        if isinstance(value, torch.nn.Module) or generators.is_generator(value):
            return True
        if isinstance(value, Iterable | torch.utils.data.Dataset | type) or _extends_lightnings(value):
            return False
        return containers.has_state_methods(value) or (hasattr(value, "__dict__") and self._is_users_class(type(value)))

    def _explore_owner(self, name: str, owner: Any) -> None:
        import torch

        if _has_whole_state(owner):
            return
        is_other_model = isinstance(owner, torch.nn.Module) and id(owner) not in self._in_model
        children = dict(owner.named_children()) if is_other_model else {}
        for attribute, value in (self._attributes(owner) | children).items():
            self._first_value_ids[name, attribute] = id(value)
            self._explore(f"{name}.{attribute}", value, set())

    def _explore(self, path: str, value: Any, ancestors: set[int]) -> None:
        """Gives paths to the value and to the objects inside it, and adds the helpers among them to the owners."""
        self.classes.setdefault(f"{type(value).__module__}:{type(value).__qualname__}", type(value))
        if _is_plain_value(value) or self.path_of(value) or id(value) in ancestors:
            return
        if isinstance(value, _CONTAINERS) and len(value) <= _MAX_EXPLORED_ITEMS:
            for position, child in enumerate(_items_of(value)):
                self._explore(f"{path}[{position}]", child, ancestors | {id(value)})
            return
        self._give_path(path, value)
        if isinstance(value, _CONTAINERS):
            self._shallow_hashes[path] = _shallow_hash(value)
        elif self._is_helper(value):
            self._owners[path] = value
            self._explore_owner(path, value)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        import torch

        if _has_whole_state(owner):
            return {_WHOLE_STATE: generators.state_of(owner) if generators.is_generator(owner) else owner.state_dict()}
        if not isinstance(owner, torch.nn.Module):
            return dict(owner if isinstance(owner, dict) else vars(owner))
        usual = _standard_attributes_of(self._base if isinstance(owner, self._base) else torch.nn.Module)
        plain = {name: value for name, value in vars(owner).items() if name not in usual}
        # Under DDP, Lightning leaves the module's own method behind as an attribute.
        if getattr(plain.get("forward"), "__func__", None) is type(owner).forward:
            del plain["forward"]
        tensors = dict([*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)])
        if id(owner) not in self._in_model:
            return plain | tensors
        return plain | {name: tensors[name] for name in _torch.transient_buffer_names(owner) if name in tensors}

    def values(self) -> dict[AttributeKey, Any]:
        """Returns the attributes as they are now, but for the model's own weights."""
        owners = self._owners.items()
        return {(name, key): value for name, owner in owners for key, value in self._attributes(owner).items()}

    def is_first_value(self, key: AttributeKey, value: Any) -> bool:
        """Says whether the attribute still has the very object that it had at the start."""
        return self._first_value_ids.get(key) == id(value)

    def is_weight(self, tensor: Any) -> bool:
        """Says whether the tensor was there at the start as one of the model's tensors, or as a view of one."""
        path = self.path_of(tensor)
        return path is not None and (path in self._weights or storage_of(tensor) in self._storages)

    def can_save(self, value: Any, ancestors: frozenset[int] = frozenset()) -> bool:
        """Says whether the value can be made again in another process, as a new file or client cannot."""
        import torch

        if _is_plain_value(value) or id(value) in ancestors or isinstance(value, torch.dtype | torch.device):
            return True
        if torch.is_tensor(value):
            return self.is_weight(value) or _can_be_read(value)
        if self.path_of(value) or isinstance(value, torch.nn.Module) or generators.is_generator(value):
            return True
        if isinstance(value, torch.optim.Optimizer | torch.distributions.Distribution):
            return True
        if not (isinstance(value, _CONTAINERS) or self._is_helper(value)):
            return False
        inner = ancestors | {id(value)}
        children = _items_of(value) if isinstance(value, _CONTAINERS) else containers.attributes(value).values()
        return all(self.can_save(child, inner) for child in children)

    def assign(self, key: AttributeKey, value: Any, is_in_place: bool) -> bool:
        """Gives the attribute this value, or returns False if this round has no such owner.

        With `is_in_place`, a list or dict is filled in place, since others may share it.
        """
        name, attribute = key
        if (owner := self._owners.get(name)) is None:
            return False
        if generators.is_generator(owner):
            generators.set_state(owner, value)
            return True
        if _has_whole_state(owner):
            owner.load_state_dict(value)
            return True
        holder = owner if isinstance(owner, dict) else vars(owner)
        own: Any = holder.get(attribute)
        if is_in_place and own is not value and type(own) is type(value) and isinstance(own, dict | list):
            own.clear()
            (own.update if isinstance(own, dict) else own.extend)(value)
        elif attribute in holder:
            holder[attribute] = value
        else:
            setattr(owner, attribute, value)
        return True
