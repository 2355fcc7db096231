"""Turns an exception in a worker into a failure record: whose fault it is, and a short traceback."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterable, Iterator

from ..core.machine import FULL_DISK_ERRNOS
from ..core.text import clip, redact
from ..errors import BlobStoreError, DamageReported, asks_for_retry, flyte_error_code
from ..protocol.records.failures import Failure, FailureKind
from . import stacks
from .hints import FAILED_GPU_ALLOCATION, SHARED_MEMORY

# torch's older backend for NCCL names an error's code. The newer one has NCCL's text for it, and then its last error.
_NCCL = r"NCCL (error|communicator|Async Error|Last Error|\w+ failed)|nccl\w+Error"
# Only torch's transports say these things. A user's own "Connection reset by peer" is the user's.
_TRANSPORT = re.compile(rf"gloo/|Gloo connectFullMesh|monitoredBarrier|ProcessGroupGloo|NCCL op|{_NCCL}")
_TIMED_OUT = re.compile(r"timed out(?! connecting)|timeout|failed to pass monitoredBarrier", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"closed by peer|reset by peer|connection (was likely )?closed|socket (unexpectedly )?closed|connection refused"
    r"|broken pipe|read error|failed to recv|remote process exited|ncclRemoteError|communicator was aborted",
    re.IGNORECASE,
)
_HARDWARE = re.compile(
    rf"{_NCCL}|uncorrectable (ECC|NVLink)|fallen off the bus|busy or unavailable"
    r"|CUDA error: (unspecified launch failure|unknown error|system not yet initialized)|CUDA unknown error"
)
# "Cuda failure" is how NCCL passes CUDA's words on. An error of NVLink there may come from the other end.
_OWN_DEVICE = re.compile(
    r"(CUDA error|Cuda failure).*uncorrectable ECC|GPU.* fallen off the bus|CUDA unknown error"
    r"|CUDA error: (uncorrectable NVLink|unspecified launch failure|unknown error|.*busy or unavailable)"
)
# NCCL reports these as it does a broken device.
_USERS_OWN = re.compile(
    rf"Duplicate GPU detected|out of memory|{FAILED_GPU_ALLOCATION}|Failed to CUDA host [cm]?alloc"
    r"|ncclInvalid(Usage|Argument)|NCCL[^\n]*: invalid (usage|argument)"
)
_LOADER_KILLED = re.compile(r"DataLoader worker \(pid[^)]*\)[^\n]*(killed by signal|exited unexpectedly)")
# safetensors and pyarrow have the system's words in errors of their own, and torch.save has only these.
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing file")
_MOST_LINES = 30


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the exception, and then each that has led to it, back to the first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _message(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))[:5000]


def _device_report(error: BaseException) -> str | None:
    """Returns the line in which CUDA has reported a fault of the rank's own device, if it has."""
    links = (link for link in _chain(error) if _kind_of_torch_error(link) is FailureKind.HARDWARE)
    return next((line for link in links for line in _message(link).splitlines() if _OWN_DEVICE.search(line)), None)


def _kind_of_torch_error(error: BaseException) -> FailureKind | None:
    """Returns why torch has raised this, or None if it is the user's doing."""
    if not isinstance(error, RuntimeError):
        return None
    message = _message(error)
    if _USERS_OWN.search(message):
        return None
    from_store = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    if from_store or _TRANSPORT.search(message):
        if _TIMED_OUT.search(message) and "closed by peer" not in message:
            return FailureKind.TIMEOUT
        if _PEER_GONE.search(message):
            return FailureKind.PEER
    if _LOADER_KILLED.search(message):
        return FailureKind.SIGNAL
    return FailureKind.HARDWARE if _HARDWARE.search(message) else None


def is_full_disk(error: BaseException) -> bool:
    """Returns whether a disk is full. Shared memory does not count, since another node's would be as small."""
    chain = list(_chain(error))
    said = "".join(line[:5000] for link in chain for line in traceback.format_exception_only(link))
    has_number = any(isinstance(link, OSError) and link.errno in FULL_DISK_ERRNOS for link in chain)
    return bool(has_number or _NO_ROOM.search(said)) and not SHARED_MEMORY.search(said)


def classify(error: BaseException) -> FailureKind:
    chain = list(_chain(error))
    kinds = [_kind_of_torch_error(link) for link in chain]
    # A rank that wraps the loss of its peer is still only a victim. But one whose clean-up meets a closed
    # connection, after an exception of its own, is not.
    if kinds[-1]:
        return kinds[-1]
    if FailureKind.SIGNAL in kinds or FailureKind.HARDWARE in kinds:
        return FailureKind.SIGNAL if FailureKind.SIGNAL in kinds else FailureKind.HARDWARE
    own = next(link for link, kind in zip(chain, kinds, strict=True) if kind is None)
    # flytekit wraps the errors of a download.
    is_from_blob_store = any(isinstance(link, BlobStoreError | DamageReported) for link in chain)
    if asks_for_retry(own) or is_from_blob_store:
        return FailureKind.RECOVERABLE
    if isinstance(own, SystemExit):
        return FailureKind.EXIT
    return FailureKind.FULL_DISK if is_full_disk(error) else FailureKind.EXCEPTION


def _traceback(error: BaseException, choose: Callable[[list[str]], Iterable[int]]) -> traceback.TracebackException:
    """Returns the traceback with only some frames. `choose` takes a stack's files, and gives the positions to keep."""
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part:
        frames = [part.stack[position] for position in choose([frame.filename for frame in part.stack])]
        # A frame that is rebuilt from a tuple loses the line of carets under it.
        plain = [(frame.filename, frame.lineno or 0, frame.name, frame.line) for frame in frames]
        part.stack = traceback.StackSummary.from_list(plain)
        part = part.__cause__ or part.__context__
    return whole


def full_traceback(error: BaseException) -> str:
    """Returns the traceback from the user's function inwards, for the log."""
    return "".join(_traceback(error, lambda files: range(stacks.after_launcher(files), len(files))).format())


def describe(error: BaseException, secrets: list[str]) -> Failure:
    """Returns the failure that a worker reports for this exception, with the secrets hidden."""
    short = _traceback(error, stacks.positions_to_show)
    lines = [line for chunk in short.format() for line in clip(redact(chunk, secrets).splitlines(), 12, head=4)]
    told = redact("".join(traceback.format_exception_only(error)), secrets).splitlines()
    first = next((line for line in told if not line.startswith(" ")), type(error).__name__)
    failure = Failure(classify(error), clip([f"raised {first}"], 1)[0])
    failure.detail = "\n".join(clip([line for line in lines if line.strip()], _MOST_LINES, head=9))
    if isinstance(error, SystemExit):
        failure.summary = clip([redact(f"called sys.exit({error.code!r})", secrets)], 1)[0]
        failure.exit_code = error.code if isinstance(error.code, int) else 1
    elif failure.kind is FailureKind.HARDWARE and (report := _device_report(error)):
        failure.device_report = clip([redact(report.strip(), secrets)], 1)[0]
    elif failure.kind in (FailureKind.EXCEPTION, FailureKind.RECOVERABLE):
        failure.code = flyte_error_code(error)
    return failure
