"""PyTorch elastic training on Flyte.

To use it, give a task the config `Elastic`, and loop over `Steps` in it. `__all__` has the public names, beside the
callbacks in `lightning.py` and `transformers.py`, and `doctor.check_nodes`.

Each pod is a *node*, whose *agent* runs one *worker* for each rank. One node also runs the *controller*, which decides
for the whole job. Each row below may import only the rows after it, and each package's docstring says where to start.

- `cli/` is the command `flyte-elastic`, and `lightning.py` and `transformers.py` are the callbacks. `pickled_names.py`
  keeps the old names in stored pickles importable.
- `steps.py` has `Steps`, and `trainers/` the callbacks' insides. `doctor.py` checks a machine, and `rehearsal/` runs a
  task under faults.
- `task.py` has the task class that flytekit knows.
- `api.py` has the functions that a task calls. `flyte/` registers a task, runs it, and gives Flyte its result.
- `config.py` has `Elastic`. `node.py` is a pod's main loop, which finds the controller or becomes it.
- `controller/` decides when workers start and stop, and `agent/` carries that out on one node.
- `worker/` runs in each rank's process. `ElasticSampler`, `ElasticLoader` and `run_script` are there too.
- `checkpoint/` writes, lists and loads checkpoints. `diagnosis/` says why a job has failed or hangs.
- `spec/` parses the config's values, and describes the pods to Kubernetes.
- `protocol/` has the records and messages that the controller, the agents and the workers share.
- `storage/` reads and writes the blob store.
- `core/` has small tools that know nothing of jobs.
- `errors.py` has the errors that a task raises.
"""

from flytekitplugins.kfpytorch import CleanPodPolicy, RunPolicy

# Fast registration ships only the modules that are imported, and in the pod they hide the image's copy of the package.
# So every module but the two callbacks' is imported here, and none of them imports torch until it is used.
from . import api, cli, doctor, pickled_names, task  # noqa: F401
from .api import get_checkpoint, list_checkpoints, report, save_checkpoint, setup_result, should_stop
from .checkpoint import found
from .checkpoint.handle import Checkpoint
from .config import Elastic
from .errors import ElasticError, RetryableError, WorkerError
from .flyte import checkpoint_type  # noqa: F401
from .steps import Steps
from .storage import _gcsfs
from .trainers.lightning import fit  # noqa: F401
from .trainers.transformers import interception  # noqa: F401
from .worker.loader import ElasticLoader
from .worker.sampler import ElasticSampler
from .worker.script import run_script

# In a pod, this comes before flytekit reads the inputs.
_gcsfs.make_fork_safe()
found.set_default_storage(api.current_storage)
pickled_names.register_old_modules()

__all__ = [
    "Checkpoint",
    "CleanPodPolicy",
    "Elastic",
    "ElasticError",
    "ElasticLoader",
    "ElasticSampler",
    "RetryableError",
    "RunPolicy",
    "Steps",
    "WorkerError",
    "get_checkpoint",
    "list_checkpoints",
    "report",
    "run_script",
    "save_checkpoint",
    "setup_result",
    "should_stop",
]
