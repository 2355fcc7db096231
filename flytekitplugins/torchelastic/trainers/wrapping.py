"""Puts our code round a framework's methods and settings for a while, where it offers no hook."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this one object's method go to `wrapper`, with that method as the first argument."""
    previous = vars(target).get(name)
    ours = functools.partial(wrapper, getattr(target, name))
    setattr(target, name, ours)
    try:
        yield
    finally:
        # Another callback's wrapper may lie over this one, and ends at the same time.
        if previous is None or vars(target).get(name) is not ours:
            vars(target).pop(name, None)
        else:
            setattr(target, name, previous)


def wrapped_for_class(kind: type, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Calls on any object of the class go to `wrapper`, with the bound method and the object as the first arguments."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        return wrapper(original.__get__(self), self, *arguments, **named)

    return changed(kind, name, method)


@contextlib.contextmanager
def changed(target: Any, name: str, value: Any) -> Iterator[None]:
    """The attribute has this value within the block."""
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)
