"""Asks NVML about a node's GPUs when a worker has failed in a way that a bad one causes, with no word from CUDA."""

from __future__ import annotations

import re

from ..protocol.records.failures import Failure, FailureKind
from . import gpus

# NCCL's watchdog aborts a process that meets a fault. A later round's workers do not find a GPU that is gone.
_SUSPECT = re.compile(r"killed by SIGABRT|No CUDA GPUs are available|invalid device ordinal|CUDA driver init")


class GpuHealth:
    """Knows the GPUs as they were at the node's start, so that only what has happened since counts."""

    def __init__(self) -> None:
        self._errors = gpus.uncorrected_errors()

    def report(self, failure: Failure) -> str:
        """Returns what is wrong with a GPU that may have caused this failure, or an empty text."""
        if not self._errors or not (failure.kind is FailureKind.HARDWARE or _SUSPECT.search(failure.summary)):
            return ""
        before = dict(self._errors)
        now = gpus.uncorrected_errors()
        self._errors |= now
        for uuid, count in before.items():
            if uuid not in now:
                return f"NVML has lost {uuid}"
            if now[uuid] > count:
                return f"NVML counts {now[uuid] - count} new uncorrectable ECC error(s) on {uuid}"
        return ""
