"""PyTorch elastic training on Flyte."""

from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy

# Fast registration ships only the modules that are imported, and in the pod they hide the image's copy of the package.
# So every module is imported here, and none of them imports torch until it is used.
from . import cli, doctor, task  # noqa: F401
from .config import Elastic
from .errors import ElasticError, RetryableError, WorkerError
from .worker.stopping import should_stop

__all__ = ["CleanPodPolicy", "Elastic", "ElasticError", "RetryableError", "RunPolicy", "WorkerError", "should_stop"]
