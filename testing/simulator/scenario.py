"""A job and its faults as data, which a test writes down or a seed gives."""

import contextlib
import logging
import random
from dataclasses import dataclass, field, replace
from unittest import mock

from flytekitplugins.torchelastic.controller.job_state import JobState
from flytekitplugins.torchelastic.core.log import log
from flytekitplugins.torchelastic.storage import checksums
from flytekitplugins.torchelastic.storage.numbered_log import NumberedLog

from .checks import check
from .cluster import Cluster, World
from .faults import DAMAGE, HARMFUL, HARMLESS, Fault, strike
from .saving import Workload

LIMIT = 6000
HANG_TIMEOUT = 20


@dataclass
class Scenario:
    """A job of `low` to `high` nodes that needs `seconds` of training. `run` plays it, and checks all rules."""

    low: int = 2
    high: int = 2
    max_restarts: int = 0
    faults: list[Fault] = field(default_factory=list)
    arrivals: dict[int, float | None] = field(default_factory=dict)
    """This says when each pod is made. It is at once for a pod that is not named, and never for None."""
    seconds: float = 40
    seed: int = 0
    options: dict = field(default_factory=dict)
    """These are further arguments of `Cluster`, most of which are `Settings`."""
    latency: float = 0.02
    is_atomic: bool = True
    earlier: str | None = None
    """If the last attempt still runs, this is "stopping" or "out of reach"."""
    wants_index_after: float | None = None
    """The ranks first use `current_context().checkpoint` so many seconds into a round, if they do."""
    may_delete: bool = True
    workload: Workload = field(default_factory=Workload)
    start_up: float = 0
    """So many seconds pass before a round's first call of `should_stop`."""
    has_handler: bool = False
    setup: float = 0
    """Each node's setup takes so many seconds."""
    machines: dict[int, str] = field(default_factory=dict)
    """This has the machine of each pod, where that is known."""

    @classmethod
    def seeded(cls, seed, kinds=None):
        """Returns the seed's scenario. Given `kinds`, it has only faults of those, and is otherwise plain."""
        chance = random.Random(seed)
        high = chance.choice([2, 2, 3, 4])
        low = chance.choice([high, chance.randint(1, high)])
        is_free = kinds is None
        kinds = kinds or chance.choice([HARMLESS, HARMFUL, HARMLESS + HARMFUL])
        faults = [
            Fault(chance.uniform(0, 50), chance.choice(kinds), chance.randrange(high), chance.choice([2, 20, 45]))
            for _ in range(chance.randint(1, 4))
        ]
        for place, fault in enumerate(faults):
            if fault.kind.startswith("short"):
                # These are kept apart, since two in a row would be one long one.
                fault.at, fault.seconds = 18 * place + chance.uniform(0, 3), chance.uniform(1, 14)
            elif fault.kind in ("kill", "preempt", "lose machine") and chance.random() < 0.15:
                fault.seconds = None
            elif fault.kind in ("import fails", "crash loop") and chance.random() < 0.5:
                fault.at, fault.seconds = chance.choice([0, fault.at]), None
        arrivals = {index: chance.choice([0, 0, 0, 5, 40]) for index in range(high)}
        latency, options = chance.choice([0.02, 0.02, 0.3, 1]), {"join_timeout": 150}
        options["max_preemptions"] = [None, None, 0, 3][seed % 4]
        max_restarts, seconds = chance.choice([0, 1, 3, 3]), chance.choice([15, 30])
        scenario = cls(low, high, max_restarts, faults, arrivals, seconds, seed, options, latency)
        if is_free:
            scenario._vary(chance)
        return scenario

    def _vary(self, chance):
        self.is_atomic = chance.random() < 0.7
        self.earlier = chance.choice([None] * 6 + ["stopping", "out of reach"])
        self.wants_index_after = chance.choice([None, 0, 8])
        for kind in ("hang", "failed upload", "failed upload"):
            if chance.random() < 0.2:
                self.faults.append(Fault(chance.uniform(5, 40), kind, chance.randrange(self.high)))
        self.may_delete = chance.random() < 0.9
        if chance.random() < 0.4:
            self.faults += [Fault(moment, "expiry") for moment in range(5, 120, chance.choice([3, 11]))]
        if chance.random() < 0.4:
            # Damage mostly comes just before another fault, as it matters only to a process that has yet to read.
            moment = chance.choice([chance.uniform(0, 60), max(0, self.faults[0].at - 0.01), self.faults[0].at + 1])
            self.faults.append(Fault(moment, chance.choice(DAMAGE)))
        self.options["upload_interval"] = chance.choice([None, None, 0, 12, 1000])
        self.workload = Workload(
            is_sharded=chance.random() < 0.5,
            is_varied=chance.random() < 0.3,
            are_peers_blocked=chance.random() < 0.15,
            upload_seconds=chance.choice([(0.1, 0.1, 2), (0.1, 4, 14)]),
        )
        if self.low < self.high and chance.random() < 0.4:
            larger = [count for count in range(self.low + 1, self.high + 1) if chance.random() < 0.4]
            self.options["node_counts"] = (self.low, *larger)
        if self.low < self.high and chance.random() < 0.3:
            self.faults.append(Fault(chance.uniform(5, 45), "evaluation", seconds=80))
        if chance.random() < 0.3:
            self.start_up, self.has_handler = chance.choice([1, 10]), chance.random() < 0.5
        self.setup = chance.choice([0, 0, 0, 4, 25])
        copy_seconds = chance.choice([(0.2,), (4,), (2, 7, 12)])
        self.workload = replace(self.workload, copy_seconds=copy_seconds, has_room=chance.random() < 0.9)
        if self.options["upload_interval"] is not None and chance.random() < 0.4:
            self._lose_nodes_amid_copies(chance)
        if chance.random() < 0.15:
            self.faults.append(Fault(chance.uniform(5, 25), "bad gpu", chance.randrange(self.high)))
            self.max_restarts += chance.choice([0, 3])

    def _lose_nodes_amid_copies(self, chance):
        """One node goes, and maybe a second: at once, or during the takeover or the next round's start."""
        if chance.random() < 0.6:
            # Other faults would mostly have ended the round before.
            self.faults, self.arrivals, self.earlier, self.setup = [], {}, None, 0
        self.workload = replace(self.workload, is_sharded=True)
        self.seconds, self.max_restarts = 40, self.max_restarts + 1
        moment = chance.uniform(22, 45)
        delays = [0, chance.choice([0, 0.1, 1, 4])][: chance.randint(1, 2)]
        for node, delay in zip(chance.sample(range(self.high), 2), delays, strict=False):
            self.faults.append(Fault(moment + delay, chance.choice(["kill", "kill", "crash", "preempt"]), node))

    def start(self):
        world = World(self.seed, 200_000 * self.high, self.latency, self.is_atomic)
        world.bucket.may_delete = self.may_delete
        earlier = self._run_earlier(world) if self.earlier else None
        options = {"hang_timeout": HANG_TIMEOUT} | self.options
        cluster = Cluster(world, "round", self.low, self.high, self.max_restarts, self.seconds, earlier, **options)
        cluster.workload, cluster.machines = self.workload, self.machines
        cluster.training.wants_index_after = self.wants_index_after
        cluster.training.start_up, cluster.training.has_handler = self.start_up, self.has_handler
        cluster.training.setup = self.setup
        for index in range(self.high):
            if (delay := self.arrivals.get(index, 0)) is not None:
                cluster.timeline.after(delay, cluster.create, index)
        for fault in self.faults:
            cluster.timeline.after(fault.at, strike, cluster, fault)
        return cluster

    def _run_earlier(self, world):
        """Runs an earlier attempt until Flyte gives it up, which is when the next attempt begins."""
        earlier, until = Cluster(world, "earlier", 2, 2, 0, 1000), world.chance.uniform(12, 30)
        earlier.create(0), earlier.create(1)
        world.timeline.after(until, earlier.abort, self.earlier == "stopping")
        earlier.run(until)
        return earlier

    def run(self):
        """Returns the cluster after the job's end, or raises AssertionError if any rule was broken."""
        level = log.level
        log.setLevel(logging.CRITICAL)
        cluster = self.start()
        try:
            with _watching_appends(cluster.bucket) as usurpers:
                cluster.run(LIMIT)
            assert not usurpers, f"a writer that had been replaced went on: {usurpers[0]}"
            cluster.history = history_of(cluster)
            check(self, cluster)
        finally:
            cluster.close()
            log.setLevel(level)
        return cluster


def history_of(cluster):
    entry = cluster.bucket.newest(cluster.job_state_log)
    return (JobState.from_json(entry) if entry else JobState()).history


@contextlib.contextmanager
def _watching_appends(bucket):
    """Gives the entries that counted, though another had had their number."""
    append, usurpers = NumberedLog._append_as, []

    async def watched(self, version, state):
        has_counted = await append(self, version, state)
        if has_counted and bucket.originals[self._entry(version)] != checksums.dump(state):
            usurpers.append(self._entry(version))
        return has_counted

    with mock.patch.object(NumberedLog, "_append_as", watched):
        yield usurpers
