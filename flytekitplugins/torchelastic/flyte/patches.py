"""Whether a unit test has patched something in this process, which only a forked worker would see."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from typing import Any

# pytest and pytest-mock patch things for themselves.
_NOT_THE_USERS = ("_pytest", "unittest.mock", "mock.mock", "flytekitplugins.torchelastic")


def _targets() -> Iterator[tuple[Any, str]]:
    for each in gc.get_objects():
        kind = type(each)
        if kind.__name__ == "_patch" and "temp_original" in vars(each):
            yield each.target, each.attribute
        elif kind.__name__ == "MonkeyPatch" and kind.__module__.startswith("_pytest"):
            yield from ((target, name) for target, name, _ in each._setattr)
            yield from ((target, str(key)) for target, key, _ in each._setitem if target is not os.environ)
        elif kind.__name__ == "_patch_dict" and each._original is not None and _is_patched(each):
            yield each.in_dict, ", ".join(map(str, each.values))


def _is_patched(patch: Any) -> bool:
    """The environment reaches the workers anyway. A patch keeps the original after it has put that back."""
    current, original = patch.in_dict, patch._original
    return current is not os.environ and (
        len(current) != len(original) or any(current.get(key) is not original.get(key) for key in patch.values)
    )


def active_patch() -> str | None:
    """The name of one attribute that `unittest.mock` or pytest's `monkeypatch` has replaced."""
    for target, name in _targets():
        if not str(getattr(target, "__module__", getattr(target, "__name__", ""))).startswith(_NOT_THE_USERS):
            return name
    return None
