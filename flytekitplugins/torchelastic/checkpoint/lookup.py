"""From an address that a user gives to the checkpoints there, in any format."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Collection, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..core.blobs import Blobs, ThreadedBlobs
from ..core.checksums import LaterFormat
from ..core.clients import FILES_AT_ONCE
from ..core.records import StoredCheckpoint, checkpoint_label
from ..core.text import listing, natural, redact
from . import attempts, catalog_log, contents, relocation
from .contents import CONTENTS, Damage, damage_error
from .legacy.index import sources
from .legacy.store import first_saves
from .loading import Checkpoint, LegacyCheckpoint
from .reading import RankStorage

_T = TypeVar("_T")
_ATTEMPT_FILE = re.compile(r"/_elastic/(catalog/|index\.json$|earlier\.json$)")
_MANIFEST = re.compile(r"[0-9a-f]{32}\.json")
_FLYTES_FOLDER = "/_flytecheckpoints/"


class Address(NamedTuple):
    text: str
    function: str
    argument: str
    """How the user has given it, for the messages."""

    def __str__(self) -> str:
        return f"{self.argument}={redact(self.text)!r}"

    @property
    def uri(self) -> str:
        return self.text.rstrip("/")


class NoCheckpoint(FileNotFoundError):
    pass


def _matching(
    checkpoints: Iterable[Checkpoint], step: int | None, tag: str | None, series: str | None
) -> Iterator[Checkpoint]:
    for each in checkpoints:
        if each.series == series and step in (None, each._stored.step) and tag in (None, each.tag):
            yield each


def newest(
    checkpoints: Iterable[Checkpoint], step: int | None, tag: str | None, series: str | None
) -> Checkpoint | None:
    """The newest is first."""
    return next(_matching(checkpoints, step, tag, series), None)


def newest_at(
    address: Address,
    storage: RankStorage,
    damaged: Collection[str],
    step: int | None,
    tag: str | None,
    series: str | None,
) -> Checkpoint | None:
    """`damaged` are the addresses that an earlier round could not load."""
    checkpoints = at(address, storage)[::-1]
    errors = []
    for each in _matching(checkpoints, step, tag, series):
        if not each._is_one_of_several:
            return each
        try:
            found = _whole(each._stored, address.uri, storage.blobs, damaged)
        except Damage as problem:
            errors.append(damage_error(each.uri, problem))
            continue
        if errors:
            storage.warn(f"fallback {address} {errors[0]}", f"{errors[0]} That of {found.label} is taken instead.")
        return Checkpoint(found, storage)
    if errors:
        raise errors[0]
    wanted = checkpoint_label(step, tag, series) + (" without a series" if series is None else "")
    present = listing([each._stored.label for each in checkpoints], 10)
    storage.warn(
        f"fallback {address} {wanted}",
        f"{address.function}: {address} has no checkpoint of {wanted}, so there is none. It has {present}.",
    )
    return None


def all_at(address: Address, storage: RankStorage) -> list[Checkpoint]:
    """The newest is last. An attempt that has begun a round, and has stored nothing yet, has none."""
    try:
        checkpoints = at(address, storage)
    except NoCheckpoint:
        if _run(catalog_log.read(ThreadedBlobs(storage.blobs), address.uri)) is None:
            raise
        return []

    def located(checkpoint: Checkpoint) -> Checkpoint:
        """In a copy, what an attempt has inherited still has the original's address."""
        if not checkpoint.uri.startswith(address.uri):
            with contextlib.suppress(Damage, FileNotFoundError):
                return Checkpoint(_whole(checkpoint._stored, address.uri, storage.blobs, ()), storage)
        return checkpoint

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return list(pool.map(located, checkpoints))


def _whole(stored: StoredCheckpoint, prefix: str, blobs: Blobs, damaged: Collection[str]) -> StoredCheckpoint:
    """At the first of its possible addresses at which it is."""
    errors: list[Exception] = []
    for uri in relocation.possible_addresses(stored.uri, prefix):
        found = replace(stored, uri=uri)
        try:
            problem = _run(contents.damage(ThreadedBlobs(blobs), found))
        except Exception as error:
            if not relocation.is_out_of_reach(error):
                raise
            errors.append(error)
            continue
        if problem is None and uri not in damaged:
            return found
        errors.append(Damage(problem or "an earlier round could not read it"))
    raise errors[0]


def _run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    # A notebook's own thread has an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def at(address: Address, storage: RankStorage) -> list[Checkpoint]:
    blobs = storage.blobs
    uri = address.uri
    try:
        stored = contents.parse(blobs.read(f"{uri}/{CONTENTS}"), uri).checkpoint
        # The folder may be a copy.
        return [Checkpoint(replace(stored, uri=uri), storage, is_one_of_several=False)]
    except Damage as error:
        problem = error
    prefixes = [uri, *attempts.earlier_than(blobs, uri)]
    if found := _run(catalog_log.first_of(ThreadedBlobs(blobs), prefixes)):
        return [Checkpoint(each, storage) for each in found]
    names = blobs.sizes(uri)
    # The stock plugin's files may have a checkpoint.json of their own, but hardly a manifest.
    if any(map(_MANIFEST.fullmatch, names)):
        raise damage_error(uri, problem)
    if meant := _addresses_near(blobs, uri, names):
        advice = redact(f"Give {listing(meant, 3)}")
        raise FileNotFoundError(
            f"{address.function}: {address} is a folder near a checkpoint, and not its address. {advice}"
        )
    # What is left of an unfinished checkpoint is not a folder of the stock plugin's.
    if "/_elastic/checkpoints" not in uri and (saves := first_saves(blobs, prefixes)):
        return [LegacyCheckpoint(uri, sources(relocation.relocated(saves, uri, blobs)), storage)]
    raise NoCheckpoint(
        f"{address.function}: there is no checkpoint at {address}. Give a checkpoint's uri, from a log or an error, "
        "or an attempt's checkpoint address. Newer checkpoints may have replaced the one that was there."
    )


def _addresses_near(blobs: Blobs, uri: str, names: Collection[str]) -> list[str]:
    """Those under a folder that is none itself, or round one of our inner folders."""
    if any(_ATTEMPT_FILE.match(f"/{name}") for name in names):
        return []
    prefixes = set()
    checkpoints = set()
    for path in (f"{uri}/{name}" for name in names):
        if mark := _ATTEMPT_FILE.search(path):
            prefixes.add(path[: mark.start()])
        elif (start := path.find(_FLYTES_FOLDER, len(uri))) >= 0:
            prefixes.add(path[:start] + _FLYTES_FOLDER.rstrip("/"))
        elif path.endswith(f"/{CONTENTS}"):
            checkpoints.add(path.removesuffix(f"/{CONTENTS}"))
    if prefixes:
        return sorted(prefixes, key=natural, reverse=True)
    return [each for each in sorted(checkpoints, key=natural, reverse=True) if _is_checkpoint(blobs, each)]


def _is_checkpoint(blobs: Blobs, uri: str) -> bool:
    """The stock plugin's files may have one of that name too."""
    with contextlib.suppress(Damage, LaterFormat):
        return bool(contents.parse(blobs.read(f"{uri}/{CONTENTS}"), uri))
    return False
