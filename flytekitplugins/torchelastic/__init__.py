"""PyTorch elastic training on Flyte."""

from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy

from .config import Elastic
from .errors import ElasticError, RetryableError, WorkerError

__all__ = ["CleanPodPolicy", "Elastic", "ElasticError", "RetryableError", "RunPolicy", "WorkerError"]
