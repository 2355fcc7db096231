"""A mapped file in shared memory, into which a save copies its tensors."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

from ..objects.tensors import as_bytes

PINS_MEMORY = False
"""This says whether a GPU copies straight into the file. It stays off until `make test-gpu` has passed on one."""
_PROBE_BYTES = 16
# This is CUDA's flag cudaHostRegisterPortable.
_FOR_ALL_DEVICES = 1


@functools.cache
def _copy_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)


def _goes_to_pinned_memory(tensor: Any) -> bool:
    return PINS_MEMORY and tensor.is_cuda


class MappedFile(mmap.mmap):
    """A file's mapping that a rank keeps from save to save, and writes to as to a stream.

    A mapping that is kept takes a write at the speed of a memory copy. The kernel's `write` has half that speed.
    """

    _pinned_size = 0
    _unregister: Callable[[], object]

    def __new__(cls, descriptor: int, size: int) -> MappedFile:
        return super().__new__(cls, descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def __init__(self, descriptor: int, size: int) -> None:
        self._transfers: list[tuple[int, Any]] = []
        """These are the GPU tensors that `finish` is to copy, each after its offset."""
        # A DataLoader's worker would keep the memory, and take longer to fork.
        self.madvise(mmap.MADV_DONTFORK)

    def __del__(self) -> None:
        self._unpin()

    def restart(self) -> None:
        """Goes back to the file's start for a new save."""
        self._transfers = []
        self.seek(0)

    def write_tensor(self, tensor: Any) -> None:
        """Writes the tensor's bytes. Those from a GPU may be there only once `finish` has returned."""
        if _goes_to_pinned_memory(tensor):
            self._transfers.append((self.tell(), tensor))
        else:
            self._view(self.tell(), tensor.nbytes).copy_(as_bytes(tensor))
        self.seek(tensor.nbytes, os.SEEK_CUR)

    def write_array(self, array: Any) -> None:
        """Writes a NumPy array of bytes. Unlike `write`, it lets other threads run meanwhile."""
        import numpy

        numpy.frombuffer(self, numpy.uint8, array.size, self.tell())[:] = array
        self.seek(array.size, os.SEEK_CUR)

    def finish(self) -> None:
        """Copies the GPU tensors that `write_tensor` has put off, and waits for them."""
        import torch

        transfers = self._transfers
        self._transfers = []
        if not transfers:
            return
        devices = {tensor.device for _, tensor in transfers}
        if self._pinned_size != self.tell() or not self._has_its_pinned_pages(transfers[0][1].device):
            self._pin(self.tell())
        for device in devices:
            _copy_stream(device).wait_stream(torch.cuda.current_stream(device))
        for offset, tensor in transfers:
            with torch.cuda.stream(_copy_stream(tensor.device)):
                self._view(offset, tensor.nbytes).copy_(as_bytes(tensor), non_blocking=True)
        for device in devices:
            _copy_stream(device).synchronize()

    def _view(self, offset: int, size: int) -> Any:
        import torch

        return torch.frombuffer(self, dtype=torch.uint8, count=size, offset=offset)

    def _has_its_pinned_pages(self, device: Any) -> bool:
        """Returns whether what the GPU writes to the end of the pinned range arrives in the file.

        Once another process has shortened the file, the GPU writes to pages that are no longer in it.
        """
        import torch

        end = self._view(self._pinned_size - _PROBE_BYTES, _PROBE_BYTES)
        content = end.clone()
        probe = content.bitwise_not()
        end.copy_(probe.to(device))
        has_arrived = torch.equal(end, probe)
        end.copy_(content)
        return has_arrived

    def _pin(self, size: int) -> None:
        import torch

        self._unpin()
        address = self._view(0, size).data_ptr()
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(address, size, _FOR_ALL_DEVICES))
        self._unregister = functools.partial(cudart.cudaHostUnregister, address)
        self._pinned_size = size

    def _unpin(self) -> None:
        if self._pinned_size:
            self._pinned_size = 0
            self._unregister()
