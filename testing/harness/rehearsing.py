"""Runs `flyte-elastic rehearse` in a fork of this process, which spares it the imports."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from flytekitplugins.torchelastic.rehearsal.cluster.forked import ForkedCommand

from .flyte import ROOT, wait_until
from .modules import MODULE_PREFIX


class Rehearsing:
    """A running rehearsal. After `finish`, the folder `left` has all that it has left in its temporary folder."""

    def __init__(self, folder, *words, file="train.py", task="train", terminal=None):
        self._log = Path(terminal or Path(folder, "rehearse.log"))
        self._temporary = tempfile.mkdtemp()
        self.left = Path(folder, "left")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TMPDIR": self._temporary}
        command = ["flyte-elastic", "rehearse", str(file), task, *map(str, words)]
        self.process = ForkedCommand(command, environment, folder, self._log, _enter)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def verdicts(self):
        """Returns what `--json` has printed, by fault."""
        assert "[\n  {" in self.output, self.output
        return {verdict["fault"]: verdict for verdict in json.loads(self.output[self.output.index("[\n  {") :])}

    @property
    def summary(self):
        return {fault: found["verdict"] for fault, found in self.verdicts.items()}

    def finish(self, timeout=900):
        try:
            wait_until(lambda: self.process.poll() is not None, "the rehearsal's end", timeout)
        finally:
            if self.process.poll() is None:
                os.kill(self.process.pid, signal.SIGTERM)
            self.code = self.process.wait()
            shutil.move(self._temporary, self.left)
        return self


def _enter():
    for name in [name for name in sys.modules if name.startswith((MODULE_PREFIX, "examples"))]:
        del sys.modules[name]


def rehearse(folder, source, *words, task="train"):
    """Writes the source to train.py, rehearses its task with `--json`, and returns the finished `Rehearsing`."""
    Path(folder, "train.py").write_text(source)
    return Rehearsing(folder, "--json", *words, task=task).finish()


def sampled_for_ci(cases, every):
    """Returns named cases as a test's parameters. CI has time for one in `every`, and `make test-long` has the rest."""
    # The benchmarks use this module too, and need no pytest.
    import pytest

    return [
        pytest.param(case, id=name, marks=pytest.mark.long if number % every else pytest.mark.slow)
        for number, (name, case) in enumerate(cases.items())
    ]
