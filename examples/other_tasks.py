"""The same shared memory and NCCL settings for tasks that are not elastic.

Needs flytekitplugins-kfmpi to register, and Horovod in the image to run.
"""

from flytekit import task

from flytekitplugins import kfmpi, kfpytorch
from flytekitplugins.torchelastic import Elastic

template = Elastic(dshm_size_limit="16Gi").pod_template()


# Left on, increase_shared_mem would make the stock plugin add a mount of its own.
@task(
    task_config=kfpytorch.PyTorch(worker=kfpytorch.Worker(replicas=2), increase_shared_mem=False), pod_template=template
)
def master_and_workers() -> int:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return dist.get_world_size()


@task(
    task_config=kfmpi.MPIJob(launcher=kfmpi.Launcher(replicas=1), worker=kfmpi.Worker(replicas=2)),
    pod_template=template,
)
def horovod() -> int:
    import horovod.torch as hvd

    hvd.init()
    return hvd.size()
