"""The Flyte adapter: what an elastic task registers, and where its run begins."""

from __future__ import annotations

import copy
import functools
import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from flytekit import ExecutionParameters, FlyteContextManager, PodTemplate, PythonFunctionTask
from flytekit.configuration import SerializationSettings
from flytekit.core.node import Node
from flytekit.core.workflow import WorkflowBase
from flytekit.extend import TaskPlugins, TaskResolverMixin
from flytekit.models.task import K8sPod
from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy
from google.protobuf.json_format import MessageToDict

from .config import Elastic
from .core.settings import replaces_pods, safe_backoff_limit
from .errors import ConfigWarning
from .flyte import _flytekit, review, run
from .flyte.definition import Definition
from .flyte.resolver import ElasticResolver
from .flyte.result import ResultGuard
from .spec import pod, values, variables


class ElasticTask(_flytekit.FixedConfig, PythonFunctionTask):
    """Runs its function on every rank of an elastic job."""

    def __init__(self, task_config: Elastic, task_function: Callable, **kwargs: Any) -> None:
        # A config may be shared and changed between tasks, and a subclass may skip __post_init__.
        self.config = copy.copy(task_config)
        self.config._normalise()
        self.min_nodes, self.max_nodes = values.node_range("nnodes", self.config.nnodes)
        task_type = "python-task" if self.max_nodes == 1 else "pytorch"
        super().__init__(self.config, task_function, task_type=task_type, task_type_version=1, **kwargs)
        if self.execution_mode != self.ExecutionBehavior.DEFAULT:
            raise ValueError(f"Task {self.name}: Elastic cannot configure @dynamic. Give it to a @task called there.")
        review.check_shared_memory(self.definition)
        for message in review.warnings_for(self.definition):
            warnings.warn(f"Task {self.name}: {message}", ConfigWarning, stacklevel=_users_stack_level())

    @property
    def pod_template(self) -> PodTemplate:
        if self.explicit_template is not None:
            return self.explicit_template
        return pod.complete(self.config, mount=not self.shared_memory)

    @pod_template.setter
    def pod_template(self, template: PodTemplate | None) -> None:
        self.explicit_template = template

    @property
    def leaves_nccl_variables_to_agent(self) -> bool:
        """A PyTorchJob is refused if the cluster's template or `--env` names one of them too."""
        return self.explicit_template is None and self.max_nodes > 1

    @property
    def definition(self) -> Definition:
        return Definition(
            name=self.name,
            function=self.task_function,
            config=self.config,
            explicit_template=self.explicit_template,
            shared_memory=self.shared_memory,
            resources=self.resources,
            environment=self.environment,
            secrets=getattr(self.security_context, "secrets", None) or [],
            has_outputs=bool(self.interface.outputs),
            enable_deck=self.enable_deck,
        )

    @property
    def task_resolver(self) -> TaskResolverMixin:
        resolver = super().task_resolver
        # A workflow knows the tasks that are defined in its body by their resolver.
        return resolver if isinstance(resolver, WorkflowBase) else ElasticResolver(resolver, self.config)

    def get_k8s_pod(self, settings: SerializationSettings) -> K8sPod:
        view = copy.copy(self)
        template = self.pod_template
        if self.leaves_nccl_variables_to_agent:
            template = pod.complete(self.config, mount=not self.shared_memory, nccl=False)
        view.pod_template = pod.yield_nccl_variables(template, {**(settings.env or {}), **self.environment})
        k8s_pod = PythonFunctionTask.get_k8s_pod(view, settings)
        for container in k8s_pod.pod_spec["containers"]:
            if container["name"] == view.pod_template.primary_container_name and container.get("env"):
                container["env"] = variables.without_repeats(container["env"])
        return k8s_pod

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any] | None:
        if self.max_nodes == 1:
            return super().get_custom(settings)
        config = self.config
        is_replaced = replaces_pods(self.min_nodes, self.max_nodes, config._budget)
        # The wire format has no room for "auto" or "gpu". The pod works those out for itself.
        gpus = self.definition.requested_gpus
        workers = config.nproc_per_node if isinstance(config.nproc_per_node, int) else gpus or 1
        job = pytorch_pb2.DistributedPyTorchTrainingTask(
            worker_replicas=pytorch_pb2.DistributedPyTorchTrainingReplicaSpec(
                replicas=self.max_nodes,
                restart_policy=common_pb2.RESTART_POLICY_ON_FAILURE if is_replaced else None,
            ),
            elastic_config=pytorch_pb2.ElasticConfig(
                rdzv_backend="c10d",
                min_replicas=self.min_nodes,
                max_replicas=self.max_nodes,
                nproc_per_node=workers,
                max_restarts=config.max_restarts,
            ),
            run_policy=self._run_policy(is_replaced),
        )
        return MessageToDict(job)

    def _run_policy(self, is_replaced: bool) -> common_pb2.RunPolicy:
        policy = self.config.run_policy or RunPolicy()
        backoff_limit = policy.backoff_limit
        if is_replaced and backoff_limit is None:
            backoff_limit = safe_backoff_limit(self.max_nodes, self.config._budget)
        elif is_replaced and backoff_limit == 0:
            # Flyte drops 0, which would leave no limit at all. To the operator, 1 means the same as 0.
            backoff_limit = 1
        return common_pb2.RunPolicy(
            # Otherwise a pod that has not started yet would hold its GPUs for good after the job's end.
            clean_pod_policy=(policy.clean_pod_policy or CleanPodPolicy.RUNNING).value,
            ttl_seconds_after_finished=policy.ttl_seconds_after_finished,
            active_deadline_seconds=policy.active_deadline_seconds,
            backoff_limit=backoff_limit,
        )

    def __call__(self, *args: object, **kwargs: object) -> Any:
        promise = super().__call__(*args, **kwargs)
        compiling = FlyteContextManager.current_context().compilation_state
        if compiling and compiling.nodes and compiling.nodes[-1].flyte_entity is self:
            # flytekit never shows a task its overrides, so the node's own method is the one place to see them.
            node = compiling.nodes[-1]
            node.with_overrides = functools.partial(self._override, node)
        return promise

    def _override(self, node: Node, *args: Any, **kwargs: Any) -> Node:
        if kwargs.get("pod_template") is not None:
            kwargs["pod_template"] = pod.yield_nccl_variables(kwargs["pod_template"], self.environment)
        Node.with_overrides(node, *args, **kwargs)
        if shared_memory := kwargs.get("shared_memory") or self.shared_memory:
            review.check_single_mount(self.name, _flytekit.template_override(node) or self.pod_template, shared_memory)
        return node

    def pre_execute(self, user_params: ExecutionParameters | None) -> ExecutionParameters | None:
        # For a task that was registered with another resolver. The inputs are converted next.
        ResultGuard.of(FlyteContextManager.current_context(), self.config)
        return user_params

    def execute(self, **kwargs: Any) -> Any:
        return run.run(self.definition, kwargs)


def _users_stack_level() -> int:
    """flytekit is one frame deeper for `task(function, ...)` than for `@task(...)`."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if not name.startswith("flytekit")), 1)


TaskPlugins.register_pythontask_plugin(Elastic, ElasticTask)
