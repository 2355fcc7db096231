"""The operator, the kubelet, and what `pyflyte-execute` does round our code in each container."""

import asyncio
import functools
import itertools
import random

from flytekit import task

from flytekitplugins.torchelastic import Elastic
from flytekitplugins.torchelastic.agent.agent import Agent
from flytekitplugins.torchelastic.controller import failure_policy
from flytekitplugins.torchelastic.core.concurrency import Shutdown
from flytekitplugins.torchelastic.errors import BlobStoreError
from flytekitplugins.torchelastic.node import Leaving, Node
from flytekitplugins.torchelastic.protocol.records.failures import Failure, FailureKind
from flytekitplugins.torchelastic.protocol.records.nodes import NodeInfo
from flytekitplugins.torchelastic.protocol.settings import Settings
from flytekitplugins.torchelastic.rehearsal.cluster import rules
from flytekitplugins.torchelastic.spec.values import RENDEZVOUS_DEFAULTS

from . import workers
from .audit import Audit
from .blobs import Bucket
from .clock import Process, Timeline
from .copies import Copies
from .network import Interface, Wires
from .saving import Workload

GRACE = 30


def train() -> None:
    pass


@functools.cache
def registered_rules(low, high, max_restarts, max_preemptions):
    """Returns the operator's rules for the job, from what a real task with this config registers."""
    config = Elastic(f"{low}:{high}", max_restarts=max_restarts, max_preemptions=max_preemptions)
    return rules.Rules(task(train, config).get_custom(None))


class Pod:
    """One pod, whose container runs a real `Node` in a new `Process` at each of its starts."""

    def __init__(self, cluster, index):
        self.cluster, self.index, self.name = cluster, index, f"job-worker-{index}"
        self.address = f"10.0.0.{next(cluster.numbers)}"
        self.code, self.deleted, self.restarts, self.process = None, False, 0, None
        self.machine = cluster.machines.get(index, "")
        cluster.everyone.append(self)
        cluster.timeline.after(cluster.chance.uniform(0, 30), cluster.wires.names.update, {self.name: self.address})
        self._start()

    def _start(self):
        cluster = self.cluster
        self.code, self.shutdown, self.launcher, self.is_listening = None, Shutdown(), None, False
        self.process = Process(cluster.timeline, cluster.chance.uniform(1, 1e6))
        self.interface = Interface(cluster.wires, self.process, self.address)
        self.process.create_task(self._main(self.process))

    async def _main(self, process):
        try:
            await self._execute()
            code = 0
        except Leaving:
            if process is self.process and not process.is_dead:
                self.cluster.audit.note_leaving(self.launcher.copies)
            code = 143
        except BlobStoreError:
            code = 1
        except Exception as error:
            self.cluster.timeline.errors.append(error)
            raise
        self.end(code, process)

    async def _execute(self):
        cluster, info = (
            self.cluster,
            NodeInfo(self.name, self.cluster.workers, machine=self.machine, pod_id=self.address),
        )
        await asyncio.sleep(cluster.chance.uniform(1, 3))
        copies = Copies(cluster.audit, self.name, cluster.workload, self.process)
        launcher = self.launcher = workers.Launcher(cluster, info, copies)
        if self.index in cluster.broken:
            launcher = Failure(FailureKind.BAD_START, f"{self.name}: ImportError", node=self.name)
        if crash_loop := failure_policy.crash_loop(self.name, self.restarts, cluster.settings):
            launcher = crash_loop
        elif self.index in cluster.crashing:
            cluster.timeline.after(8, self.end, 137, self.process)
        node = Node(
            cluster.settings,
            [Agent(f"agent{next(cluster.numbers)}", info, launcher, cluster.settings, self.process, self.shutdown)],
            [self.address, self.name],
            cluster.bucket,
            cluster.prefix,
            cluster.checkpoints,
            lambda: workers.Services(cluster.training, cluster.audit, cluster.earlier),
            self.interface,
            self.process,
            self.shutdown,
            self.restarts,
            f"token of {self.address}",
        )
        self.is_listening = True
        if state := await node.run():
            files = self._result(state.history)
            cluster.unstored_at_result += cluster.audit.unstored_on(self.launcher.copies)
            await self._unguarded(cluster.chance.choice([0.1, 1, 20]))
            await node.store(files)
            await self._unguarded(cluster.deck_seconds)
        await node.close()

    async def _unguarded(self, seconds):
        """Passes the time of flytekit's own work, during which SIGTERM ends the process."""
        self.is_listening = False
        await asyncio.sleep(seconds)
        self.is_listening = True

    def _result(self, history):
        if not history.succeeded:
            return {"error.pb": f"{history.cause.kind.value}: {history.cause.summary}".encode()}
        group = self.launcher.group
        assert 0 in group.returned, "rank 0's value is not on this node"
        return {"outputs.pb": group.round.id.encode()}

    @property
    def is_running(self):
        return not self.process.is_dead

    def end(self, code, process=None, is_noticed=True):
        cluster = self.cluster
        if not self.is_running or process not in (None, self.process):
            return
        self.code = code
        self.process.kill()
        self.interface.close()
        if self.launcher and code == 137:
            self.launcher.copies.killed_at = cluster.timeline.now
        if self.launcher and self.launcher.group:
            self.launcher.group.end(is_noticed)
        cluster.exits.append((cluster.timeline.now, self.name, code, cluster.result_files()))
        if not is_noticed:
            return
        cluster.reconcile()
        if self.deleted:
            self._vanish()
        elif code and cluster.rules.replaces:
            cluster.timeline.after(rules.restart_delay(self.restarts), self._restart)

    def _restart(self):
        if not self.deleted:
            self.restarts += 1
            self._start()
            self.cluster.reconcile()

    def delete(self, grace=GRACE, replaced_after=2):
        if self.deleted:
            return
        self.deleted, self._replaced_after, process = True, replaced_after, self.process
        self.cluster.reconcile()
        if not self.is_running:
            self._vanish()
        elif grace:
            process.call_soon(self._take_sigterm)
        self.cluster.timeline.after(grace, self.end, 137, process)

    def _take_sigterm(self):
        self.shutdown.is_requested = True
        self.shutdown.notify()
        if not self.is_listening:
            self.end(143)

    def _vanish(self):
        cluster = self.cluster
        cluster.timeline.after(1, cluster.wires.cut.update, [self.address])
        if cluster.pods.get(self.index) is self:
            del cluster.pods[self.index]
            if cluster.rules.replaces and self._replaced_after is not None:
                cluster.timeline.after(self._replaced_after, cluster.create, self.index)

    def abandon(self, replaced_after):
        """Kubernetes gives up on a pod whose machine is out of reach, though it may still run there."""
        if not self.deleted:
            self.deleted, self._replaced_after = True, replaced_after
            self.cluster.reconcile()
        self._vanish()


