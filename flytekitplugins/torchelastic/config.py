"""The `Elastic` task config. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, Literal, cast

from flytekit import PodTemplate
from flytekit.extend import TaskPlugins
from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy
from flytekitplugins.kfpytorch import Elastic as StockElastic

from .core.machine import SHM_PATH
from .protocol.settings import restart_budget
from .spec import pod, values


@dataclass
class Elastic(StockElastic):
    """Runs a task's function on every rank of a torch elastic job. Rank 0's return value is the task's.

    Durations are seconds or a `timedelta`. A bad value raises `ValueError` here, not on the cluster.

    Args:
        nnodes: A number of nodes, or a range such as `"2:4"`. One node is a plain pod, more are a PyTorchJob.
        nproc_per_node: Workers on each node: a number, `"gpu"`, or `"auto"` for the GPUs, else the CPUs.
        start_method: `"forkserver"`, `"spawn"` or `"fork"`.
        monitor_interval: How often a node looks at its workers. An exit is seen at once.
        max_restarts: How often the job may start its workers again after a failure.
        rdzv_configs: Rendezvous settings, such as `join_timeout`, merged over the defaults.
        increase_shared_mem: `False` mounts no volume at /dev/shm, for clusters whose own template does.
        run_policy: The PyTorchJob's run policy.
        dshm_size_limit: The size of /dev/shm, such as `"16Gi"`. `None` allows up to the pod's memory limit.
        dshm_mount_path: Where the shared memory volume is mounted, if not at /dev/shm.
        dshm_medium: `"Memory"`, or `""` for the node's disk.
        primary_container_name: The name of the container that runs the task.
        nccl_async_error_handling: The value of both NCCL variables of that name. `None` writes neither.
        collective_timeout: The default timeout of `init_process_group` and `new_group`. `None` keeps torch's.
        hang_timeout: Ends a round in which no collective has completed for this long.
        preload: More modules for the fork server to import once.
        preflight: Whether to check the environment before the workers start.
        keep_checkpoints: How many of the newest whole checkpoints stay. The newest of each tag stays too.
        log_ranks: `"all"` or some ranks: only these print, each line with its rank in front. `None`: all, unmarked.
        max_preemptions: How often lost or preempted nodes may leave the job with fewer than its minimum. `None`: that
            spends `max_restarts`. A loss that leaves a range its minimum spends neither.
        upload_interval: Saves are held in the memory of two nodes, and the newest is stored at most this often. `0`:
            as often as the blob store can take them. `None`: every save is stored.
        node_counts: The numbers of nodes that a round may have, such as `[2, 4, 8]`. The smallest is the minimum of
            `nnodes`. Nodes that are left over wait as spares. `None`: any number in the range.
        setup: A function at a module's top level that does a node's slow start-up, once for all rounds. Its parameters
            are some of the task's inputs, and the task gets its result from `setup_result()`.
    """

    nnodes: int | str = 1
    nproc_per_node: int | Literal["auto", "gpu"] = 1
    start_method: Literal["forkserver", "spawn", "fork"] = "forkserver"
    monitor_interval: float | timedelta = 0.1
    max_restarts: int = 0
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    increase_shared_mem: bool = True
    run_policy: RunPolicy | None = None
    _: KW_ONLY
    dshm_size_limit: str | int | None = None
    dshm_mount_path: str = SHM_PATH
    dshm_medium: Literal["Memory", ""] = "Memory"
    primary_container_name: str = pod.JOB_CONTAINER
    nccl_async_error_handling: bool | None = True
    collective_timeout: float | timedelta | None = 600
    hang_timeout: float | timedelta | None = None
    preload: Sequence[str] = ()
    preflight: bool = True
    keep_checkpoints: int = 2
    log_ranks: Literal["all"] | int | Collection[int] | None = None
    max_preemptions: int | None = None
    upload_interval: float | timedelta | None = None
    node_counts: Collection[int] | None = None
    setup: Callable[..., Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # flytekit finds a plugin by the config's exact type.
        TaskPlugins.register_pythontask_plugin(cls, TaskPlugins.find_pythontask_plugin(Elastic))

    def __post_init__(self) -> None:
        self._normalise()

    def pod_template(self, base: PodTemplate | None = None) -> PodTemplate:
        """Returns the template of this config, or a copy of `base` with what its primary container lacks."""
        return pod.complete(self, base)

    @property
    def _budget(self) -> int:
        return restart_budget(self.max_restarts, self.max_preemptions)

    def _normalise(self) -> None:
        """Puts each field into its canonical form, and raises `ValueError` for one that has none."""
        self._normalise_launch()
        self._normalise_pod()

    def _normalise_launch(self) -> None:
        low, high = values.node_range("nnodes", self.nnodes)
        self.nnodes = low if low == high else f"{low}:{high}"
        if self.node_counts is not None:
            self.node_counts = values.node_counts("node_counts", self.node_counts, low, high)
        keyword = str(self.nproc_per_node).strip().lower()
        by_keyword = keyword in ("auto", "gpu")
        self.nproc_per_node = (
            cast(Any, keyword)
            if by_keyword
            else values.count("nproc_per_node", self.nproc_per_node, least=1, most=values.MOST_WORKERS, example="gpu")
        )
        methods = {method: method for method in ("forkserver", "spawn", "fork")}
        self.start_method = cast(Any, values.choice("start_method", self.start_method, methods))
        self.monitor_interval = values.seconds("monitor_interval", self.monitor_interval, example=0.1)
        self.max_restarts = values.count("max_restarts", self.max_restarts, least=0, example=3)
        given = values.rendezvous("rdzv_configs", {} if self.rdzv_configs is None else self.rdzv_configs)
        if "is_host" in given and high > 1:
            problem = "would tell every pod the same, but worker 0 alone hosts the store; leave 'is_host' out"
            raise values.invalid("rdzv_configs", self.rdzv_configs, problem, {"join_timeout": 900})
        self.rdzv_configs = {**values.RENDEZVOUS_DEFAULTS, **given}
        if self.collective_timeout is not None:
            self.collective_timeout = values.seconds("collective_timeout", self.collective_timeout, example=600)
        if self.hang_timeout is not None:
            self.hang_timeout = values.seconds("hang_timeout", self.hang_timeout, example=900)
        self.preload = values.module_names("preload", self.preload)
        if self.setup is not None:
            values.check_importable_function("setup", self.setup)
        self.preflight = values.flag("preflight", self.preflight)
        self.keep_checkpoints = values.count("keep_checkpoints", self.keep_checkpoints, least=1, example=2)
        if self.log_ranks is not None:
            self.log_ranks = cast(Any, values.ranks("log_ranks", self.log_ranks))
        if self.max_preemptions is not None:
            self.max_preemptions = values.count("max_preemptions", self.max_preemptions, least=0, example=20)
        if self.upload_interval is not None:
            self.upload_interval = values.seconds(
                "upload_interval", self.upload_interval, example=600, may_be_zero=True
            )

    def _normalise_pod(self) -> None:
        self.increase_shared_mem = values.flag("increase_shared_mem", self.increase_shared_mem)
        if self.dshm_size_limit is not None:
            self.dshm_size_limit = values.size("dshm_size_limit", self.dshm_size_limit)
        self.dshm_mount_path = values.mount_path("dshm_mount_path", self.dshm_mount_path)
        self.dshm_medium = cast(Any, values.choice("dshm_medium", self.dshm_medium, {"memory": "Memory", "": ""}))
        self.primary_container_name = values.container_name("primary_container_name", self.primary_container_name)
        if self.nccl_async_error_handling is not None:
            self.nccl_async_error_handling = values.flag("nccl_async_error_handling", self.nccl_async_error_handling)
        if not self.increase_shared_mem and (chosen := pod.chosen_dshm_values(self)):
            raise values.invalid("increase_shared_mem", False, f"mounts no volume, so {chosen} would be lost", True)
        if self.run_policy is not None:
            self.run_policy = _checked_run_policy(self.run_policy)


def _checked_run_policy(policy: object) -> RunPolicy:
    if not isinstance(policy, RunPolicy):
        raise values.invalid("run_policy", policy, "is not a RunPolicy", RunPolicy(backoff_limit=3))
    cleaning = policy.clean_pod_policy
    if cleaning is not None and not isinstance(cleaning, CleanPodPolicy):
        raise ValueError(
            f"Elastic: run_policy.clean_pod_policy={cleaning!r} is not a CleanPodPolicy. "
            "For example: clean_pod_policy=CleanPodPolicy.ALL"
        )
    counts = {}
    for name in ("ttl_seconds_after_finished", "active_deadline_seconds", "backoff_limit"):
        value = getattr(policy, name)
        if value is not None:
            whole = round(value.total_seconds()) if isinstance(value, timedelta) else value
            counts[name] = values.count(f"run_policy.{name}", whole, least=0, example=60)
    return RunPolicy(clean_pod_policy=cleaning, **counts)
