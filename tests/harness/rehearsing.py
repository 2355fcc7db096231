"""Runs `flyte-elastic rehearse` in a fork of this process, which spares it the imports."""

import json
import os
import re
import signal
import sys
from pathlib import Path

from flytekitplugins.torchelastic.rehearsal.cluster.forked import ForkedCommand

from .flyte import MODULE_PREFIX, ROOT, wait_until


class Rehearsing:
    def __init__(self, folder, *words, file="train.py", task="train"):
        self._folder = Path(folder)
        self._log = self._folder / "rehearse.log"
        self._log.unlink(missing_ok=True)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = ["flyte-elastic", "rehearse", str(file), task, *map(str, words)]
        self.process = ForkedCommand(command, os.environ | {"PYTHONPATH": path}, self._folder, self._log, _enter)

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def logs(self):
        return Path(re.search(r"The runs' logs are in (.*)", self.output)[1])

    @property
    def verdicts(self):
        """They are what `--json` has printed, by fault."""
        assert "[\n  {" in self.output, self.output
        return {each["fault"]: each for each in json.loads(self.output[self.output.index("[\n  {") :])}

    def finish(self, timeout=600):
        try:
            wait_until(lambda: self.process.poll() is not None, "the rehearsal's end", timeout)
        finally:
            if self.process.poll() is None:
                os.kill(self.process.pid, signal.SIGTERM)
            self.code = self.process.wait()
        return self


def _enter():
    for name in [name for name in sys.modules if name.startswith((MODULE_PREFIX, "examples"))]:
        del sys.modules[name]


def rehearse(folder, source, *words):
    Path(folder, "train.py").write_text(source)
    return Rehearsing(folder, "--json", *words).finish()
