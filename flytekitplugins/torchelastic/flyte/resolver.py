"""Our first code in a pod. It guards the job's result, then has the task's own resolver import the user's module."""

from __future__ import annotations

import contextlib
from typing import Any

from flytekit import FlyteContextManager
from flytekit.configuration import SerializationSettings
from flytekit.core.python_auto_container import default_task_resolver
from flytekit.extend import TaskResolverMixin
from flytekit.tools.module_loader import load_object_from_module

from ..config import Elastic
from ..spec import values
from .result import ResultGuard


class ElasticResolver(TaskResolverMixin):
    """Its arguments hold enough of the config for a pod whose import fails to take part in the job."""

    def __init__(self, inner: TaskResolverMixin, config: Elastic) -> None:
        self._inner, self._config = inner, config

    @property
    def location(self) -> str:
        return f"{__name__}.resolver"

    def name(self) -> str:
        return type(self).__name__

    def loader_args(self, settings: SerializationSettings, t: Any) -> list[str]:
        config = self._config
        timeouts = ",".join(f"{key}={config.rdzv_configs[key]}" for key in values.RENDEZVOUS_DEFAULTS)
        budgets = f"{config.max_restarts},{config.max_preemptions}"
        own = ["nnodes", str(config.nnodes), "budgets", budgets, "timeouts", timeouts]
        return [*own, "resolver", self._inner.location, *self._inner.loader_args(settings, t)]

    def load_task(self, loader_args: list[str]) -> Any:
        _, nnodes, _, budgets, _, timeouts, _, inner, *arguments = loader_args
        rendezvous = values.rendezvous_text("timeouts", timeouts)
        restarts, preemptions = (int(each) if each.isdigit() else None for each in budgets.split(","))
        config = Elastic(nnodes, max_restarts=restarts or 0, max_preemptions=preemptions, rdzv_configs=rendezvous)
        guard = ResultGuard.of(FlyteContextManager.current_context(), config)
        with guard.importing() if guard else contextlib.nullcontext():
            return load_object_from_module(inner).load_task(loader_args=arguments)

    def get_all_tasks(self) -> list[Any]:
        return self._inner.get_all_tasks()


resolver = ElasticResolver(default_task_resolver, Elastic())
