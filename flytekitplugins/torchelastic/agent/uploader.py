"""The agent's part in a round's checkpoints: it sees the ranks' copies come in, and uploads what it is asked to."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..checkpoint.copies import CheckpointCopies
from ..core import text
from ..core.blobs import Blobs
from ..core.concurrency import readable
from ..core.protocol import Copied, Message, NoMoreSaves, Settled, StartRound, Upload
from ..core.records import RankSave, save_id
from ..core.retry import retrying
from ..worker.assignment import Assignment, replace_file

_STREAMS = 3


class Uploader:
    def __init__(self, copies: CheckpointCopies, blobs: Blobs, patience: float, folder: Path) -> None:
        self._copies, self._blobs, self._patience = copies, blobs, patience
        # Not the event loop's own threads, which the job state needs meanwhile.
        self._threads = ThreadPoolExecutor(_STREAMS, "elastic-upload")
        self._fifo: int | None = None
        self._folder = folder

    def begin_round(self, round_: StartRound, assignments: Sequence[Assignment]) -> None:
        self._close_fifo()
        self._round_id, self._assignments = round_.round_id, assignments
        self._count, self._is_closed = 0, False
        os.mkfifo(self._folder / "saves")
        self._fifo = os.open(self._folder / "saves", os.O_RDWR | os.O_NONBLOCK)
        self.settle(Settled(0, round_.checkpoints))

    async def changed(self) -> None:
        assert self._fifo
        await readable(self._fifo, 1)

    def news(self, returned: Sequence[int]) -> list[Message]:
        assert self._fifo
        with contextlib.suppress(BlockingIOError):
            os.read(self._fifo, 2**16)
        files = {assignment.rank: assignment.file(f"part.{self._count + 1}") for assignment in self._assignments}
        missing = [rank for rank, file in files.items() if not file.exists()]
        if not missing:
            self._count += 1
            saves = [RankSave.from_json(file.read_text()) for file in files.values()]
            for file in files.values():
                file.unlink()
            self._copies.drop_spare()
            return [Copied(self._count, saves, self._copies.files(save_id(self._round_id, self._count)))]
        if not self._is_closed and (gone := set(missing) & set(returned)):
            self._is_closed = True
            reason = f"{text.ranks(gone)} returned without saving it. Every rank must call save_checkpoint"
            return [NoMoreSaves(self._count, f"{reason}, with None if it has nothing to add", is_misuse=True)]
        return []

    async def upload(self, order: Upload) -> None:
        checkpoint, names = save_id(self._round_id, order.number), iter(order.files)

        async def put(name: str) -> None:
            file, loop = self._copies.find(checkpoint, name), asyncio.get_running_loop()
            await loop.run_in_executor(self._threads, self._blobs.put, f"{order.uri}/{name}", str(file))

        async def stream() -> None:
            for name in names:
                await retrying(put, self._patience)(name)

        streams = [asyncio.ensure_future(stream()) for _ in range(_STREAMS)]
        try:
            await asyncio.gather(*streams)
        finally:
            for each in streams:
                each.cancel()

    def settle(self, message: Settled | NoMoreSaves) -> None:
        if isinstance(message, Settled):
            self._copies.retire(but=[each.id for each in message.checkpoints[-1:]])
        # There is no folder if the workers never started.
        with contextlib.suppress(FileNotFoundError):
            replace_file(self._folder / type(message).__name__, message.to_json())

    def _close_fifo(self) -> None:
        if self._fifo:
            os.close(self._fifo)

    def close(self) -> None:
        self._close_fifo()
        self._threads.shutdown(wait=False, cancel_futures=True)
