"""Private names of torch that workers and checks use, each detected by feature. None of it touches CUDA.

tests/test_private_names.py fails when any of them moves.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from datetime import timedelta
from typing import Any

from .records import Pending


def _c10d() -> Any:
    import torch.distributed.distributed_c10d as c10d

    return c10d


def set_default_collective_timeout(seconds: float) -> None:
    _c10d().default_pg_timeout = _c10d().default_pg_nccl_timeout = timedelta(seconds=seconds)


_groups_of_ddp: set[Any] = set()


def keep_gloo_groups_of_ddp() -> None:
    """Avoids a deadlock in torch, met by a function that calls `destroy_process_group` and then returns.

    Its DDP model is then the group's last owner, and joins gloo's threads while it holds the GIL that they need.
    """
    import torch

    def keep(parent: Any, *_: object) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel):
            group = getattr(parent, "process_group", None)
            if group is not None and _c10d()._world.pg_map.get(group, ("",))[0] != "nccl":
                _groups_of_ddp.add(group)

    torch.nn.modules.module.register_module_module_registration_hook(keep)


def _groups() -> dict[str, Any]:
    return {name: group for group, name in list(_c10d()._world.pg_names.items())}


def collectives_entered() -> dict[str, int]:
    """By group name, which is the same on all of a group's ranks. The default group is "0"."""
    counts = {}
    for name, group in _groups().items():
        with contextlib.suppress(AttributeError, RuntimeError):
            counts[name] = group._get_sequence_number_for_group()
    return counts


def _backend_names() -> set[str]:
    return {group._get_backend(device).name() for group in _groups().values() for device in group._device_types}


def _flight_records(with_entries: bool) -> list[dict]:
    module = sys.modules["torch._C._distributed_c10d"]
    common, nccl = (getattr(module, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))
    dumps = [common, nccl]
    if common and "backend" in (common.__doc__ or ""):
        # Newer versions keep a recorder for each backend, and their "nccl" is one named "nccl2".
        dumps += [functools.partial(common, backend=name) for name in _backend_names() - {"gloo"}]
    return [pickle.loads(dump(with_entries, False, False)) for dump in dumps if dump]


def collective_counters() -> tuple[int, int] | None:
    """Numbers that grow from 0 as this rank begins and completes collectives, or None if its backend has none.

    They are no counts: torch's begin at -1, and give the first collective 0 in some versions and 1 in others.
    """
    groups = [group for record in _flight_records(False) for group in record.get("pg_status", {}).values()]
    if not groups:
        return None
    begun, completed = (
        sum(int(group[f"last_{stage}_collective"]) + 1 for group in groups) for stage in ("enqueued", "completed")
    )
    return begun, completed


def pending_collectives() -> list[Pending] | None:
    """Each group's oldest unfinished collective, or None if the flight recorder is off. Too slow for polling."""
    groups, oldest = _groups(), {}
    entries = [entry for record in _flight_records(True) for entry in record.get("entries", [])]
    for entry in entries:
        name = entry["process_group"][0]
        if not entry["retired"] and entry["state"] != "completed" and name in groups and name not in oldest:
            oldest[name] = Pending(
                group=name,
                operation=entry["profiling_name"],
                number=0 if entry.get("is_p2p") else entry["collective_seq_id"],
                timeout=entry.get("timeout_ms", 0) / 1000,
                ranks=None if name == "0" else _c10d().get_process_group_ranks(groups[name]),
            )
    return list(oldest.values()) if entries else None


def compiled_architectures() -> list[str]:
    """`torch.cuda.get_arch_list` would initialise the driver."""
    import torch

    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return (flags or "").split()
