"""With `log_ranks`, the workers write to pipes, and one thread passes their output on in whole, marked lines."""

from __future__ import annotations

import collections
import contextlib
import os
import selectors
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from ..core import text
from ..worker.assignment import STREAMS, Assignment

_LONGEST_LINE, _TAIL, _TAIL_BYTES = 2**20, 12, 2**13
_PROMPTS = (b"(Pdb) ", b"ipdb> ", b"(Pdb++) ", b"(Pdb+) ")


class _Terminal:
    """This process's own streams, which the nodes of a local run share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished: tuple[int, object] | None = None

    def is_at(self, writer: object) -> bool:
        return self._unfinished is not None and self._unfinished[1] is writer

    def write(self, fd: int, writer: object, data: bytes) -> None:
        if not data:
            return
        with self._lock, contextlib.suppress(OSError):
            if self._unfinished and self._unfinished[1] is not writer:
                # A progress bar keeps its line.
                os.write(self._unfinished[0], b"\n")
            self._unfinished = None if data.endswith(b"\n") else (fd, writer)
            view = memoryview(data)
            while view:
                view = view[os.write(fd, view) :]


_terminal = _Terminal()


@dataclass
class _Rank:
    mark: bytes
    is_shown: bool
    tail: collections.deque[bytes]
    is_debugged: bool = False


class _Stream:
    def __init__(self, rank: _Rank, fd: int) -> None:
        self.rank, self._fd, self._rest, self._is_drawn = rank, fd, b"", False

    def take(self, data: bytes) -> None:
        """No data is the end."""
        rank, joined = self.rank, self._rest + data
        cut = max(joined.rfind(b"\n"), joined.rfind(b"\r")) + 1
        whole, self._rest = joined[:cut], joined[cut:]
        if whole.endswith(b"\r") and self._rest and data and rank.is_shown:
            # A progress bar draws itself after a carriage return, and ends with nothing.
            whole, self._rest = joined, b""
        if self._rest and (not data or len(self._rest) > _LONGEST_LINE):
            whole, self._rest = joined + b"\n", b""
        if self._rest.endswith(_PROMPTS) and not rank.is_debugged:
            rank.is_debugged = True
            whole = b"".join(rank.tail) + whole
        if rank.is_debugged:
            whole, self._rest = whole + self._rest, b""
            _terminal.write(self._fd, self, whole)
        elif not rank.is_shown:
            # torch and the worker mark a traceback's lines themselves, and the error has those.
            lines = whole[-_TAIL_BYTES:].splitlines(keepends=True)
            rank.tail.extend(each[-2000:] for each in lines if each.strip() and not each.startswith(rank.mark))
        elif whole:
            self._show(whole)

    def _show(self, whole: bytes) -> None:
        mark, pieces = self.rank.mark, whole.splitlines(keepends=True)
        lines = [each if each.startswith(mark) or each == b"\r" else mark + each for each in pieces]
        if self._is_drawn and _terminal.is_at(self):
            lines[0] = pieces[0]
        self._is_drawn = not whole.endswith((b"\n", b"\r"))
        _terminal.write(self._fd, self, b"".join(lines))


class Output:
    """Of a node's workers in one round."""

    def __init__(self, assignments: Sequence[Assignment], shown: str | Sequence[int]) -> None:
        self._selector, self._lock, self._ranks, self._is_closed = (
            selectors.DefaultSelector(),
            threading.Lock(),
            {},
            False,
        )
        for assignment in assignments:
            is_shown = isinstance(shown, str) or assignment.rank in shown
            rank = self._ranks[assignment.rank] = _Rank(
                b"[rank%d]: " % assignment.rank, is_shown, collections.deque(maxlen=_TAIL)
            )
            for fd, name in STREAMS.items():
                os.mkfifo(assignment.file(name))
                pipe = os.open(assignment.file(name), os.O_RDWR | os.O_NONBLOCK)
                self._selector.register(pipe, selectors.EVENT_READ, _Stream(rank, fd))
        self._thread = threading.Thread(target=self._run, name="elastic-output", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._is_closed:
            self._selector.select(0.05)
            self._drain()

    def _drain(self) -> None:
        with self._lock:
            for key in list(self._selector.get_map().values()):
                with contextlib.suppress(BlockingIOError):
                    key.data.take(os.read(key.fd, 2**20))

    def last_lines(self, rank: int) -> list[str]:
        """Of a rank that is hidden."""
        if self._ranks[rank].is_shown:
            return []
        self._drain()
        self._flush(rank)
        lines = text.redact(b"\n".join(each.rstrip() for each in self._ranks[rank].tail).decode(errors="replace"))
        return text.clip(lines.splitlines(), _TAIL)

    def _flush(self, rank: int | None = None) -> None:
        with self._lock:
            for key in self._selector.get_map().values():
                if rank is None or key.data.rank is self._ranks[rank]:
                    key.data.take(b"")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._thread.join()
            self._drain()
            self._flush()
            for fd in list(self._selector.get_map()):
                os.close(fd)  # type: ignore[arg-type]
            self._selector.close()
