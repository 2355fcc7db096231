"""An image built by flytekit, with this plugin installed from a wheel or a git URL.

make wheel
REGISTRY=localhost:30000 pyflyte run --remote examples/image_spec.py world_size
"""

import importlib.metadata
import os

from flytekit import ImageSpec, Resources, task

from flytekitplugins.torchelastic import Elastic

VERSION = importlib.metadata.version("flytekitplugins-torchelastic")
WHEEL = f"dist/flytekitplugins_torchelastic-{VERSION}-py3-none-any.whl"
REGISTRY = os.environ.get("REGISTRY", "localhost:30000")

if git_url := os.environ.get("PLUGIN_GIT_URL"):
    requirement = f"flytekitplugins-torchelastic @ git+{git_url}"
    image = ImageSpec(name="torchelastic", registry=REGISTRY, apt_packages=["git"], packages=[requirement])
else:
    # Packages are installed before files are copied in, so the wheel is installed by a command.
    commands = [f"uv pip install /root/{WHEEL}"]
    image = ImageSpec(name="torchelastic", registry=REGISTRY, packages=["torch"], copy=[WHEEL], commands=commands)


@task(task_config=Elastic(nproc_per_node=2), container_image=image, requests=Resources(mem="2Gi"))
def world_size() -> int:
    return int(os.environ["WORLD_SIZE"])
