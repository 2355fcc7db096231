"""Fetches a checkpoint's files from the job's other nodes."""

from __future__ import annotations

import collections
import contextlib
import hmac
import http.client
import json
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from ...protocol.file_lists import FileList
from ...protocol.messages import Peers
from ...protocol.records.nodes import Peer
from .copies import OWN_LIST

STREAMS = 4
"""A process fetches this many files at a time."""
LEAST_SPEED = 2**20
"""Below so many bytes a second, another peer or the blob store is likely to be quicker."""
_CONNECT_TIMEOUT = 3.0
_PATIENCE = 5.0
_BLOCK = 2**20
_LISTINGS_AT_ONCE = 64
_FAILURES = (OSError, http.client.HTTPException, ValueError)


def authorization(token: str, path: str) -> str:
    """Returns a request's header. It hides the token, since another job's pod may have a lost peer's address."""
    return f"Bearer {hmac.new(token.encode(), path.encode(errors='replace'), 'sha256').hexdigest()}"


class _PeerFailed(Exception):
    pass


class PeerFiles:
    """Asks the peers for the files of one load. A peer that has been slow, gone or wrong is not asked again."""

    def __init__(
        self,
        peers: Peers,
        warn: Callable[[str, str], None],
        unreachable: set[Peer],
        least_speed: int = LEAST_SPEED,
        is_given_up: threading.Event | None = None,
    ) -> None:
        """It leaves the `unreachable` out, and adds to them. Once `is_given_up` is set, every transfer fails."""
        self._least_speed = least_speed
        self._is_given_up = is_given_up or threading.Event()
        self._token = peers.token
        self._unreachable = unreachable
        nodes = [peer for peer in peers.nodes if peer not in unreachable]
        # Each process has an order of its own, so that the ranks do not all begin with one node.
        self._peers = random.SystemRandom().sample(nodes, len(nodes))
        self._warn = warn
        self._lock = threading.Lock()
        self._streams = threading.Semaphore(STREAMS)
        self._listings: dict[Peer, set[str]] | None = None
        self._busy: collections.Counter[Peer] = collections.Counter()

    def get(self, save: str, name: str, path: Path, size: int, checksum: str) -> bool:
        """Writes the file, and returns whether a peer had it intact. A local failure, as of a full disk, is raised."""
        with self._streams:
            while peer := self._choose(save, name):
                try:
                    if self._receive(peer, f"/{save}/{name}", path, size) == checksum:
                        return True
                    self._listing(peer).discard(name)
                except _PeerFailed:
                    self._listing(peer).clear()
                finally:
                    with self._lock:
                        self._busy[peer] -= 1
        return False

    def list_parts(self, save: str) -> list[FileList]:
        """Returns the part of a held checkpoint's list of files from each peer that has one."""

        def ask(peer: Peer) -> FileList | None:
            with contextlib.suppress(_PeerFailed, ValueError, TypeError, LookupError):
                return FileList.from_json(b"".join(self._blocks(peer, f"/{save}/{OWN_LIST}")))
            return None

        with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
            return [part for part in pool.map(ask, self._peers) if part]

    def _listing(self, peer: Peer) -> set[str]:
        return (self._listings or {})[peer]

    def _choose(self, save: str, name: str) -> Peer | None:
        with self._lock:
            if self._listings is None:
                with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
                    self._listings = dict(
                        zip(self._peers, pool.map(lambda peer: self._list(peer, save), self._peers), strict=True)
                    )
            having = [peer for peer, names in self._listings.items() if name in names]
            chosen = min(having, key=self._busy.__getitem__, default=None)
            if chosen:
                self._busy[chosen] += 1
            return chosen

    def _list(self, peer: Peer, save: str) -> set[str]:
        with contextlib.suppress(_PeerFailed, ValueError, TypeError):
            return set(json.loads(b"".join(self._blocks(peer, f"/{save}"))))
        return set()

    def _receive(self, peer: Peer, address: str, path: Path, size: int) -> str | None:
        """Returns the checksum of what has come, or None if that is too long."""
        hashing = xxhash.xxh3_128()
        # Truncating first would give up memory that is there already.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for block in self._blocks(peer, address):
                if file.tell() + len(block) > size:
                    return None
                hashing.update(block)
                file.write(block)
            file.truncate()
        return hashing.hexdigest()

    def _blocks(self, peer: Peer, address: str) -> Iterator[bytes]:
        """Yields the answer's bytes. There are none for a file that the peer has no more."""
        try:
            with contextlib.closing(self._connect(peer)) as connection:
                connection.request("GET", address, headers={"Authorization": authorization(self._token, address)})
                response = connection.getresponse()
                since = time.monotonic()
                received = 0
                while response.status == http.client.OK and (block := response.read1(_BLOCK)):
                    received += len(block)
                    if self._is_given_up.is_set():
                        raise _PeerFailed
                    if received < (time.monotonic() - since - _PATIENCE) * self._least_speed:
                        raise TimeoutError
                    yield block
        except _FAILURES as error:
            if isinstance(error, TimeoutError) and peer not in self._unreachable:
                self._warn(
                    "peer slow",
                    f"{peer.node} was too slow to pass a checkpoint's files on, so they come from other nodes or the "
                    "blob store. It may be short of CPU, or the network to it may be slow.",
                )
            raise _PeerFailed from error

    def _connect(self, peer: Peer) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(peer.host, peer.port, timeout=_CONNECT_TIMEOUT)
        try:
            connection.connect()
        except OSError as error:
            self._unreachable.add(peer)
            self._warn(
                "peer unreachable",
                f"Checkpoints come from the blob store, as {peer.node} could not be reached at port {peer.port} "
                f"({error}). If it is still there, a NetworkPolicy may block the ports between the job's pods.",
            )
            raise
        connection.sock.settimeout(_PATIENCE)
        return connection
