"""Which kind of failure a worker's exception counts as."""

import errno

import pytest

from flytekitplugins.torchelastic.diagnosis import exceptions
from flytekitplugins.torchelastic.protocol.records.failures import FailureKind


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (OSError(errno.EDQUOT, "Any words"), True),
        (RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed"), True),
        (Exception("Error while serializing: I/O error: No space left on device (os error 28)"), True),
        (RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device"), False),
        (OSError(errno.ENOENT, "No such file"), False),
    ],
)
def test_a_full_disk_is_retried_and_full_shared_memory_is_not(error, is_retried):
    assert exceptions.classify(error) is (FailureKind.FULL_DISK if is_retried else FailureKind.EXCEPTION)


SYSTEM_ERROR = "unhandled system error (run with NCCL_DEBUG=INFO for details)"
REMOTE_ERROR = "remote process exited or there was a network error"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (
            f"NCCL error in: NCCLUtils.cpp:77, {SYSTEM_ERROR}, NCCL version 2.29.7\nncclSystemError: ",
            FailureKind.HARDWARE,
        ),
        (f"NCCL error: {REMOTE_ERROR}, NCCL version 2.29.7\nncclRemoteError: ", FailureKind.PEER),
        (
            "NCCL error in: NCCLUtils.cpp:77, invalid usage, NCCL version 2.29.7\nncclInvalidUsage: ",
            FailureKind.EXCEPTION,
        ),
        (f"NCCL AllReduce failed: {SYSTEM_ERROR} \nNCCL Last Error: ", FailureKind.HARDWARE),
        (f"NCCL GroupEnd failed: {REMOTE_ERROR} \nNCCL Last Error: ", FailureKind.PEER),
        (f"NCCL Async Error: {SYSTEM_ERROR} \nNCCL Last Error: Connection closed by remote peer", FailureKind.PEER),
        (
            "NCCL Async Error: unhandled cuda error \nNCCL Last Error: Cuda failure 'out of memory'",
            FailureKind.EXCEPTION,
        ),
        ("NCCL operation timed out", FailureKind.TIMEOUT),
        (
            "Failed to initialize NCCL communicator: invalid usage \nNCCL Last Error: Multiple Ranks",
            FailureKind.EXCEPTION,
        ),
        ("NCCL Send failed in gather: invalid argument \nNCCL Last Error: ", FailureKind.EXCEPTION),
    ],
)
def test_the_errors_of_both_of_torchs_backends_are_told_apart(message, kind):
    assert exceptions.classify(RuntimeError(message)) is kind


def test_an_aborted_communicator_is_a_victim():
    assert exceptions.classify(RuntimeError("NCCL communicator was aborted on rank 1. ")) is FailureKind.PEER


def test_a_clean_up_that_meets_a_closed_connection_does_not_hide_the_users_exception():
    closed_by_peer = RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer")
    assert exceptions.classify(closed_by_peer) is FailureKind.PEER
    closed_by_peer.__context__ = ValueError("first")
    assert exceptions.classify(closed_by_peer) is FailureKind.EXCEPTION


ECC = "CUDA error: uncorrectable ECC error encountered"


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "report"),
    [
        (RuntimeError(f"{ECC}\nCUDA kernel errors might be asynchronously reported"), f"RuntimeError: {ECC}"),
        (
            RuntimeError("CUDA error: unspecified launch failure"),
            "RuntimeError: CUDA error: unspecified launch failure",
        ),
        (caused_by(ValueError("a step failed"), RuntimeError(ECC)), f"RuntimeError: {ECC}"),
        (
            RuntimeError("NCCL error: unhandled cuda error\nCuda failure 'uncorrectable ECC'"),
            "Cuda failure 'uncorrectable ECC'",
        ),
        (RuntimeError(f"NCCL error: {SYSTEM_ERROR}"), ""),
        (RuntimeError("NCCL error: unhandled cuda error"), ""),
        (RuntimeError("CUDA error: out of memory, and the device is busy or unavailable"), ""),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), ""),
        (RuntimeError("NCCL error: unhandled cuda error\nCuda failure 'uncorrectable NVLink error'"), ""),
        (RuntimeError("the feature store is busy or unavailable"), ""),
        (ValueError(ECC), ""),
    ],
)
def test_only_cudas_word_on_the_ranks_own_device_is_held_against_a_node(error, report):
    assert exceptions.describe(error, []).device_report == report
