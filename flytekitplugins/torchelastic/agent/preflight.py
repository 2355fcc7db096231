"""Checks of a node before its workers start. Only what is certain to fail is a failure."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core import _torch, machine, text
from ..core.log import log
from ..core.machine import SHM_PATH
from ..diagnosis import gpus
from ..diagnosis.gpus import Driver, Gpu
from ..protocol.records.nodes import Check, NodeInfo
from ..spec import values

_CONTAINER_DEFAULT_SHM = 64 * 2**20
_PAGE = 2**16


@dataclass(frozen=True)
class Requirements:
    """What the task asked for, where a pod should have given it."""

    shm_path: str = SHM_PATH
    shm_size: str | None = None
    needs_gpus: bool = False


@dataclass(frozen=True)
class Build:
    """How torch was built."""

    torch: str
    cuda: str | None
    hip: str | None
    nccl: str | None
    architectures: list[str]

    @property
    def versions(self) -> dict[str, str]:
        return {"torch": self.torch, "CUDA": self.cuda or "none", "NCCL": self.nccl or "none"}

    @classmethod
    def installed(cls, with_architectures: bool = False) -> Build:
        import torch

        nccl = None
        if torch.distributed.is_nccl_available():
            nccl = "unknown"
            with contextlib.suppress(Exception):
                nccl = ".".join(map(str, torch.cuda.nccl.version()))
        architectures = gpus.in_fork(_torch.compiled_architectures) if with_architectures else None
        return cls(str(torch.__version__), torch.version.cuda, torch.version.hip, nccl, architectures or [])


def examine(node: NodeInfo, environment: Mapping[str, str], needs: Requirements) -> None:
    """Fills in the node's versions and checks, and logs them."""
    known = len(node.checks)
    inspect(node, environment, needs)
    for check in node.checks[known:]:
        if check.status == "fail":
            check.detail += " Elastic(preflight=False) skips this check."
    facts = [f"{name} {version}" for name, version in node.versions.items() if version != "none"]
    facts += [check.detail for check in node.checks if check.status == "ok" and check.name in ("shm", "gpus")]
    log.info("%s: %d worker(s), %s", node.name, node.workers, ", ".join(facts))
    for check in node.checks:
        if check.status != "ok":
            log.warning("%s: %s", node.name, check.detail)


def inspect(node: NodeInfo, environment: Mapping[str, str], needs: Requirements) -> None:
    devices = gpus.visible(environment)
    build = Build.installed(with_architectures=bool(devices))
    driver = gpus.driver() if devices else None
    node.versions = build.versions
    node.checks += check_shared_memory(needs, machine.shared_memory(needs.shm_path))
    if needs.needs_gpus and not devices and gpus.torch_has_accelerator(environment):
        node.checks.append(Check("gpus", "warn", "NVML shows no GPU, though torch may use one. Nothing is checked."))
        return
    if devices and build.nccl:
        node.checks += check_rdma(machine.rdma_drivers(), environment)
    node.checks += check_gpus(node.workers, devices, driver, build, needs.needs_gpus, _has_compat(environment))


