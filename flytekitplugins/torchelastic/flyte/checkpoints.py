"""`get_checkpoint`, which works wherever flytekit can reach the blob store."""

from __future__ import annotations

import functools
import os

from flytekit import FlyteContextManager

from ..checkpoint import lookup
from ..checkpoint.loading import Checkpoint, Place
from ..core.blobs import Blobs
from ..core.log import log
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
    # A FlyteDirectory would download itself if it were asked for its path.
    address = str(getattr(fallback, "remote_source", None) or fallback or "").strip()
    if saving.current and (own := lookup.newest(saving.current.checkpoints(), step, tag)):
        return own
    if not address:
        return None if saving.current else _say_outside()
    place = saving.current.place if saving.current else Place(Blobs(FlyteContextManager.current_context().file_access))
    return lookup.newest(lookup.at(address, place), step, tag)


@functools.cache
def _say_outside() -> None:
    log.info("get_checkpoint() is called outside an elastic task, so it finds one only with fallback=.")
