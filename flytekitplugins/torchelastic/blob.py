"""Small files and listings in Flyte's blob store, which may be a local folder."""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Sequence
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider


class Blobs:
    def __init__(self, file_access: FileAccessProvider) -> None:
        self._file_access = file_access

    def _fs(self, uri: str) -> Any:
        fs = self._file_access.get_filesystem_for_path(uri)
        # Other processes write here, so a cached listing is a wrong one.
        fs.invalidate_cache()
        return fs

    def read(self, uri: str) -> bytes | None:
        try:
            return self._fs(uri).cat_file(uri)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, uri: str, data: bytes | str) -> None:
        """Readers see the old content or the new, never a part."""
        fs, content = self._fs(uri), data.encode() if isinstance(data, str) else data
        if self._file_access.is_remote(uri):
            fs.pipe_file(uri, content)
            return
        path = self._file_access.strip_file_header(uri)
        draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}")
        fs.pipe_file(draft, content)
        os.replace(draft, path)

    def names(self, folder: str) -> list[str]:
        """What is directly in a folder, less our own drafts."""
        try:
            paths = self._fs(folder).ls(folder, detail=False)
        except FileNotFoundError:
            return []
        names = (posixpath.basename(path.rstrip("/")) for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def files(self, folder: str) -> list[str]:
        """Every file below a folder, relative to it."""
        fs = self._fs(folder)
        root = fs._strip_protocol(folder).rstrip("/") + "/"
        return sorted(path[len(root) :] for path in fs.find(folder) if path.startswith(root) and path[-1] != "/")

    def upload(self, paths: Sequence[str], uris: Sequence[str]) -> None:
        # Lists on both sides keep fsspec from reading "[" or "*" in a name as a pattern.
        if paths:
            self._fs(uris[0]).put(list(paths), list(uris))

    def download(self, uris: Sequence[str], paths: Sequence[str]) -> None:
        if uris:
            self._fs(uris[0]).get(list(uris), list(paths))

    def remove(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs(folder).rm(folder, recursive=True)
