"""Variables that a worker sets after the fork server's imports have read them.

Under torchrun those imports would have come later, so each such variable is applied now, or else named in a warning.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core import _torch
from ..core.log import log

Readers = Mapping[str, set[str]]
"""For each variable, the modules whose import has read it."""

_READ_NATIVELY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCH_CPP_LOG_LEVEL")
_READ_AGAIN = ("CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK", "PATH", "HOME")
_LOGS = ("TORCH_LOGS", "TORCH_LOGS_FORMAT", "TORCH_LOGS_OUT", "TORCH_TRACE", "TORCH_DISTRIBUTED_DEBUG")


@contextlib.contextmanager
def recording(libraries: Sequence[str]) -> Iterator[Readers]:
    environ: Any = type(os.environ)
    readers: dict[str, set[str]] = defaultdict(set)
    read, packages = environ.__getitem__, tuple(name.partition(".")[0] for name in libraries)
    had_cache_folder = "TORCHINDUCTOR_CACHE_DIR" in os.environ

    def record(self: Any, name: str) -> str:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        # A copy of the whole environment reads each name, but uses none.
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] in packages and not _is_copying():
            readers[name].add(module)
        return read(self, name)

    environ.__getitem__ = record
    try:
        yield readers
    finally:
        environ.__getitem__ = read
        if not had_cache_folder:
            # torch sets it as it imports the compiler, which would outrank the user's `setdefault`.
            os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)


def _is_copying() -> bool:
    return sys._getframe(2).f_code.co_name in ("copy", "__iter__")


def follow(readers: Readers) -> None:
    environ: Any = type(os.environ)
    write, warned = environ.__setitem__, set(_READ_AGAIN)

    def apply(self: Any, name: str, value: str) -> None:
        modules = readers.get(name, set()) if self.get(name) != value else None
        configs = [each for each in modules or () if _torch.is_config(each)]
        before = [_torch.evaluate_config(each) for each in configs]
        write(self, name, value)
        for config, defaults in zip(configs, before, strict=True):
            for key, setting in _torch.evaluate_config(config).items() - defaults.items():
                _torch.set_config(config, key, setting)
        if modules is not None and name in _LOGS:
            _torch.read_log_variables()
        elif modules is not None and not configs and (modules or name in _READ_NATIVELY) and name not in warned:
            warned.add(name)
            log.warning(
                "%s was read when the libraries were imported, before this worker began, so setting it now may have "
                "no effect. Give it in @task(environment=...), or use start_method='spawn'.",
                name,
            )

    environ.__setitem__ = apply
