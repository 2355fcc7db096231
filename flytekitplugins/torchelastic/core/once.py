"""Downloads that the ranks of a node share."""

from __future__ import annotations

import fcntl
import hashlib
from collections.abc import Callable
from pathlib import Path


def once(marks: Path, key: str, action: Callable[[], object], still_there: Callable[[], bool]) -> None:
    """Runs `action` unless a process of this node has finished it. A process that dies half way has not."""
    name = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
    with open(marks / name, "a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        try:
            mark.seek(0)
            if not (mark.read() and still_there()):
                mark.truncate(0)
                action()
                mark.write("done")
                mark.flush()
        finally:
            # Closing would not do: a DataLoader worker forked meanwhile holds the same lock.
            fcntl.flock(mark, fcntl.LOCK_UN)
