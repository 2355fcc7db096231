"""Says what to change about a known kind of failure, with the present value. It runs on the node that had it."""

from __future__ import annotations

import re
import tempfile
from typing import Any, Protocol

from ..core import machine
from ..core.machine import SHM_PATH
from ..core.text import size
from ..protocol.records.failures import Failure, FailureKind
from .gpu_health import GpuHealth

SHARED_MEMORY = re.compile(
    r"SIGBUS|[Bb]us error|(shared memory|shm|</torch_)[^\n]*No space left|No space left[^\n]*(/dev/shm|/psm_)"
    r"|while creating shared memory segment"
)
FAILED_GPU_ALLOCATION = r"Failed to CUDA [cm]?alloc"
"""These are NCCL's words. Where the host's memory has run out, it says "CUDA host" instead."""
_KILLED = re.compile(r"killed by (SIGKILL|signal: Killed)")
_CUDA_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|OutOfMemoryError|Cuda failure.*out of memory"
    rf"|{FAILED_GPU_ALLOCATION}"
)
_CRASH = re.compile(r"killed by SIG(SEGV|ABRT|ILL|FPE)")


class Config(Protocol):
    """These are the fields of `Elastic` that the hints quote."""

    collective_timeout: Any
    dshm_size_limit: Any
    nproc_per_node: Any


class Advisor:
    """Watches a node's memory during a round, and gives the hints for its workers' failures."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.gpu_health = GpuHealth()
        self.begin_round()

    def begin_round(self) -> None:
        self._kills_before = machine.oom_kills()
        self._shm_peak = 0

    def watch(self) -> None:
        """Notes the peak of shared memory. A dead worker's is freed at once, so it has to be measured before."""
        if shm := machine.shared_memory():
            self._shm_peak = max(self._shm_peak, shm.used)

    def has_counted_oom_kill(self) -> bool:
        """Returns whether the cgroup has counted an out-of-memory kill in this round."""
        return (machine.oom_kills() or 0) > (self._kills_before or 0)

    def hints(self, failure: Failure) -> list[str]:
        said = f"{failure.summary}\n{failure.detail}"
        if failure.kind is FailureKind.TIMEOUT:
            limit = self._config.collective_timeout
            return [
                f"If so long a wait is normal here, raise collective_timeout (now {limit!r}), or the timeout that "
                "your code or framework passes to init_process_group."
            ]
        if SHARED_MEMORY.search(said) and (shm := machine.shared_memory()):
            return [
                f"Shared memory has probably run out: /dev/shm has {size(shm.total)}. Raise dshm_size_limit (now "
                f"{self._config.dshm_size_limit!r}) and the task's memory, or lower the DataLoader's num_workers, "
                "prefetch_factor or batch size. An explicit pod_template needs Elastic.pod_template(base) to get it.",
                *_large_file_hints(SHM_PATH),
            ]
        if failure.kind is FailureKind.FULL_DISK or "No space left on device" in said:
            return [line for folder in (SHM_PATH, tempfile.gettempdir()) for line in _large_file_hints(folder)]
        if "Duplicate GPU detected" in said or "Multiple Ranks are using the same GPU" in said:
            return [
                "Two ranks use one GPU. Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first "
                f"collective, and have a GPU for each of nproc_per_node={self._config.nproc_per_node!r}."
            ]
        if "not fork-safe" in said:
            return [
                "DataLoader workers are forks here, as under torchrun. Make the file system object in the worker that "
                "uses it, or pass DataLoader(multiprocessing_context='spawn'), which the stock plugin implies."
            ]
        if _KILLED.search(said):
            return [self.explain_kill()]
        if _CUDA_MEMORY.search(said):
            return [
                f"The GPU's memory has run out, with nproc_per_node={self._config.nproc_per_node!r}. Lower the batch "
                "size, use activation checkpointing or sharding, and check that each rank uses cuda:LOCAL_RANK."
            ]
        if _CRASH.search(failure.summary):
            return ["Native code crashed; its own message, if any, is in the pod's log. Try `flyte-elastic doctor`."]
        if failure.kind is FailureKind.HARDWARE:
            return ["If it recurs, run `flyte-elastic doctor` on that node, and set NCCL_DEBUG=INFO."]
        return []

    def explain_kill(self) -> str:
        """Says whether a SIGKILL in this round was for lack of memory, and what the limit is."""
        kills = machine.oom_kills()
        limit = machine.memory_limit()
        facts = f"the memory limit is {size(limit)}" if limit else "there is no memory limit"
        facts += f", and /dev/shm held up to {size(self._shm_peak)}"
        if kills is None or self._kills_before is None:
            return f"No cgroup says whether memory ran out; {facts}."
        if kills > self._kills_before:
            return (
                f"Out of memory: the cgroup counted an out-of-memory kill; {facts}, which counts against it. "
                "Raise Resources(mem=...), or use fewer workers."
            )
        return f"The cgroup counted no out-of-memory kill, so something else sent the signal; {facts}."


def _large_file_hints(folder: str) -> list[str]:
    """Returns a hint that names any files which take a good part of a folder's volume. No restart frees those."""
    usage = machine.shared_memory(folder)
    large = [
        f"{path} ({size(length)})"
        for length, path in machine.largest_files(folder)
        if usage and length > usage.total / 10
    ]
    return [f"Much of {folder} is taken by {', '.join(large)}, which a restart does not delete."] if large else []
