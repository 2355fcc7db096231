"""Errors and warnings for arguments of `@task` and `with_overrides` that do not fit the config."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from flytekit import PodTemplate

from ..spec import pod, values
from .definition import Definition


def check_shared_memory(task: Definition) -> None:
    if not task.shared_memory:
        return
    if chosen := pod.chosen_dshm_values(task.config):
        raise ValueError(
            f"Task {task.name}: shared_memory={task.shared_memory!r} replaces the dshm volume, so {chosen} would be "
            "lost. Give only one of them. For example: Elastic(dshm_size_limit='16Gi')"
        )
    if task.explicit_template is not None:
        check_single_mount(task.name, task.explicit_template, task.shared_memory)


def check_single_mount(name: str, template: PodTemplate, shared_memory: object) -> None:
    if pod.mount_at(template, pod.SHM_PATH):
        raise ValueError(
            f"Task {name}: shared_memory={shared_memory!r} would mount {pod.SHM_PATH} a second time, which the "
            "backend refuses. Size the pod's own volume instead, for example with "
            "with_overrides(pod_template=Elastic(dshm_size_limit='16Gi').pod_template()), or mount none, with "
            "Elastic(increase_shared_mem=False)."
        )


def warnings_for(task: Definition) -> Iterator[str]:
    config = task.config
    if task.explicit_template is not None and (costs := list(_costs(task, task.explicit_template))):
        yield (
            f"its pod_template is registered as it is, so {'; '.join(costs)}. To add the config's settings to it, "
            "pass pod_template=config.pod_template(base); see Elastic.pod_template(base)."
        )
    if config.run_policy is not None and config.nnodes == 1:
        yield "run_policy has no effect with nnodes=1, a plain pod. Use @task(timeout=..., retries=...) there."
    if config.preload and config.start_method == "spawn":
        yield f"preload={config.preload!r} has no effect with start_method='spawn'."
    shm, memory = task.shm_memory_limit, _memory(task)
    # A size that does not parse is the backend's to refuse.
    with contextlib.suppress(ValueError):
        if shm and memory and values.size_in_bytes(shm) > values.size_in_bytes(memory):
            yield (
                f"shared memory of {shm} is more than the task's memory of {memory}, which it counts against. "
                "Raise the task's memory, lower dshm_size_limit, or use the disk with dshm_medium=''."
            )


def _memory(task: Definition) -> object:
    # Flyte sets the limit to the request where there is none.
    memory = task.resources.limits.mem or task.resources.requests.mem
    own = task.explicit_template and getattr(pod.primary(task.explicit_template), "resources", None)
    return memory or (own and {**(own.requests or {}), **(own.limits or {})}.get("memory"))


def _costs(task: Definition, template: PodTemplate) -> Iterator[str]:
    config = task.config
    names = [container.name for container in pod.containers(template)]
    if names and pod.primary(template) is None:
        yield f"none of its containers {names} has the primary name {template.primary_container_name!r}"
    if config.nnodes != 1 and template.primary_container_name != pod.JOB_CONTAINER and pod.JOB_CONTAINER in names:
        yield f"its container {pod.JOB_CONTAINER!r} has the name that a PyTorchJob gives to the primary one"
    mounted_elsewhere = task.shared_memory or getattr(template.pod_spec, "host_ipc", None)
    if config.increase_shared_mem and not mounted_elsewhere and not pod.mount_at(template, config.dshm_mount_path):
        yield f"it mounts no shared memory at {config.dshm_mount_path} (Kubernetes gives 64 MiB)"
    if (chosen := pod.chosen_dshm_values(config)) and not _has_configured_volume(task, template):
        yield f"{chosen} is not applied"


def _has_configured_volume(task: Definition, template: PodTemplate) -> bool:
    config = task.config
    volume = pod.empty_dir_at(template, config.dshm_mount_path)
    if volume is None or config.dshm_medium not in ("Memory", volume.medium or ""):
        return False
    if config.dshm_size_limit is None:
        return True
    with contextlib.suppress(ValueError):
        return values.size_in_bytes(volume.size_limit) == values.size_in_bytes(config.dshm_size_limit)
    return False
