"""Flyte's part: registering a task, the command that it gives a pod, and its reading of what the pod left."""

import importlib.util
import os
import sys
import textwrap
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from flyteidl.core import errors_pb2, literals_pb2
from flytekit import FlyteContextManager
from flytekit.configuration import Image, ImageConfig, SerializationSettings
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import LiteralMap
from flytekit.tools.translator import get_serializable

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
OURS, STOCK = "flytekitplugins.torchelastic", "flytekitplugins.kfpytorch"
MODULE_PREFIX = "flow_"
FORKED = {"start_method": "fork"}
PREAMBLE = """\
import os, signal, sys, time
from pathlib import Path
import flytekit
from flytekit import Resources, task, workflow
from {plugin} import Elastic
"""


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def register(entity, **settings):
    image = Image(name="default", fqn="example/image", tag="1")
    settings = SerializationSettings(ImageConfig(image, [image]), "project", "domain", "v1", **settings)
    return get_serializable(OrderedDict(), settings, entity).template


def define(folder, source, plugin=OURS):
    """Writes a module and imports it."""
    name = MODULE_PREFIX + uuid.uuid4().hex[:8]
    file = Path(folder) / f"{name}.py"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(PREAMBLE.format(plugin=plugin) + textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass
class Result:
    outputs: dict | None = None
    error: str | None = None
    retryable: bool = False


class Attempt:
    """One attempt at a task, with its prefixes under `folder`."""

    def __init__(self, folder, task, inputs=None, number=0, previous=None, raw=None):
        """Of a map task, it is the attempt at the first item."""
        self.task, self.number, self.previous = getattr(task, "python_function_task", task), number, previous
        self.folder, self.template = Path(folder), register(task)
        self.prefix = self.folder / "data" / str(number)
        self.prefix.mkdir(parents=True, exist_ok=True)
        self.raw = f"{raw or self.folder}/raw-{number}"
        self.checkpoints = f"{self.raw}/_flytecheckpoints"
        context, types = FlyteContextManager.current_context(), task.python_interface.inputs
        literals = {
            name: TypeEngine.to_literal(context, value, types[name], task.interface.inputs[name].type)
            for name, value in (inputs or {}).items()
        }
        self.inputs = self.folder / "inputs.pb"
        self.inputs.write_bytes(LiteralMap(literals).to_flyte_idl().SerializeToString())

    def fill(self, arguments):
        values = {
            "{{.input}}": self.inputs,
            "{{.outputPrefix}}": self.prefix,
            "{{.rawOutputDataPrefix}}": self.raw,
            "{{.checkpointOutputPrefix}}": self.checkpoints,
            "{{.prevCheckpointPrefix}}": self.previous.checkpoints if self.previous else '""',
        }
        return [str(values.get(argument, argument)) for argument in arguments]

    @property
    def command(self):
        return self.fill(self.template.k8s_pod.pod_spec["containers"][0]["args"])

    @property
    def environment(self):
        (self.folder / "tmp").mkdir(exist_ok=True)
        variables = self.template.k8s_pod.pod_spec["containers"][0].get("env", [])
        module = Path(sys.modules[self.task.task_function.__module__].__file__)
        return {
            **os.environ,
            **{variable["name"]: variable["value"] for variable in variables},
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": ":".join(filter(None, [str(module.parent), str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self.folder / "tmp"),
            "FLYTE_INTERNAL_EXECUTION_ID": "run1",
            "FLYTE_INTERNAL_EXECUTION_PROJECT": "project",
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": "domain",
            "FLYTE_INTERNAL_TASK_NAME": self.task.name,
            "FLYTE_ATTEMPT_NUMBER": str(self.number),
        }

    @property
    def result_files(self):
        return sorted(file.name for file in self.prefix.glob("*.pb"))

    def read(self):
        """`ValidateOutput` in flytepropeller, for a job that its operator calls Succeeded."""
        errors = [errors_pb2.ErrorDocument.FromString(file.read_bytes()).error for file in self.prefix.glob("error*")]
        if errors:
            first = min(errors, key=lambda error: error.timestamp.ToNanoseconds())
            return Result(error=first.message, retryable=first.kind == first.RECOVERABLE)
        if not self.task.interface.outputs:
            return Result({})
        if not (self.prefix / "outputs.pb").exists():
            return Result(error="OutputsNotFound", retryable=True)
        literals = LiteralMap.from_flyte_idl(
            literals_pb2.LiteralMap.FromString((self.prefix / "outputs.pb").read_bytes())
        )
        context = FlyteContextManager.current_context()
        return Result(TypeEngine.literal_map_to_kwargs(context, literals, self.task.python_interface.outputs))
