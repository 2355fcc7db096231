"""This node's GPUs and driver, from NVML, which makes no CUDA context."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_FORK_PATIENCE = 120


class Gpu(NamedTuple):
    id: str
    """This is what CUDA_VISIBLE_DEVICES calls the device."""
    name: str
    capability: tuple[int, int] | None


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]
    """This is the newest CUDA version that the driver supports."""


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """Yields `pynvml`, or None if there is no driver. An error of NVML ends the block quietly."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    except pynvml.NVMLError:
        pass
    finally:
        pynvml.nvmlShutdown()


def driver() -> Driver | None:
    with _nvml() as nvml:
        if nvml:
            cuda = nvml.nvmlSystemGetCudaDriverVersion_v2()
            return Driver(nvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
    return None


def _installed() -> list[tuple[str, Gpu]]:
    """Returns each device with its UUID. A GPU that is cut into MIG devices appears as those."""
    found: list[tuple[str, Gpu]] = []
    with _nvml() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            # One GPU that does not answer must not hide the others.
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                gpu = Gpu(str(index), nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle))
                parts = [(uuid, gpu._replace(id=uuid)) for uuid in _mig_uuids(nvml, handle)]
                found += parts or [(nvml.nvmlDeviceGetUUID(handle), gpu)]
    return found


def uncorrected_errors() -> dict[str, int]:
    """Returns the count of uncorrectable ECC errors by UUID, for each GPU that still answers."""
    counts = {}
    with _nvml() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                counts[uuid] = 0
                try:
                    kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
                    counts[uuid] = nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC)
                except nvml.NVMLError_GpuIsLost:
                    del counts[uuid]
    return counts


def _mig_uuids(nvml: Any, handle: Any) -> list[str]:
    uuids = []
    with contextlib.suppress(nvml.NVMLError):
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle) if nvml.nvmlDeviceGetMigMode(handle)[0] else 0):
            with contextlib.suppress(nvml.NVMLError):
                uuids.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)))
    return uuids


def visible(environment: Mapping[str, str]) -> list[Gpu]:
    """Returns the GPUs that a process with these variables would see."""
    installed = _installed()
    if not installed and os.path.exists("/dev/kfd"):
        return _amd(environment)
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return [gpu for _, gpu in installed]
    chosen = []
    for entry in (entry.strip() for entry in environment["CUDA_VISIBLE_DEVICES"].split(",")):
        by_uuid = entry.startswith(("GPU-", "MIG-"))
        matches = [
            gpu
            for place, (uuid, gpu) in enumerate(installed)
            if (uuid.startswith(entry) if by_uuid else entry == str(place))
        ]
        if len(matches) != 1:
            # CUDA ignores everything from the first entry that it does not know.
            break
        chosen.append(matches[0]._replace(id=entry))
    return chosen


def _amd(environment: Mapping[str, str]) -> list[Gpu]:
    """Returns AMD's GPUs, which NVML does not know. torch's count has taken CUDA_VISIBLE_DEVICES into account."""
    count = in_fork(lambda: sys.modules["torch"].cuda.device_count(), environment) or 0
    ids = environment["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in environment else range(count)
    return [Gpu(str(device_id).strip(), "AMD GPU", None) for device_id in ids][:count]


def torch_has_accelerator(environment: Mapping[str, str]) -> bool:
    def ask() -> bool:
        torch = sys.modules["torch"]
        return torch.cuda.is_available() or (hasattr(torch, "accelerator") and torch.accelerator.is_available())

    # No answer is no proof.
    return cuda_is_touched() or in_fork(ask, environment) is not False


def in_fork(question: Callable[[], Any], environment: Mapping[str, str] = os.environ) -> Any:
    """Asks torch what would make this process unsafe to fork. Returns None if it has no answer."""
    importlib.import_module("torch")
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_FORK_PATIENCE)
            os.environ.update(environment)
            os.write(writer, json.dumps(question()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        text = answer.read()
    os.waitpid(pid, 0)
    return json.loads(text or "null")


def cuda_is_touched() -> bool:
    """Returns whether this process has initialised the driver, after which no fork of it can."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


@contextlib.contextmanager
def cuda_checks_through_nvml() -> Iterator[None]:
    """Keeps `torch.cuda.is_available()`, which libraries call as they are imported, from touching CUDA."""
    was_set = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_NVML_CHECK]
