"""`get_checkpoint` and `list_checkpoints`, which work wherever flytekit can reach the blob store."""

from __future__ import annotations

import os

from flytekit import FlyteContextManager

from ..checkpoint import lookup
from ..checkpoint.loading import Checkpoint
from ..checkpoint.reading import RankStorage
from ..core.blobs import Blobs
from ..core.log import say_once
from ..worker import saving


def get_checkpoint(
    *,
    step: int | None = None,
    tag: str | None = None,
    series: str | None = None,
    fallback: str | os.PathLike | None = None,
) -> Checkpoint | None:
    """The newest whole checkpoint, or the newest with this step or tag, or `None`.

    Args:
        series: The line of checkpoints to look at. `None` is that of the saves that named none.
        fallback: Where to look if the task has no such checkpoint of its own: another checkpoint's `uri`, or an
            attempt's checkpoint address. If there is no checkpoint at all, that is a `FileNotFoundError`.
    """
    step = None if step is None else saving.whole_number("get_checkpoint", step)
    saving.check_series("get_checkpoint", series)
    if not (saving.current or fallback):
        say_once("get_checkpoint() is called outside an elastic task, so it finds one only with fallback=.")
    own = saving.current.find(step, tag, series) if saving.current else None
    found = own or at_fallback(fallback, step, tag, series)
    if saving.current and tag is None:
        saving.current.note_start(series, found._stored.step if found else 0)
    return found


def at_fallback(
    fallback: str | os.PathLike | None, step: int | None, tag: str | None, series: str | None
) -> Checkpoint | None:
    if not (address := _as_text(fallback)):
        return None
    damaged = saving.current.known.settled.catalog.damaged if saving.current else []
    given = lookup.Address(address, "get_checkpoint", "fallback")
    return lookup.newest_at(given, _storage(), damaged, step, tag, series)


def list_checkpoints(address: str | os.PathLike | None = None) -> list[Checkpoint]:
    """The stored checkpoints of all series, the newest last.

    Args:
        address: Any that `get_checkpoint(fallback=...)` takes. `None`: the task's own checkpoints.
    """
    listed = _stored_at(address)
    for each in listed:
        each._is_listed = True
    return listed


def _stored_at(address: str | os.PathLike | None) -> list[Checkpoint]:
    if text := _as_text(address):
        return lookup.all_at(lookup.Address(text, "list_checkpoints", "address"), _storage())
    if saving.current:
        return [each for each in saving.current.checkpoints("list_checkpoints") if each._stored.uri][::-1]
    say_once("list_checkpoints() is called outside an elastic task, so it finds any only at an address.")
    return []


def _as_text(address: str | os.PathLike | None) -> str:
    # A FlyteDirectory would download itself if it were asked for its path.
    return str(getattr(address, "remote_source", None) or address or "").strip()


def _storage() -> RankStorage:
    if saving.current:
        return saving.current.storage
    return RankStorage(Blobs(FlyteContextManager.current_context().file_access))
