"""What NVML's word adds to a failure in which CUDA has not said what is wrong."""

import pynvml
import pytest

from flytekitplugins.torchelastic.diagnosis.gpu_health import GpuHealth
from flytekitplugins.torchelastic.protocol.records.failures import Failure, FailureKind
from testing.harness.nvml import pretend_four_gpus

ABORT = Failure(FailureKind.SIGNAL, "was killed by SIGABRT")
NO_DEVICE = Failure(FailureKind.EXCEPTION, "raised RuntimeError: CUDA error: invalid device ordinal")


@pytest.fixture
def errors(mocker):
    """Gives each GPU's count of errors, or the error with which it answers. The last has no ECC."""
    counts = [0, 7, 0, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)]

    def count(index, *_):
        if isinstance(counts[index], Exception):
            raise counts[index]
        return counts[index]

    pretend_four_gpus(mocker)
    mocker.patch.object(pynvml, "nvmlDeviceGetTotalEccErrors", count)
    return counts


def test_only_new_errors_count_and_each_once(errors):
    health = GpuHealth()
    assert health.report(ABORT) == health.report(NO_DEVICE) == ""
    errors[1] += 2
    assert health.report(Failure(FailureKind.EXCEPTION, "raised ValueError")) == ""
    assert [health.report(ABORT) for _ in "12"] == ["NVML counts 2 new uncorrectable ECC error(s) on GPU-1abc", ""]


def test_a_gpu_that_has_fallen_off_the_bus_counts_in_every_round(errors):
    health = GpuHealth()
    errors[2] = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    assert health.report(ABORT) == health.report(NO_DEVICE) == "NVML has lost GPU-2abc"
