"""What one rank has saved, and in which of the checkpoint's files. docs/checkpoint-format.md describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.records import Record
from .state import flat_name


@dataclass(frozen=True)
class Chunk(Record):
    file: str
    position: int
    """Which of the file's items it is."""
    offsets: list[int]
    sizes: list[int]


@dataclass(frozen=True)
class Item(Record):
    """A tensor or another value, as torch.distributed.checkpoint flattens a state."""

    path: list[str | int]
    chunks: list[Chunk]
    digest: str = ""
    """Of the value. A sharded tensor has none."""
    dtype: str = ""
    """Only a tensor has one."""
    size: list[int] = field(default_factory=list)
    sharding: list[int | None] = field(default_factory=list)
    """For each dimension of a DTensor's mesh, the tensor's dimension that is split over it."""


@dataclass(frozen=True)
class Manifest(Record):
    items: dict[str, Item] = field(default_factory=dict)
    outlines: dict[str, str] = field(default_factory=dict)
    """For each key of the state, its containers, which flattening loses, with `...` for each item. Base64 pickles."""
    files: dict[str, str] = field(default_factory=dict)
    """Of a folder: each path in it, and the checkpoint's file that has its content."""


def merge(manifests: Iterable[Manifest]) -> tuple[Manifest, list[str]]:
    """All ranks' shards, and otherwise the first value under each name. Also the names under which they differ."""
    merged = Manifest()
    differing = dict[str, None]()
    chunks: dict[str, dict[tuple, Chunk]] = {}
    containers: set[str] = set()
    for manifest in manifests:
        for name, item in manifest.items.items():
            if name not in merged.items:
                parents = {flat_name(tuple(item.path[:depth])) for depth in range(1, len(item.path))}
                # One rank has a value where another has a container, such as None beside rank 0's dict.
                if name in containers or parents & merged.items.keys():
                    differing[name] = None
                    continue
                containers |= parents
            known = merged.items.setdefault(name, item)
            if (known.digest, known.size) != (item.digest, item.size):
                differing[name] = None
                continue
            for chunk in item.chunks:
                chunks.setdefault(name, {}).setdefault((*chunk.offsets, *chunk.sizes), chunk)
        for key, outline in manifest.outlines.items():
            merged.outlines.setdefault(key, outline)
        for path, file in manifest.files.items():
            if merged.files.setdefault(path, file) != file:
                differing[path] = None
    items = {name: replace(item, chunks=list(chunks.get(name, {}).values())) for name, item in merged.items.items()}
    return replace(merged, items=items), list(differing)


def trailer(spans: Sequence[tuple[int, int]]) -> bytes:
    """Ends a file of items. The ranks that share the file but did not write it know its items only by position."""
    text = json.dumps(spans).encode()
    return text + len(text).to_bytes(8, "little")


def read_trailer(path: Path) -> list[tuple[int, int]]:
    """The offset and length of each item."""
    with open(path, "rb") as file:
        file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        file.seek(-8 - length, os.SEEK_END)
        return json.loads(file.read(length))
