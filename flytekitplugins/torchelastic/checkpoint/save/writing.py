"""Writes a rank's state or folder into the node's copy.

A file is named after what is in it, so of the ranks that have the same, one writes it and one node uploads it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...core.once import is_first, mark_of, once
from ...storage.checksums import digest
from ..format import folders, layouts
from ..format.manifest import Item, Manifest, trailer
from ..objects import _dcp
from ..objects.archives import Archive
from ..objects.tensors import as_bytes
from ..tiers.copies import LEAST_REUSED, CopyFolders
from .flattening import FlattenedState, ValueToStore
from .mapped_file import MappedFile
from .nan import ParameterSpan, can_be_nan

_SMALL = 2**16
_LEAST_PACK_LIMIT = 2**25
_FILES_PER_RANK = 64
_COPIES_AT_ONCE = 8
_HASHES_AT_ONCE = 4
_CACHED_BLOCK = 2**19
# This leaves room for the archive that `torch.save` puts round each item.
_ITEM_OVERHEAD = 2**12
# Making a frame changes a setting of torch's for a moment.
_framing = threading.Lock()


class WrittenState(NamedTuple):
    """What one rank has put into the node's copy."""

    name: str
    """This is the name of the rank's manifest. It is empty for an empty state."""
    manifest: Manifest
    parameters: list[ParameterSpan]
    """These are the parameters in the files that this rank has written for its node."""


def _parameter_spans(
    flattened: FlattenedState, file: str, pack: list[ValueToStore], starts: list[int]
) -> Iterator[ParameterSpan]:
    """Yields where each parameter that could have a NaN is in the file. `starts` has each value's offset."""
    import torch

    for value, start in zip(pack, starts, strict=True):
        dtype = flattened.manifest.items[value.name].dtype
        name = next((name for name, _ in value.chunks if name in flattened.weights), None)
        if name and can_be_nan(dtype) and torch.is_tensor(value.data):
            before, _ = _dcp.frame(value.data.dtype, value.data.shape)
            yield ParameterSpan(name, dtype, file, start + len(before), value.size)


def _write_and_hash(stream: Any, tensor: Any) -> str:
    """Writes the tensor's bytes and returns their digest. Each block is hashed while the processor's cache has it."""
    write = stream.write_array if isinstance(stream, MappedFile) else stream.write
    content = as_bytes(tensor).numpy()
    hashing = xxhash.xxh3_128()
    for start in range(0, content.size, _CACHED_BLOCK):
        write(block := content[start : start + _CACHED_BLOCK])
        hashing.update(block)
    return hashing.hexdigest()


def _write_item(stream: Any, value: ValueToStore, flattened: FlattenedState) -> tuple[int, int]:
    """Writes one item to the stream, and returns its offset and length."""
    import torch

    data = value.data
    start = stream.tell()
    if torch.is_tensor(data):
        with _framing:
            before, after = _dcp.frame(data.dtype, data.shape)
        stream.write(before)
        if value.lacks_digest:
            flattened.add_digest(value, _write_and_hash(stream, data))
        elif isinstance(stream, MappedFile):
            stream.write_tensor(data)
        else:
            stream.write(as_bytes(data).cpu().numpy())
        stream.write(after)
    elif isinstance(data, Archive):
        data.write_to(stream.write)
    else:
        stream.write(data)
    return start, stream.tell() - start


