"""From the objects that people pass to plain containers of tensors and values, and back."""

from __future__ import annotations

import base64
import copy
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from ..core import _torch

Keys = tuple[Any, ...]
SPARSE = "a sparse tensor"


def flat_name(keys: Keys) -> str:
    return ".".join(map(str, keys))


def children(value: Any) -> list[tuple[Any, Any]]:
    """Of the containers that torch.distributed.checkpoint looks into."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list):
        for _, child in children(value):
            yield from leaves(child)
    else:
        yield value


def with_children(container: Any, found: Mapping[Any, Any]) -> Any:
    """A container of the same kind, such as a Counter, and with the same attributes, such as a model's versions."""
    if isinstance(container, list):
        return list(found.values())
    made = copy.copy(container) if isinstance(container, dict) else {}
    for key, child in found.items():
        made[key] = child
    return made


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def _has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def state_of(value: Any) -> Any:
    """Of one object. A model's names are the same with and without DDP, FSDP and `torch.compile`."""
    import torch
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    if isinstance(value, torch.nn.Module):
        # torch refuses a module that has no state, such as a loss.
        return get_model_state_dict(value) if _has_parameters(value) else value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if is_stateful(value) else value


def set_state(value: Any, state: Any) -> None:
    import torch
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    if isinstance(value, torch.nn.Module) and state and _has_parameters(value):
        set_model_state_dict(value, state)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    else:
        value.load_state_dict(state)


def unwrap(state: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    def plain(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(is_stateful, value)):
            value = list(value)
        if isinstance(value, Mapping | list) and not is_stateful(value):
            found = {key: plain(child) for key, child in children(value)}
            return value if all(found[key] is child for key, child in children(value)) else with_children(value, found)
        if torch.is_tensor(value) and value.layout != torch.strided:
            # In a tuple it is pickled whole.
            return (SPARSE, value)
        return _named(value, state) if isinstance(value, torch.optim.Optimizer) else state_of(value)

    return {str(key): plain(value) for key, value in state.items()}


def parameter_names(state: Mapping[str, Any]) -> dict[Any, str]:
    import torch

    return {
        parameter: ".".join(part for part in name.split(".") if part not in _torch.WRAPPER_ATTRIBUTES)
        for model in leaves(state)
        if isinstance(model, torch.nn.Module)
        for name, parameter in model.named_parameters()
    }


def _named(optimizer: Any, whole: Mapping[str, Any]) -> dict[str, Any]:
    """By the parameters' names, as `get_state_dict` has it. That would make a fresh optimizer take a step."""
    names = parameter_names(whole)
    state = optimizer.state_dict()
    keys = {key: names.get(parameter) for key, parameter in parameters_by_key(optimizer, state).items()}
    if len(set(keys.values()) - {None}) < len(keys) or not state.get("state", {}).keys() <= keys.keys() or not keys:
        return state
    groups = [group | {"params": [keys[key] for key in group["params"]]} for group in state["param_groups"]]
    return state | {"state": {keys[key]: each for key, each in state["state"].items()}, "param_groups": groups}


def parameters_by_key(optimizer: Any, state: Mapping[str, Any]) -> dict[Any, Any]:
    """They pair up by position, as in `load_state_dict`."""
    keys = [key for group in state.get("param_groups", ()) for key in group["params"]]
    return dict(zip(keys, (each for group in optimizer.param_groups for each in group["params"]), strict=False))


def outline(value: Any, keys: Keys, flat: Mapping[str, Any]) -> str:
    def hollow(value: Any, keys: Keys) -> Any:
        if flat.get(flat_name(keys), flat) is value:
            # An optimizer's order of parameters is needed before any item is read.
            return value if keys[-1] == "params" and isinstance(value, list) else ...
        return with_children(value, {key: hollow(child, (*keys, key)) for key, child in children(value)})

    return base64.b64encode(pickle.dumps(hollow(value, keys), 4)).decode()


def read_outline(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
