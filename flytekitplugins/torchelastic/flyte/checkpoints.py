"""`get_checkpoint`, which works wherever flytekit can reach the blob store."""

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
    *, step: int | None = None, tag: str | None = None, fallback: str | os.PathLike | None = None
) -> Checkpoint | None:
    """The newest whole checkpoint, or the newest with this step or tag, or `None`.

    Args:
        fallback: Where to look if the task has no such checkpoint of its own: another checkpoint's `uri`, or an
            attempt's checkpoint address. If there is no checkpoint at all, that is a `FileNotFoundError`.
    """
    step = None if step is None else saving.whole_number("get_checkpoint", step)
    if saving.current and (own := lookup.newest(saving.current.checkpoints(), step, tag)):
        return own
    if not (saving.current or fallback):
        say_once("get_checkpoint() is called outside an elastic task, so it finds one only with fallback=.")
    return lookup.newest(at_fallback(fallback), step, tag)


def at_fallback(fallback: str | os.PathLike | None) -> list[Checkpoint]:
    # A FlyteDirectory would download itself if it were asked for its path.
    if not (address := str(getattr(fallback, "remote_source", None) or fallback or "").strip()):
        return []
    storage = (
        saving.current.storage
        if saving.current
        else RankStorage(Blobs(FlyteContextManager.current_context().file_access))
    )
    return lookup.at(address, storage)