def _group_into_packs(values: list[ValueToStore], items: Mapping[str, Item]) -> list[list[ValueToStore]]:
    """Groups the values into *packs*, each of which becomes one file.

    Values that are loaded together, and are likely to be all equal or all different between ranks, share a file.
    """
    limit = max(_LEAST_PACK_LIMIT, sum(value.size for value in values) // _FILES_PER_RANK)
    kinds = collections.defaultdict[tuple, list[list[ValueToStore]]](lambda: [[]])
    sizes = collections.Counter[tuple]()
    for value in values:
        item = items[value.name]
        is_large = value.size >= _SMALL and bool(item.dtype)
        kind = (item.path[0] if len(item.path) > 1 else "", tuple(item.sharding), is_large)
        if sizes[kind] + value.size > limit and kinds[kind][-1]:
            kinds[kind].append([])
            sizes[kind] = 0
        kinds[kind][-1].append(value)
        sizes[kind] += value.size
    return [pack for packs in kinds.values() for pack in packs]


def _name_of(pack: list[ValueToStore]) -> str:
    return digest(" ".join(value.identity for value in pack)) + ".distcp"


class SaveWriter:
    """Writes one rank's saves into its node's copies, and keeps its files mapped from one save to the next.

    Each method's `save` is the save's id, which names its copy.
    """

    def __init__(self, copies: CopyFolders, ranks: int, local_rank: int, local_ranks: int) -> None:
        self._copies = copies
        self._ranks = ranks
        self._hashed_later_from = _SMALL if local_ranks == 1 else math.inf
        """Only a node's lone rank can write a file before it has the name, by which several would share the work."""
        self._start_fraction = local_rank / local_ranks
        """This is the fraction of the way through a save's files at which this rank begins."""
        self._maps: dict[int, MappedFile] = {}
        """This has the mapped files by inode, since a later save reuses a file under another name."""

    def write_state(self, save: str, state: Mapping[str, Any], can_resize: bool = False) -> WrittenState:
        """Writes those of the state's files that no other rank of the node has claimed, and the rank's manifest."""
        flattened = FlattenedState(state, self._ranks, can_resize, self._hashed_later_from)
        packs = _group_into_packs(list(flattened.values.values()), flattened.manifest.items)
        self._forget_deleted_files()
        marks = self._copies.marks(save)
        offsets: dict[str, list[int]] = {}

        def write(pack: list[ValueToStore]) -> None:
            path, starts = self._write_pack(save, flattened, pack)
            offsets[path.name] = starts

        # These get their names as they are written. The mixed ones stay in this thread, whose stream a GPU may need.
        plain = [pack for pack in packs if all(value.lacks_digest for value in pack)]
        mixed = [pack for pack in packs if 0 < sum(value.lacks_digest for value in pack) < len(pack)]
        with ThreadPoolExecutor(_HASHES_AT_ONCE, "elastic-copy") as pool:
            list(pool.map(write, plain))
        for pack in mixed:
            write(pack)
        files = {_name_of(pack): pack for pack in packs}
        # Each rank begins elsewhere, so it mostly writes the files that it has mapped before.
        order = list(files.items())
        start = int(self._start_fraction * len(packs))
        for name, pack in order[start:] + order[:start]:
            if name not in offsets and is_first(marks, name):
                write(pack)
        parameters: list[ParameterSpan] = []
        manifest = flattened.manifest
        for name, pack in files.items():
            if name in offsets:
                parameters += _parameter_spans(flattened, name, pack, offsets[name])
            for position, value in enumerate(pack):
                for item, chunk in value.chunks:
                    manifest.items[item].chunks.append(replace(chunk, file=name, position=position))
        return WrittenState(self._write_manifest(save, manifest) if state else "", manifest, parameters)

    def _write_pack(self, save: str, flattened: FlattenedState, pack: list[ValueToStore]) -> tuple[Path, list[int]]:
        """Writes the values into one file, and returns that with the offset of each."""
        capacity = math.ceil(sum(value.size + _ITEM_OVERHEAD for value in pack) / _SMALL) * _SMALL
        draft = self._copies.create(save, uuid.uuid4().hex, capacity, self._maps)
        with self._open(draft, capacity) as stream:
            spans = [_write_item(stream, value, flattened) for value in pack]
            stream.write(trailer(spans))
            size = stream.tell()
        os.truncate(draft, size)
        return draft.rename(draft.with_name(_name_of(pack))), [offset for offset, _ in spans]

    @contextlib.contextmanager
    def _open(self, path: Path, capacity: int) -> Iterator[Any]:
        """Yields a stream to the file. For a large file in memory, that is its mapping."""
        with open(path, "r+b") as file:
            if capacity < LEAST_REUSED or not self._copies.is_in_memory(path):
                yield file
                return
            inode = os.fstat(file.fileno()).st_ino
            if inode not in self._maps or len(self._maps[inode]) < capacity:
                self._maps[inode] = MappedFile(file.fileno(), capacity)
        mapped = self._maps[inode]
        mapped.restart()
        yield mapped
        mapped.finish()

    def _forget_deleted_files(self) -> None:
        present = self._copies.inodes() if self._maps else set()
        self._maps = {inode: mapped for inode, mapped in self._maps.items() if inode in present}

    def write_folder(self, save: str, folder: str | os.PathLike) -> str:
        """Copies a folder or a file, and returns the name of the rank's manifest, or an empty text if it is empty.

        A folder that the node's ranks share is copied by one of them, while the others wait.
        """
        marks = self._copies.marks(save)
        source = os.path.realpath(folder)
        listing = mark_of(marks, f"files of {source}")

        def copy() -> None:
            if not os.path.exists(source):
                raise FileNotFoundError(
                    f"save_checkpoint: {os.fspath(folder)} does not exist. A rank with nothing to add passes None."
                )
            found = folders.listing_of(source)
            sources = list(dict.fromkeys(file.resolve() for file in found.files.values()))
            with ThreadPoolExecutor(_COPIES_AT_ONCE, "elastic-copy") as pool:
                copies = dict(zip(sources, pool.map(functools.partial(self._copy_file, save), sources), strict=True))
            # A single file is "." to itself.
            names = {path: os.path.basename(folder) if path == "." else path for path in found.files}
            manifest = Manifest(
                files={names[path]: copies[file.resolve()] for path, file in found.files.items()},
                executables=[names[path] for path in found.executables],
                empty_folders=found.empty_folders,
            )
            listing.write_text(manifest.to_json())

        once(marks, source, copy, listing.exists)
        manifest = Manifest.from_json(listing.read_text())
        return self._write_manifest(save, manifest) if manifest.files or manifest.empty_folders else ""

    def _copy_file(self, save: str, source: Path) -> str:
        """Copies a file under a name that is made from its checksum, and returns that name."""
        draft = self._copies.create(save, uuid.uuid4().hex, source.stat().st_size)
        hashing = xxhash.xxh3_128()
        with open(source, "rb") as reader, open(draft, "r+b") as writer:
            while block := reader.read(2**20):
                hashing.update(block)
                writer.write(block)
            writer.truncate()
        name = f"{hashing.hexdigest()}.file"
        if is_first(self._copies.marks(save), name):
            draft.rename(draft.with_name(name))
        else:
            draft.unlink()
        return name

    def _write_manifest(self, save: str, manifest: Manifest) -> str:
        rank_file = layouts.split(manifest, lambda layout: self._write_record(save, layout, ".layout"))
        return self._write_record(save, rank_file.to_json(), ".json")

    def _write_record(self, save: str, record: str, suffix: str) -> str:
        """Writes the text under a name that is made from its digest, and returns that name."""
        content = record.encode()
        name = digest(content) + suffix
        if is_first(self._copies.marks(save), name):
            self._copies.create(save, name, len(content)).write_bytes(content)
        return name
