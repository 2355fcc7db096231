"""The config that `with_overrides` gives to a call of a task in a local run.

There flytekit runs a task when it is called, before any override is known. So the calls of a workflow's body are noted
as it is compiled, and a local run follows those notes.
"""

from __future__ import annotations

import contextlib
import inspect
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from flytekit import FlyteContextManager
from flytekit.core.node import Node
from flytekit.core.workflow import PythonFunctionWorkflow

_COMPILE, _EXECUTE = (inspect.unwrap(getattr(PythonFunctionWorkflow, name)).__code__ for name in ("compile", "execute"))
_nodes: weakref.WeakKeyDictionary[Any, list[Node]] = weakref.WeakKeyDictionary()
_runs: dict[FrameType, tuple[int, list[Node] | None]] = {}
"""For each body that is running: how many calls it has made, and its nodes."""


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def note(node: Node) -> None:
    if frame := next((each for each in _frames() if each.f_code is _COMPILE), None):
        _nodes.setdefault(frame.f_locals["self"], []).append(node)


def _compiled(workflow: Any, inputs: dict[str, Any]) -> list[Node]:
    """A dynamic workflow's nodes depend on its inputs, and flytekit compiles it only on a cluster."""
    twin = PythonFunctionWorkflow(workflow.function, workflow.workflow_metadata, workflow.workflow_metadata_defaults)
    # Its body may do what only a local run allows. The overrides that are missed so are refused.
    with contextlib.suppress(Exception):
        twin.compile(**inputs)
    return _nodes.get(twin, [])


def next_node() -> Node | None:
    """That of the call that the running workflow makes now."""
    frames, state = list(_frames()), FlyteContextManager.current_context().execution_state
    for ended in _runs.keys() - set(frames):
        del _runs[ended]
    depth = next((place for place, each in enumerate(frames) if each.f_code is _EXECUTE), None)
    if depth is None or not (state and state.is_local_execution()):
        return None
    body = frames[depth]
    calls, nodes = _runs.get(body, (0, _nodes.get(body.f_locals["self"])))
    # Compiling runs the body a second time, so only where the code has such an override.
    if nodes is None and any(_has_override(each.f_code) for each in frames[:depth]):
        nodes = _compiled(body.f_locals["self"], body.f_locals["kwargs"])
    _runs[body] = calls + 1, nodes
    return nodes[calls] if nodes and calls < len(nodes) else None


def _has_override(code: Any) -> bool:
    return "with_overrides" in code.co_names and "'task_config'" in repr(code.co_consts)
