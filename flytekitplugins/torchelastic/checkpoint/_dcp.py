"""torch.distributed.checkpoint's planners, writer and reader, run in one process and with no collective.

Its private names are used here alone. tests/test_private_names.py fails when one moves.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .manifest import Item

Spans = Mapping[tuple[str, int], tuple[str, int, int]]
"""By file and position, each item's path, offset and length."""


class _KeptOpen(io.IOBase):
    def __init__(self, stream: Any) -> None:
        self.write, self.tell = stream.write, stream.tell  # type: ignore[method-assign]


@contextlib.contextmanager
def _without_checksums() -> Iterator[None]:
    """They take ten times as long as the copy, and torch never reads them. Before 2.6 they cannot be left out."""
    from torch import serialization

    before = getattr(serialization, "get_crc32_options", bool)()
    choose = getattr(serialization, "set_crc32_options", bool)
    choose(False)
    try:
        yield
    finally:
        choose(before)


def write_items(stream: Any, values: Sequence[tuple[Any, Any]]) -> list[tuple[int, int]]:
    """Takes each item of a plan with its data. Returns their offsets and lengths."""
    import torch.distributed.checkpoint as dcp

    data = {item.index: each for item, each in values}
    # Copying ahead stages a GPU's tensors in pinned memory. For others it would only initialise CUDA.
    ahead = {} if any(getattr(each, "is_cuda", False) for each in data.values()) else {"per_thread_copy_ahead": 0}
    writer: Any = dcp.FileSystemWriter("", sync_files=False, **ahead)  # type: ignore[arg-type]
    writer.fs.create_stream = lambda *_: _KeptOpen(stream)
    (plan,) = writer.prepare_global_plan([dcp.SavePlan([item for item, _ in values])])
    with _without_checksums():
        results = writer.write_data(plan, SimpleNamespace(resolve_data=lambda item: data[item.index])).wait()
    places = {each.index: each.storage_data for each in results}
    return [(places[index].offset, places[index].length) for index in data]


def _metadata(items: Mapping[str, Item], spans: Spans) -> Any:
    import torch
    from torch.distributed.checkpoint import metadata as kinds
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described: dict[str, Any] = {}
    places = {}
    for name, item in items.items():
        described[name] = kinds.BytesStorageMetadata()
        if item.dtype:
            chunks = [
                kinds.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in item.chunks
            ]
            properties = kinds.TensorProperties(getattr(torch, item.dtype))
            described[name] = kinds.TensorStorageMetadata(properties, torch.Size(item.size), chunks)
        # An empty shard has the offsets of its neighbour.
        for chunk in sorted(item.chunks, key=lambda each: all(each.sizes)):
            if span := spans.get((chunk.file, chunk.position)):
                places[kinds.MetadataIndex(name, chunk.offsets if item.dtype else None)] = _StorageInfo(*span)
    return kinds.Metadata(described, {name: tuple(item.path) for name, item in items.items()}, places)


def _planner(targets: dict[str, Any], metadata: Any) -> Any:
    import torch.distributed.checkpoint as dcp

    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(targets, metadata, False)
    return planner


def plan_reads(targets: dict[str, Any], items: Mapping[str, Item]) -> list[Any]:
    planner = _planner(targets, _metadata({name: items[name] for name in targets}, {}))
    return [read for read in planner.create_local_plan().items if read.type.name == "BYTE_IO" or all(read.lengths)]


def items_read(reads: Sequence[Any], items: Mapping[str, Item]) -> dict[str, Item]:
    """With only the chunks that these reads need."""
    needed = {(read.storage_index.fqn, tuple(read.storage_index.offset or ())) for read in reads}
    return {
        name: dataclasses.replace(
            items[name], chunks=[each for each in items[name].chunks if (name, tuple(each.offsets)) in needed]
        )
        for name in {name for name, _ in needed}
    }


def read_items(reads: list[Any], targets: dict[str, Any], items: Mapping[str, Item], spans: Spans) -> None:
    import torch.distributed.checkpoint as dcp

    metadata, reader = _metadata(items, spans), dcp.FileSystemReader("/")
    reader.set_up_storage_reader(metadata, False)
    reader.read_data(dcp.LoadPlan(reads), _planner(targets, metadata)).wait()


def write_metadata(folder: Path, items: Mapping[str, Item], spans: Spans) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.storage import WriteResult

    metadata, writer = _metadata(items, spans), dcp.FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    writer.finish(metadata, [[WriteResult(index, each.length, each) for index, each in metadata.storage_data.items()]])
