"""What the fork server does before it can make workers: it imports the libraries, and runs the user's setup."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..core import _cpython, _torch
from ..core.text import redact
from ..diagnosis import gpus
from ..errors import SetupRefused
from ..protocol.records.failures import Failure, FailureKind
from ..protocol.records.rounds import StartTimes
from ..worker import main as worker
from ..worker import variables
from ..worker.rehearsal import witness
from ..worker.round import SetupRound
from ..worker.setup.process_state import one_thread
from ..worker.setup.running import Invocation, Setup
from ..worker.warm_up import warm_up
from ..worker.worker_config import WorkerConfig

# The first optimizer imports the compiler, which takes seconds. Each round's first load needs the checkpoint library.
_ALWAYS_PRELOADED = ("torch", "torch.distributed", _torch.COMPILER_MODULE, "torch.distributed.checkpoint")
_SPAWNING = "The workers start with 'spawn' instead."


class Preparation:
    """One fork server's imports and setup, with what they have found. `method` is the start method."""

    def __init__(self, method: str) -> None:
        self._method = method
        self.reads = variables.Reads()
        self.setup: Setup | None = None
        self.error = ""
        """This says why an import has failed."""
        self.why_spawning = ""
        """This says why the workers cannot be forked from this process after all."""
        self._import_seconds = 0.0

    @property
    def spawns(self) -> bool:
        return self._method == "spawn" or bool(self.why_spawning)

    @property
    def times(self) -> StartTimes:
        if not self.setup:
            return StartTimes(self._import_seconds)
        return StartTimes(self._import_seconds + self.setup.import_seconds, self.setup.seconds)

    def import_torch(self) -> None:
        """Imports what every worker needs. It raises if that fails."""
        with self._importing():
            for name in _ALWAYS_PRELOADED:
                importlib.import_module(name)

    def import_libraries(self, preload: Sequence[str]) -> None:
        """Imports torch and these modules, one by one, until one of them gives an `error` or a reason to spawn.

        A server that was forked in advance calls it twice, since the task's final `preload` may have more.
        """
        for name in (*_ALWAYS_PRELOADED, *preload):
            if self.spawns or self.error:
                return
            try:
                with contextlib.nullcontext() if name in _ALWAYS_PRELOADED else one_thread(), self._importing(preload):
                    importlib.import_module(name)
            except BaseException as error:
                reason = "".join(traceback.format_exception_only(error)).strip()
                self.error = f"preload: importing {name!r} failed: {reason}"
            self._check_cuda(name)
        with self._importing():
            warm_up()

    @contextlib.contextmanager
    def _importing(self, preload: Sequence[str] = ()) -> Iterator[None]:
        since = time.monotonic()
        gc.disable()
        try:
            with gpus.cuda_checks_through_nvml(), self.reads.recording([*_ALWAYS_PRELOADED, *preload]):
                yield
        finally:
            # The collector would otherwise write to every object, and so copy its page into every worker.
            gc.freeze()
            gc.enable()
            # They only unregister torch's operators, and each round's end would wait for that.
            _cpython.skip_finalizers_at_exit("torch.library")
            self._import_seconds += time.monotonic() - since

    def _check_cuda(self, module: str) -> None:
        if self.error or not gpus.cuda_is_touched():
            return
        finding = f"Importing {module!r} initialised CUDA, which a forked process cannot use."
        if self._method == "fork":
            self.error = f"{finding} Leave it out of preload, or use start_method='spawn'."
        else:
            self.why_spawning = f"{finding} {_SPAWNING}"

    def warm_compiler(self, for_cpu: bool) -> None:
        """Imports Inductor, and has it work out the parts of its caches' keys that are the same in every worker."""
        import torch

        def warm() -> None:
            with contextlib.suppress(Exception), self._importing(), one_thread():
                _torch.warm_compiler(for_cpu)

        with gpus.cuda_checks_through_nvml():
            has_gpus = torch.cuda.is_available()
        if not (self.spawns or (has_gpus and _would_touch_cuda(warm))):
            warm()

    def run_setup(self, pickled_config: bytes, call: Invocation | None) -> Failure | None:
        """Returns the failure of the user's setup, if it fails. A fork of the task's process has the `call`."""
        config: WorkerConfig = pickle.loads(pickled_config)
        source = config.setup
        if source is None or self.spawns:
            return None
        try:
            worker.prepare_for_users_code(config)
            faulthandler.enable(sys.__stderr__ or 2)
            witness.enter_setup()
            stand_in = SetupRound(config.context.enter_setup(source.folder), source.folder)
            setup = self.setup = Setup(source.module, stand_in, will_fork=True)
            call = call or setup.import_call(lambda: worker.load_call(config, source.call_file))
            self._check_cuda(source.module)
            if not self.spawns:
                setup.run(call)
        except SetupRefused as refusal:
            return Failure(FailureKind.BAD_START, redact(str(refusal)))
        except BaseException as error:
            return worker.record_failure(None, source.folder, config, error)
        return None


def _would_touch_cuda(work: Callable[[], None]) -> bool:
    """Tries the work in a fork, since this process could make no more workers if it did."""

    def try_it() -> bool:
        work()
        return gpus.cuda_is_touched()

    return gpus.in_fork(try_it) is not False


class Imported(NamedTuple):
    """The fork server's first message. An outdated server has imported under other variables than the task's."""

    error: str = ""
    is_outdated: bool = False


class ServerReady(NamedTuple):
    """The fork server's second message. Unless it has a failure, the server can now make workers."""

    failure: Failure | None
    why_spawning: str
    times: StartTimes
