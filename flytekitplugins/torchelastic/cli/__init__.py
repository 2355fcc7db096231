"""The `flyte-elastic` command."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import click
from flytekit import ImageSpec

from ..core.log import log
from ..core.text import one_line
from ..doctor import examine_here, table
from ..spec import manifest, pod
from ..task import ElasticTask
from . import checkpoints

_PACKAGE = "flytekitplugins-torchelastic"


@click.group()
def main() -> None:
    """Tools for PyTorch elastic training on Flyte."""


main.add_command(checkpoints.checkpoints)
main.add_command(checkpoints.export)


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def doctor(as_json: bool) -> None:
    """Check this machine, and run a real all-reduce. Exits 1 if a check fails."""
    log.setLevel(logging.ERROR)
    with _stdout_to_stderr():
        node = examine_here()
    checks = [{"name": check.name, "status": check.status, "detail": check.detail} for check in node.checks]
    report = {"ok": not node.failed, "node": node.name, "versions": node.versions, "checks": checks}
    click.echo(json.dumps(report, indent=2) if as_json else table(node))
    sys.exit(1 if node.failed else 0)


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("task")
@click.option("--image", help="The image of a task that names none, as with pyflyte.")
def render(file: Path, task: str, image: str | None) -> None:
    """Print the Pod or PyTorchJob that Flyte would make of TASK in FILE. Needs no cluster, and builds no image."""
    with _stdout_to_stderr():
        tasks = {name: each for name, each in vars(_load(file)).items() if isinstance(each, ElasticTask)}
        found = tasks.get(task) or next((each for each in tasks.values() if each.name == task), None)
        if found is None:
            others = f"It has: {', '.join(tasks)}." if tasks else "None of its tasks has this plugin's Elastic config."
            raise click.ClickException(f"{file} has no elastic task named {task!r}. {others}")
        try:
            text = manifest.to_yaml(manifest.build(manifest.registered(found, image)), _notes(found))
        except (ValueError, AssertionError) as error:
            raise click.ClickException(f"{task} cannot be registered: {one_line(error)}") from error
    for image_spec in filter(_lacks_plugin, manifest.image_specs(found)):
        click.echo(
            f"Warning: the ImageSpec {image_spec.name!r} does not list {_PACKAGE}, which each pod imports. "
            "Add it to packages=, unless the base image has it.",
            err=True,
        )
    click.echo(text, nl=False)


def _lacks_plugin(image: ImageSpec) -> bool:
    requirements = Path(image.requirements or "")
    listed = [
        *(image.packages or []),
        *(image.commands or []),
        requirements.read_text() if requirements.is_file() else "",
    ]
    is_in_base = isinstance(image.base_image, ImageSpec) and not _lacks_plugin(image.base_image)
    return not is_in_base and not any("torchelastic" in each.lower() for each in listed)


def _notes(task: ElasticTask) -> list[str]:
    value = pod.nccl_value(task.environment) or pod.nccl_default(task.config)
    if not task.leaves_nccl_variables_to_agent or value is None:
        return []
    names = " and ".join(pod.NCCL_VARIABLES)
    return [f"Each pod's agent sets {names} for its workers,", f"to {value!r} unless the pod has a value for either."]


def _load(file: Path) -> ModuleType:
    """Imports a file under the name that pyflyte would give it."""
    if not file.is_file() or file.suffix != ".py":
        raise click.ClickException(f"{file} is not a Python file. For example: flyte-elastic render train.py train")
    path = file.resolve().with_suffix("")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0] = [str(root), os.getcwd()]
    try:
        return importlib.import_module(".".join(path.relative_to(root).parts))
    except (Exception, SystemExit) as error:
        raise click.ClickException(f"{file} cannot be imported: {one_line(error)}") from error


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What the user's module, flytekit or a native library prints must not end up in the YAML or JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