def _has_compat(environment: Mapping[str, str]) -> bool:
    """Whether NVIDIA's forward compatibility package may stand in for the driver's own library."""
    folders = [*environment.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/compat"]
    return any("compat" in folder and os.path.exists(os.path.join(folder, "libcuda.so.1")) for folder in folders)


def check_shared_memory(needs: Requirements, usage: machine.Usage | None) -> Iterator[Check]:
    if usage is None:
        return
    found = f"{needs.shm_path} has {text.size(usage.total)}"
    if usage.total <= _CONTAINER_DEFAULT_SHM:
        default = ", a container's default" if usage.total == _CONTAINER_DEFAULT_SHM else ""
        asked = f", and {needs.shm_size} was asked for" if needs.shm_size else ""
        advice = (
            "DataLoader workers and NCCL may run out. Set dshm_size_limit; a pod_template needs pod_template(base)."
        )
        yield Check("shm", "warn", f"{found}{default}{asked}. {advice}")
    elif needs.shm_size and usage.total + _PAGE < values.size_in_bytes(needs.shm_size):
        reason = "Kubernetes caps it at the pod's memory limit, and a pod_template replaces it."
        yield Check("shm", "warn", f"{found}, but {needs.shm_size} was asked for. {reason}")
    else:
        yield Check("shm", "ok", found)


def _can_load(library: str) -> bool:
    """Tries to load a library. It does so in a fork, so that the library's own start-up does not reach the workers."""
    return bool(gpus.in_fork(lambda: bool(ctypes.CDLL(library))))


def check_rdma(drivers: Sequence[str], environment: Mapping[str, str]) -> Iterator[Check]:
    """NCCL loads its libraries for these devices at run time. Without them it uses TCP, and says nothing."""
    if not drivers or environment.get("NCCL_IB_DISABLE") == "1":
        return
    needed = {"libibverbs.so.1": "Install libibverbs1 and ibverbs-providers in the image."}
    if "efa" in drivers and "NCCL_NET_PLUGIN" not in environment:
        needed["libnccl-net.so"] = "EFA needs AWS's libfabric and aws-ofi-nccl in the image."
    found = f"{len(drivers)} RDMA device(s)"
    if missing := next((library for library in needed if not _can_load(library)), None):
        yield Check("rdma", "warn", f"The node has {found} but no {missing}, so NCCL will use TCP. {needed[missing]}")
    else:
        yield Check("rdma", "ok", found)


def check_gpus(
    workers: int, devices: Sequence[Gpu], driver: Driver | None, build: Build, needed: bool, has_compat: bool = False
) -> Iterator[Check]:
    if not devices:
        advice = (
            "Check the pod's GPU request, and that LD_LIBRARY_PATH has the driver: on GKE, /usr/local/nvidia/lib64."
        )
        if needed:
            yield Check("gpus", "fail", f"GPUs were asked for, but torch can use none. {advice}")
        else:
            yield Check("gpus", "ok", "no GPU")
        return
    found = f"{len(devices)} x {devices[0].name}"
    if workers > len(devices):
        yield Check("gpus", "warn", f"{workers} workers share {found}. NCCL needs a GPU for each; see nproc_per_node.")
    elif workers < len(devices) and needed:
        yield Check("gpus", "warn", f"{workers} worker(s) may leave some of {found} idle; see nproc_per_node='gpu'.")
    else:
        yield Check("gpus", "ok", found)
    # A task that asked for no GPU may never use the ones that it sees.
    severity = "fail" if needed else "warn"
    if not build.cuda and not build.hip:
        yield Check("torch build", severity, f"torch {build.torch} is a CPU build, and cannot use {found}.")
        return
    if build.nccl:
        yield Check("nccl", "ok", f"NCCL {build.nccl}")
    else:
        yield Check("nccl", "warn", "torch was built without NCCL.")
    if build.cuda and driver:
        yield _check_driver(build.cuda, driver, "warn" if has_compat else severity)
    if build.cuda and build.architectures:
        one_of_each_kind = {gpu.capability: gpu for gpu in devices if gpu.capability}
        for gpu in one_of_each_kind.values():
            yield _check_architecture(gpu, build.architectures, severity)


def _check_driver(cuda: str, driver: Driver, severity: str) -> Check:
    """A driver runs any older CUDA, and newer ones of its own major version with some features missing."""
    built = tuple(map(int, cuda.split(".")[:2]))
    facts = "torch is built for CUDA {}, and driver {} supports CUDA {}.{}".format(cuda, driver.version, *driver.cuda)
    if built[0] > driver.cuda[0]:
        return Check("driver", severity, f"{facts}. Upgrade the driver, or install torch for CUDA {driver.cuda[0]}.")
    if built > driver.cuda:
        return Check("driver", "warn", f"{facts}. That runs, but kernels compiled from PTX may not.")
    return Check("driver", "ok", facts)


def _check_architecture(gpu: Gpu, architectures: Sequence[str], severity: str) -> Check:
    """Binary code runs on later minor versions of its major, PTX on anything later, and "a" code on its own only."""
    assert gpu.capability is not None
    facts = "{} is sm_{}{}".format(gpu.name, *gpu.capability)
    for match in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in architectures)):
        target = (int(match[2]), int(match[3]))
        crosses_majors = match[1] == "compute" and not match[4]
        reaches = target <= gpu.capability and (crosses_majors or target[0] == gpu.capability[0])
        if target == gpu.capability or (reaches and match[4] != "a"):
            return Check("architecture", "ok", facts)
    advice = f"torch has kernels only for {' '.join(architectures)}. Install a build that covers it."
    return Check("architecture", severity, f"{facts}, and {advice}")
