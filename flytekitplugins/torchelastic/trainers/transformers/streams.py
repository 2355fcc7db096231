"""Goes to a place in a stream without reading all that comes before, if its data set has a `state_dict`.

Not every such state is whole: Hugging Face's lacks the contents of a shuffle buffer. So a *mark* has the state and a
digest of the samples that came next. If a seek does not bring those samples, the stream is read from its start.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import math
import pickle
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...checkpoint import state as states
from ...checkpoint.digests import tensor_digest
from ...core import _datasets
from ...core.checksums import digest
from ...core.log import log
from ...worker import saving
from .. import batches, random_states, ranks
from ..wrapping import changed

_CHECKED_SAMPLES = 4
# Marks are made so seldom that they take at most this part of the time.
_COST_OF_MARKS = 0.05
_FREE_SECONDS = 0.001
_ADDRESS = re.compile(r" at 0x\w+")


class _Mark(NamedTuple):
    """A place in one loader worker's samples. It is stored as a plain tuple."""

    samples: int
    state: bytes
    next_digests: list[str]


class _Bookmark(NamedTuple):
    """A moment at which all of a loader's workers had given equally many batches. It is stored as a plain tuple."""

    samples: int = 0
    """Those that all workers together had read, with a short batch counted as a whole one."""
    turns: int = 0
    marks: Mapping[int, tuple] = {}
    layout: tuple[int, int] | None = None
    """The number of workers, and of the samples that one reads for a batch."""


class _Goal(NamedTuple):
    """Each worker gives its first `head` samples, and then those from `samples` on."""

    head: int
    samples: int
    marks: Mapping[int, tuple]


def _digest(sample: Any) -> str:
    import torch

    if isinstance(sample, Mapping):
        return " ".join(map(_digest, sample.values()))
    if torch.is_tensor(sample):
        return tensor_digest(sample.detach())
    return digest(_ADDRESS.sub("", repr(sample)))


def _worker() -> int:
    from torch.utils.data import get_worker_info

    return info.id if (info := get_worker_info()) else 0


class _Samples:
    """Reads a data set, in a loader's worker if there are any. It counts the samples, and makes marks."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.goal: _Goal | None = None
        """It is for the next pass alone."""
        self._collate = collate
        self._count = 0
        self._mark: _Mark | None = None

    def collate(self, samples: Any) -> tuple[tuple[int, int, bytes], Any]:
        """Returns the batch after its worker's number, count and latest mark, which so reach the rank's process."""
        return (_worker(), self._count, pickle.dumps(self._mark and tuple(self._mark))), self._collate(samples)

    def read(self) -> Iterator[Any]:
        goal, self.goal = self.goal, None
        self._count = 0
        self._mark = None
        if goal is None:
            yield from self._marked(iter(self.dataset))
            return
        restart = self._way_back()
        samples = iter(self.dataset)
        head = list(itertools.islice(samples, goal.head))
        # They count as none, so that their batches can be told from the others.
        yield from map(copy.deepcopy, itertools.islice(itertools.cycle(head), goal.head))
        samples = itertools.chain(head, samples)
        if (found := goal.marks.get(_worker())) and (mark := _Mark(*found)).samples <= goal.samples:
            samples = self._seek(mark) or restart()
        later = itertools.islice(samples, goal.samples - self._count, None)
        self._count = goal.samples
        yield from self._marked(later)

    def _state(self) -> bytes | None:
        # The data set's methods may want arguments, or its state may not be one that can be stored.
        with contextlib.suppress(Exception):
            return pickle.dumps(self.dataset.state_dict()) if states.is_stateful(self.dataset) else None
        return None

    def _way_back(self) -> Callable[[], Iterator[Any]]:
        """Returns a function that begins the pass again, after a seek that has failed."""
        state = None if _datasets.is_hugging_faces(self.dataset) else self._state()
        random = random_states.capture()

        def restart() -> Iterator[Any]:
            log.info("The stream's state_dict does not bring the same samples back, so it is read from its start.")
            self.dataset.load_state_dict(state and pickle.loads(state))
            random_states.put_back(random)
            return iter(self.dataset)

        return restart

    def _seek(self, mark: _Mark) -> Iterator[Any] | None:
        try:
            self.dataset.load_state_dict(pickle.loads(mark.state))
            samples = iter(self.dataset)
            first = list(itertools.islice(samples, len(mark.next_digests)))
        except Exception:
            # The state is another data set's. Any other error comes again when the stream is read.
            return None
        if list(map(_digest, first)) != mark.next_digests:
            return None
        if _datasets.is_hugging_faces(self.dataset):
            # Or it could begin later passes there too.
            self.dataset.load_state_dict(None)
        self._count = mark.samples
        self._mark = mark
        return itertools.chain(first, samples)

    def _marked(self, samples: Iterator[Any]) -> Iterator[Any]:
        draft: _Mark | None = None
        due = 0.0 if states.is_stateful(self.dataset) else math.inf
        cost = 0.0
        for sample in samples:
            self._count += 1
            if draft or time.monotonic() >= due:
                since = time.monotonic()
                if draft:
                    draft.next_digests.append(_digest(sample))
                    if len(draft.next_digests) == _CHECKED_SAMPLES:
                        self._mark, draft = draft, None
                elif state := self._state():
                    draft, cost = _Mark(self._count, state, []), 0.0
                cost += time.monotonic() - since
                due = since + (cost - _FREE_SECONDS) / _COST_OF_MARKS
            yield sample


class _StandIn:
    """Takes a data set's place in a loader. All but iterating goes to the data set, as a `worker_init_fn` needs."""

    def __init__(self, samples: _Samples) -> None:
        vars(self)["samples"] = samples

    def __iter__(self) -> Iterator[Any]:
        return self.samples.read()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.samples.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.samples.dataset, name, value)


