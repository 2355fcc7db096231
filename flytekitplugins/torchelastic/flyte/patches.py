"""Whether a unit test has patched something in this process, which only a forked worker would see."""

from __future__ import annotations

import gc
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


def active_patch() -> str | None:
    """The name of one attribute that `unittest.mock` or pytest's `monkeypatch` has replaced."""
    for target, name in _targets():
        if not str(getattr(target, "__module__", getattr(target, "__name__", ""))).startswith(_NOT_THE_USERS):
            return name
    return None
