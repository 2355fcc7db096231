"""Fetches files from other nodes into this node's copies: a neighbour's, or those of a node that is leaving."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...checkpoint.tiers.copies import OWN_LIST, CopyFolders
from ...checkpoint.tiers.neighbours_files import NeighboursFiles
from ...checkpoint.tiers.peers import LEAST_SPEED, STREAMS, PeerFiles
from ...core.log import log
from ...protocol.messages import Fetch, Fetched, Peers

_Receiving = Callable[[str, str, int], contextlib.AbstractContextManager[Path]]


class FileFetcher:
    """Carries out one `Fetch` at a time, in threads. It takes no lock, so other copies are retired meanwhile."""

    def __init__(self, copies: CopyFolders, neighbours_files: NeighboursFiles) -> None:
        self._copies = copies
        self._neighbours_files = neighbours_files
        self._thread = ThreadPoolExecutor(1, "elastic-fetch")
        self.busy: list[str] = []
        """A thread may be writing into the copies of these saves, even if its order has been given up."""

    async def fetch(self, order: Fetch, peers: Peers) -> Fetched:
        is_given_up = threading.Event()
        self.busy.append(order.save)
        fetching = self._thread.submit(self._fetch, order, peers, is_given_up)
        fetching.add_done_callback(lambda _: self.busy.remove(order.save))
        try:
            return await asyncio.wrap_future(fetching)
        except OSError as error:
            log.warning("Another node's files of a checkpoint were not taken over: %s", error)
            return Fetched(order.number, order.save, [])
        finally:
            is_given_up.set()

    def _fetch(self, order: Fetch, peers: Peers, is_given_up: threading.Event) -> Fetched:
        copies = self._copies
        save = order.save
        listed = copies.read_list(save, OWN_LIST)
        if listed is None or not listed.files.keys() >= set(order.files):
            raise FileNotFoundError("their list could not be written")
        # A rank may have fetched some for its load.
        sizes = {name: listed.files[name] for name in order.files if not copies.find(save, name)}
        receiving: _Receiving = copies.receiving
        if order.is_copy:
            self._neighbours_files.expect(sizes)
            receiving = self._neighbours_files.receiving
        # The controller or the next round's ranks report a blocked port, once for the whole job.
        source = PeerFiles(peers, lambda *_: None, set(), 0 if order.is_copy else LEAST_SPEED, is_given_up)

        def fetch_one(name: str) -> None:
            if is_given_up.is_set():
                return
            with contextlib.suppress(LookupError), receiving(save, name, sizes[name]) as draft:
                if not source.get(save, name, draft, sizes[name], listed.checksums[name]):
                    raise LookupError(name)

        with ThreadPoolExecutor(STREAMS, "elastic-fetch") as pool:
            list(pool.map(fetch_one, sizes))
        arrived = [name for name in order.files if copies.find(save, name)]
        return Fetched(order.number, save, arrived)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
