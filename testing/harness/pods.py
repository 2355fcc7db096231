"""A job of real pods that hold their checkpoints in memory, for a test to strike."""

import json

from testing.programs import held

from . import operator
from .flyte import Attempt, wait_until

HOUR = 3600


class Pods(operator.Job):
    """A job of two or three pods that runs `held.train`, and uploads at most once an hour unless it has to."""

    def __init__(self, elastic, folder, sharded, stores=0, awaits_copy=False, **config):
        """`elastic` is the fixture of that name, and `config` has further arguments for `Elastic`."""
        # A job's end comes no sooner than three such intervals after a pod has gone.
        timeouts = {"last_call_timeout": 30, "keep_alive_interval": 1.5}
        config = {"nnodes": "2:3", "upload_interval": HOUR, "rdzv_configs": timeouts} | config
        work = elastic(held.train, task={"enable_deck": True}, **config)
        inputs = {"folder": str(folder), "sharded": sharded, "stores": stores, "awaits_copy": awaits_copy}
        super().__init__(Attempt(folder, work, inputs), forked=True)

    def resumed(self, number):
        """Waits until the round has made its saves. Returns its count of nodes, and the step that it began with."""
        file = self.attempt.folder / f"round-{number}-rank-0"
        return tuple(json.loads(wait_until(lambda: file.exists() and file.read_text(), f"round {number}")))

    def end(self):
        """Opens the gate of `gated_uploads`, tells the training to finish, and returns its last step."""
        (self.attempt.folder / "open").touch()
        (self.attempt.folder / "finish").touch()
        return self.finish().outputs["o0"]

    @property
    def logs(self):
        return "".join(map(self.log, range(self.replicas)))
