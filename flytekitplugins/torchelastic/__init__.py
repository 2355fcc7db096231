"""PyTorch elastic training on Flyte."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["CleanPodPolicy", "Elastic", "ElasticError", "RetryableError", "RunPolicy", "WorkerError"]

if TYPE_CHECKING:
    from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy

    from .config import Elastic
    from .errors import ElasticError, RetryableError, WorkerError
else:

    def __getattr__(name: str) -> object:
        """Lazy, because every `import flytekit` comes through here to launch/head_start.py, and should pay nothing."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".errors" if name.endswith("Error") else ".config", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