class SeekableLoader:
    """Takes the place of the DataLoader inside Accelerate's, and gives the same batches."""

    def __init__(self, outer: Any, samples_a_batch: int) -> None:
        self._plain = plain = outer.base_dataloader
        self._shard = copy.copy(plain.dataset) if is_shard(plain.dataset) else None
        self._samples = _Samples(plain.dataset if self._shard is None else self._shard.dataset, plain.collate_fn)
        dataset = _StandIn(self._samples)
        if self._shard is not None:
            self._shard.dataset = dataset
        self._marking = copy.copy(plain)
        vars(self._marking).update(
            dataset=dataset if self._shard is None else self._shard, collate_fn=self._samples.collate
        )
        self._workers = max(plain.num_workers, 1)
        self._unit = plain.batch_size if self._shard is None else samples_a_batch
        """The samples that a worker reads for one of its batches."""
        is_dispatched = _is_dispatched(outer)
        self._streams = 1 if is_dispatched else samples_a_batch // self._unit
        """The number of different streams that the ranks read."""
        self._first_batches = samples_a_batch // self._unit if is_dispatched else 1
        """The number of its batches that make the pass's first one, from which Accelerate pads the last."""
        self._is_read = not is_dispatched or ranks.own_rank() == 0
        self._bookmarks = collections.deque[_Bookmark](maxlen=4 * self._first_batches + 4)
        self._next_start: tuple[int, _Bookmark] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_plain"], name)

    def __len__(self) -> int:
        return len(self._plain)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Accelerate's loader passes for one of the class that this names."""
        return type(self._plain)

    def bookmark_before(self, samples: int) -> tuple | None:
        earlier = [bookmark for bookmark in self._bookmarks if bookmark.samples <= samples // self._streams]
        return tuple(earlier[-1]) if earlier else None

    def begin_next_pass_at(self, samples: int, saved: tuple | None) -> None:
        """The next iterator gives the pass's first batch, and then goes on after these samples."""
        bookmark = _Bookmark(*saved or ())
        workers, unit = bookmark.layout or (self._workers, self._unit)
        if workers != self._workers or (workers > 1 and unit != self._unit):
            ranks.say("With other loader workers or batches, the stream has another order. Some samples come again.")
            bookmark = _Bookmark()
        self._next_start = (samples // self._streams, bookmark) if self._is_read else None

    def __iter__(self) -> Iterator[Any]:
        start, self._next_start = self._next_start, None
        samples, bookmark = start or (0, _Bookmark())
        if self._workers == 1:
            bookmark = bookmark._replace(samples=samples)
        if start:
            # Other workers may have no samples at all.
            head = self._first_batches * self._unit
            of_each = samples if self._workers == 1 else bookmark.turns * self._unit
            self._samples.goal = _Goal(head, of_each, bookmark.marks)
        if self._shard is not None:
            self._shard.epoch = getattr(self._plain.dataset, "epoch", 0)
        marked = iter(self._marking)
        if self._plain.num_workers:
            # They have their copies of it.
            self._samples.goal = None
        return self._unmarked(marked, bookmark, samples)

    def _unmarked(self, marked: Iterator[Any], start: _Bookmark, first_wanted: int) -> Iterator[Any]:
        marks = dict(start.marks)
        samples = start.samples
        first_batches = 0
        self._bookmarks.clear()
        for (worker, count, mark), batch in marked:
            if not count:
                first_batches += 1
                if first_batches <= self._first_batches:
                    yield batch
                continue
            turn = (count - 1) // self._unit
            if self._workers == 1 or not self._bookmarks or turn > self._bookmarks[-1].turns:
                self._bookmarks.append(_Bookmark(samples, turn, dict(marks), (self._workers, self._unit)))
            marks[worker] = pickle.loads(mark)
            samples += self._unit
            if samples > first_wanted:
                yield batch


def _is_dispatched(loader: Any) -> bool:
    """Says whether rank 0 reads for all ranks."""
    from accelerate.data_loader import DataLoaderDispatcher

    return isinstance(loader, DataLoaderDispatcher)


def is_shard(dataset: Any) -> bool:
    """Says whether it is Accelerate's wrapper, through which each rank reads a whole stream and keeps its share."""
    from accelerate.data_loader import IterableDatasetShard

    return isinstance(dataset, IterableDatasetShard)


def is_stream(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(getattr(loader, "dataset", loader), IterableDataset)


def make_seekable(loader: Any, samples_a_batch: int, stack: contextlib.ExitStack) -> SeekableLoader | None:
    """Returns None unless it is a stream's loader as the Trainer makes it."""
    from torch.utils.data import DataLoader, IterDataPipe

    plain = getattr(loader, "base_dataloader", None)
    if (
        type(plain) is not DataLoader
        or not is_stream(plain)
        or not plain.batch_size
        or isinstance(plain.dataset, IterDataPipe)
    ):
        return None
    seekable = SeekableLoader(loader, samples_a_batch)
    stack.enter_context(changed(loader, "base_dataloader", seekable))
    return seekable


def check_for_resizes(trainer: Any, loader: Any) -> None:
    """Refuses a stream whose order of samples depends on the world size, in a job that can resize."""
    if not (saving.current and ranks.can_resize() and is_stream(loader)):
        return
    dataset = trainer.train_dataset
    dispatch = "Let rank 0 read for all, with accelerator_config={'dispatch_batches': True}"
    if not hasattr(loader, "base_dataloader"):
        raise batches.refusal_of_stream("each rank reads the stream by itself", "Let the Trainer make the loader")
    if _datasets.is_hugging_faces(dataset) and _datasets.is_split_by_node(dataset):
        raise batches.refusal_of_stream("the stream is split by node", "Give the Trainer the whole stream")
    if _is_dispatched(loader) or trainer.accelerator.split_batches:
        return
    fewest = min(size for size in saving.current.allowed_ranks if size > 1)
    if _datasets.is_hugging_faces(dataset) and dataset.n_shards >= fewest:
        raise batches.refusal_of_stream("with dispatch_batches=False each rank reads other files", dispatch)
    if loader.num_workers > 1:
        reason = f"with dispatch_batches=False and {loader.num_workers} workers, the order depends on the world size"
        raise batches.refusal_of_stream(reason, dispatch)