class World:
    """What the attempts at a task share."""

    def __init__(self, seed, most_events, latency, is_atomic):
        random.seed(seed)
        self.chance, self.timeline = random.Random(seed), Timeline(most_events)
        self.bucket = Bucket(self.timeline, self.chance, latency, is_atomic)


class Cluster:
    """One attempt at the task, with the operator that makes and deletes its pods. Its rounds are named after it."""

    def __init__(self, world, name, low, high, max_restarts, seconds, earlier=None, workers_each=2, **timeouts):
        self.chance, self.timeline, self.bucket = world.chance, world.timeline, world.bucket
        self.prefix, self.checkpoints, self.earlier = f"outputs/{name}", f"raw/{name}", earlier
        self.job_state_log = f"{self.prefix}/_elastic/log"
        self.wires, self.numbers = Wires(self.timeline), itertools.count(1)
        self.training, self.workers = workers.Training(self.timeline, self.chance, seconds, name), workers_each
        self.audit = Audit(self.bucket, self.timeline, self.chance, self.checkpoints)
        self.rules = registered_rules(low, high, max_restarts, timeouts.get("max_preemptions"))
        timeouts = RENDEZVOUS_DEFAULTS | timeouts
        self.settings = Settings(low, high, max_restarts, in_pod=True, endpoint=("job-worker-0", 23456), **timeouts)
        self.pods, self.everyone, self.exits, self.broken, self.crashing = {}, [], [], set(), set()
        self.machines = {}
        self.deck_seconds, self.workload, self.unstored_at_result = 0.2, Workload(), []
        self.condition, self.ended_at, self.result, self.is_suspended = None, None, None, False

    def create(self, index):
        if index not in self.pods and not self.condition and not self.is_suspended:
            self.pods[index] = Pod(self, index)

    def result_files(self):
        return {
            name: data
            for name in ("outputs.pb", "error.pb")
            if (data := self.bucket.objects.get(f"{self.prefix}/{name}"))
        }

    def reconcile(self):
        pods = list(self.pods.values())
        if self.condition or self.is_suspended or not (condition := self.rules.condition(pods)):
            return
        self.condition, self.ended_at, self.result = condition, self.timeline.now, self.result_files()
        for pod in pods if self.rules.deletes_running_pods(condition) else ():
            # A pod whose container is about to restart still counts as running.
            if pod.code is None or (pod.code and self.rules.replaces):
                self.timeline.after(1, pod.delete)

    def suspend(self, seconds):
        self.is_suspended = True
        for place, pod in enumerate(self.chance.sample(list(self.pods.values()), len(self.pods))):
            self.timeline.after(0.3 * place, pod.delete)
        self.timeline.after(seconds, self._resume)

    def _resume(self):
        self.is_suspended = False
        for index in range(self.settings.max_nodes):
            self.timeline.after(self.chance.uniform(0, 10), self.create, index)

    def run(self, limit):
        """Runs to a minute after the job's end, or to the limit."""
        self.timeline.run(lambda: limit if self.ended_at is None else self.ended_at + 60)

    def abort(self, is_told):
        """Flyte gives the attempt up. A pod that is not told, as its machine is out of reach, trains on for a while."""
        self.is_suspended = True
        for pod in list(self.pods.values()):
            self.timeline.after(0 if is_told else 40, pod.delete)

    def close(self):
        """Leaves no coroutine for the garbage collector. One that waits as it unwinds is cancelled again."""
        pods = self.everyone + (self.earlier.everyone if self.earlier else [])
        while any(pod.process.has_tasks for pod in pods):
            for pod in pods:
                pod.process.kill()
            self.timeline.run(lambda: self.timeline.now)
