"""From an address that a user gives to the checkpoints there, in any format."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor

from ..core.blobs import Blobs, ThreadedBlobs
from ..core.records import checkpoint_label
from ..core.text import listing, natural, redact
from . import attempts, catalog
from .legacy.index import sources
from .legacy.store import first_saves
from .loading import Checkpoint, LegacyCheckpoint
from .reading import RankStorage

_ATTEMPT_FILE = re.compile(r"/_elastic/(catalog/|index\.json$|earlier\.json$)")
_FLYTES_FOLDER = "/_flytecheckpoints/"


def newest(checkpoints: list[Checkpoint], step: int | None, tag: str | None, series: str | None) -> Checkpoint | None:
    for each in reversed(checkpoints):
        if each.series == series and step in (None, each._stored.step) and tag in (None, each.tag):
            return each
    return None


def newest_at(
    address: str, storage: RankStorage, step: int | None, tag: str | None, series: str | None
) -> Checkpoint | None:
    checkpoints = at(address, storage)
    found = newest(checkpoints, step, tag, series)
    if found is None:
        wanted = checkpoint_label(step, tag, series) + (" without a series" if series is None else "")
        present = listing([each._stored.label for each in reversed(checkpoints)], 10)
        storage.warn(
            f"fallback {address} {wanted}",
            f"get_checkpoint: fallback={address!r} has no checkpoint of {wanted}, so there is none. It has {present}.",
        )
    return found


def at(address: str, storage: RankStorage) -> list[Checkpoint]:
    blobs = storage.blobs
    uri = address.rstrip("/")
    if text := blobs.read(f"{uri}/{catalog.CONTENTS}"):
        catalog.check_format(json.loads(text).get("format", 0), uri)
        # The folder may be a copy.
        return [Checkpoint(dataclasses.replace(catalog.Contents.from_json(text).checkpoint, uri=uri), storage)]
    prefixes = [uri, *attempts.earlier_than(blobs, uri)]
    # A notebook's own thread has an event loop already.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(asyncio.run, catalog.first_of(ThreadedBlobs(blobs), prefixes)).result()
    if found:
        return [Checkpoint(each, storage) for each in found]
    if meant := _addresses_near(blobs, uri):
        raise FileNotFoundError(
            redact(
                f"get_checkpoint: fallback={address!r} is a folder near a checkpoint, and not its address. Give "
                f"{listing(meant, 3)}"
            )
        )
    # What is left of an unfinished checkpoint is not a folder of the stock plugin's.
    if "/_elastic/checkpoints" not in uri and (files := sources(first_saves(blobs, prefixes))):
        return [LegacyCheckpoint(uri, files, storage)]
    raise FileNotFoundError(
        f"get_checkpoint: there is no checkpoint at fallback={redact(address)!r}. Give a checkpoint's uri, from a log "
        "or an error, or an attempt's checkpoint address. Newer checkpoints may have replaced the one that was there."
    )


def _addresses_near(blobs: Blobs, uri: str) -> list[str]:
    """Those under a folder that is none itself, or round one of our inner folders."""
    names = blobs.sizes(uri)
    if any(_ATTEMPT_FILE.match(f"/{name}") for name in names):
        return []
    prefixes = set()
    checkpoints = set()
    for path in (f"{uri}/{name}" for name in names):
        if mark := _ATTEMPT_FILE.search(path):
            prefixes.add(path[: mark.start()])
        elif (start := path.find(_FLYTES_FOLDER, len(uri))) >= 0:
            prefixes.add(path[:start] + _FLYTES_FOLDER.rstrip("/"))
        elif path.endswith(f"/{catalog.CONTENTS}"):
            checkpoints.add(path.removesuffix(f"/{catalog.CONTENTS}"))
    if prefixes:
        return sorted(prefixes, key=natural, reverse=True)
    return [each for each in sorted(checkpoints, key=natural, reverse=True) if _is_checkpoint(blobs, each)]


def _is_checkpoint(blobs: Blobs, uri: str) -> bool:
    """The stock plugin's files may have one of that name too."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return bool(catalog.Contents.from_json(blobs.read(f"{uri}/{catalog.CONTENTS}") or b""))
    return False
