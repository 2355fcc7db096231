"""The settings in force for one run: the config, as the place where it runs amends it."""

from __future__ import annotations

import os
import re
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from flytekit import FlyteContext
from flytekit.core.context_manager import ExecutionState

from .. import values
from ..errors import ElasticError

if TYPE_CHECKING:
    from ..task import ElasticTask

LOOPBACK = "127.0.0.1"
_KUBERNETES_GRACE = 30
_TORCH_PORT = 29400


@dataclass(frozen=True)
class Plan:
    run_id: str
    min_nodes: int
    max_nodes: int
    max_restarts: int
    monitor_interval: float
    hang_timeout: float | None
    join_timeout: float
    last_call_timeout: float
    read_timeout: float
    keep_alive_interval: float
    keep_alive_max_attempt: int
    grace: float
    in_pod: bool
    endpoint: tuple[str, int] | None
    """Worker 0's address in a PyTorchJob. Without one, every node is on this machine."""
    is_host: bool | None

    @property
    def lease(self) -> float:
        """How long a node may be silent before it counts as lost."""
        return self.keep_alive_interval * self.keep_alive_max_attempt

    @property
    def beat_interval(self) -> float:
        return min(1.0, self.keep_alive_interval / 5)

    @property
    def address(self) -> str:
        return "{}:{}".format(*self.endpoint) if self.endpoint else LOOPBACK


def in_pod(ctx: FlyteContext) -> bool:
    return ctx.execution_state is not None and ctx.execution_state.mode == ExecutionState.Mode.TASK_EXECUTION


def in_job(task: ElasticTask, ctx: FlyteContext) -> bool:
    """Whether this process is one pod of several."""
    several = task.max_nodes > 1 or os.environ.get("PET_NNODES", "1") not in ("1", "1:1")
    return in_pod(ctx) and several and bool(os.environ.get("PET_RDZV_ENDPOINT"))


def make_plan(task: ElasticTask, ctx: FlyteContext, environment: dict[str, str]) -> Plan:
    config, endpoint = task.config, None
    if in_job(task, ctx):
        low, high = values.node_range("PET_NNODES", os.environ.get("PET_NNODES", config.nnodes))
        parts = urlsplit("//" + os.environ["PET_RDZV_ENDPOINT"].strip())
        endpoint = (parts.hostname or LOOPBACK, parts.port or _TORCH_PORT)
    elif in_pod(ctx) and task.max_nodes > 1:
        raise ElasticError(
            f"nnodes={config.nnodes!r} needs a PyTorchJob, but this pod is not part of one: PET_RDZV_ENDPOINT is not "
            "set. The cluster needs the Kubeflow training operator, and the Flyte backend needs its pytorch plugin "
            "turned on for the task type 'pytorch'. A map task never makes a PyTorchJob."
        )
    else:
        low = high = task.min_nodes
    pairs = (pair.partition("=") for pair in environment.get("PET_RDZV_CONF", "").split(",") if pair.strip())
    settings = config.rdzv_configs | values.rendezvous("PET_RDZV_CONF", {key: value for key, _, value in pairs})
    grace = getattr(getattr(task.explicit_template, "pod_spec", None), "termination_grace_period_seconds", None)
    return Plan(
        run_id=ctx.user_space_params.execution_id.name or "local",
        min_nodes=low,
        max_nodes=high,
        max_restarts=config.max_restarts,
        # The stock plugin's default was 5 s, which configs that were copied from it would only wait out.
        monitor_interval=min(cast(float, config.monitor_interval), 1.0),
        hang_timeout=cast("float | None", config.hang_timeout),
        grace=_KUBERNETES_GRACE if grace is None else grace,
        in_pod=in_pod(ctx),
        endpoint=endpoint,
        is_host=settings.get("is_host"),
        **{key: settings[key] for key in values.RENDEZVOUS_DEFAULTS},
    )


def pod_name(endpoint_host: str) -> str | None:
    """This pod's name, `<job>-worker-<n>`, if it can be told. On the host's network, the host name is not it."""
    given = os.environ.get("FLYTE_INTERNAL_WORKER_NAME") or os.environ.get("_F_WN") or ""
    if re.search(r"-worker-\d+$", given):
        return given
    own, first = socket.gethostname().split(".")[0], endpoint_host.split(".")[0]
    return own if first.endswith("-worker-0") and re.fullmatch(re.escape(first[:-1]) + r"\d+", own) else None
