"""Training that needs all its ranks for some time, and what really happened in each of its rounds."""

import asyncio
import functools

from flytekitplugins.torchelastic.checkpoint.flytekit_api.index import Index
from flytekitplugins.torchelastic.controller.state import Prepared
from flytekitplugins.torchelastic.core.concurrency import Changes
from flytekitplugins.torchelastic.protocol.messages import Counted, FlytekitIndex, IndexWanted, Started, StopAt
from flytekitplugins.torchelastic.protocol.records.activity import Activity
from flytekitplugins.torchelastic.protocol.records.failures import Failure, FailureKind
from flytekitplugins.torchelastic.protocol.records.rounds import StartTimes

from .saving import SavingRanks

SAVE_EVERY = 5


class Training:
    """The task's work in one attempt, of which `left` seconds remain. Each save brings that down."""

    def __init__(self, timeline, chance, seconds, name):
        self.timeline, self.chance, self.left, self.name = timeline, chance, seconds, name
        self.rounds, self.always_fails, self.saves = {}, False, True
        self.wants_index_after, self.indexes_opened = None, 0
        self.start_up, self.has_handler = 0, False
        """A round first calls `should_stop` after `start_up` seconds. With a handler, it outlives a SIGTERM before."""
        self.setup = 0
        """A node's setup takes so many seconds."""
        self.bad_pods = set()

    def break_gpu(self, pod_id):
        """From now on, the pod's GPU ends each round that it is in."""
        self.bad_pods.add(pod_id)
        self.strike_bad_gpu()

    def strike_bad_gpu(self):
        """The other nodes get NCCL's errors, which may reach the controller first."""
        round_ = self._healthy_round()
        if round_ and (bad := [group for group in round_.groups if group.pod_id in self.bad_pods]):
            round_.had_bug = round_.is_broken = True
            for group in self.chance.sample(round_.groups, len(round_.groups)):
                group.fail(FailureKind.HARDWARE, "uncorrectable ECC error" if group is bad[0] else "")

    def evaluate(self, seconds):
        """The ranks of the latest round are healthy, and yet make no call of `should_stop` for so long."""
        if round_ := self._healthy_round():
            round_.evaluates_until = self.timeline.now + seconds

    def _healthy_round(self):
        round_ = next(reversed(self.rounds.values()), None)
        return round_ if round_ and round_.is_whole and not round_.is_broken and not round_.returned else None

    def hang(self):
        """All ranks of the latest round wait for ever, and none of them fails."""
        if (round_ := self._healthy_round()) and self.left > 0:
            round_.had_bug, round_.hung_at = True, self.timeline.now
            round_.break_up(is_noticed=False)

    def strike(self):
        """Some rank of the latest round meets a bug."""
        if round_ := self._healthy_round():
            round_.had_bug = True
            self.chance.choice(round_.groups).fail(FailureKind.EXCEPTION)
            round_.break_up()


class Round:
    """What really happened in one round, against which the controller's history is checked."""

    def __init__(self, training, round_id, ranks, prepared_at):
        self.id = round_id
        self.training, self.ranks, self.groups, self.returned = training, ranks, [], set()
        self.number, self.began, self.is_broken, self.had_bug = None, None, False, False
        self.hung_at, self.prepared_at = None, prepared_at
        self.calls_should_stop = training.chance.random() < 0.5
        self.evaluates_until, self.was_cut_short = 0, False

    @property
    def is_whole(self):
        return sum(len(group.ranks) for group in self.groups) == self.ranks

    def join(self, group):
        self.groups.append(group)
        if self.is_whole:
            self.began = self.training.timeline.now
            if self.training.always_fails:
                self.training.timeline.after(0.1, self.training.strike)
            if self.training.bad_pods:
                self.training.timeline.after(1, self.training.strike_bad_gpu)
            self._advance()

    def _advance(self):
        training = self.training

        def save():
            if (pause := self.evaluates_until - training.timeline.now) > 0:
                training.timeline.after(pause, save)
            elif not self.is_broken:
                training.left = min(training.left, left - SAVE_EVERY)
                for group in self.groups if training.saves else ():
                    training.timeline.after(training.chance.uniform(0, 0.15), group.save)
                self._advance()

        if (left := training.left) > 0:
            training.timeline.after(SAVE_EVERY, save)
        else:
            for group in self.groups:
                training.timeline.after(training.chance.choice([0.2, 0.2, 3]), group.finish)

    def break_up(self, is_noticed=True):
        self.is_broken = True
        for group in self.groups if is_noticed and self.training.left > 0 else ():
            self.training.timeline.after(self.training.chance.uniform(0, 0.05), group.fail, FailureKind.PEER)


class Group:
    """The `WorkerGroup` of one node in one round. Its ranks all save, fail and exit together."""

    def __init__(self, round_, node, ranks, saving):
        self.round, self.node, self.pod_id, self.ranks, self.saving = round_, node.name, node.pod_id, ranks, saving
        self.failures, self.returned, self.alive = [], [], True
        self._changes, self._is_stopping, self.calls = Changes(), False, 0
        self.index, self._timeline = None, round_.training.timeline
        self._first_call_at = self._timeline.now + round_.training.start_up
        self._is_dying, self._has_stopped = False, False

    running = property(lambda self: self.alive)

    @property
    def calls_should_stop(self):
        return self.round.calls_should_stop and self._timeline.now >= self._first_call_at

    def activity(self):
        if self.round.hung_at is None:
            return Activity(started=True, quiet_for=0)
        quiet_for = self.round.training.timeline.now - self.round.hung_at
        return Activity(started=True, quiet_for=quiet_for, waited_for=quiet_for)

    def progress(self):
        return None

    async def changed(self):
        await self._changes.wait()

    async def stack_dumps(self):
        return []

    def save(self):
        if self.alive:
            self.saving.save()

    def finish(self):
        if self.alive and self.saving.await_saves():
            self.round.training.timeline.after(0.5, self.finish)
        elif self.alive and not self._is_stopping:
            self.returned = list(self.ranks)
            self.round.returned.update(self.ranks)
            self.end(None)

    def fail(self, kind, device_report=""):
        if self.alive and not self._is_stopping:
            self.failures = [
                Failure(kind, f"raised {kind.value}", self.ranks[0], self.node, device_report=device_report)
            ]
            self.end(None)

    def terminate(self, may_save):
        self._is_stopping = True
        has_handler = self.round.calls_should_stop and self.round.training.has_handler
        if not (may_save and (self.calls_should_stop or has_handler)):
            self._is_dying = True
            self._exit_soon()
        return False

    def tell(self, message):
        match message:
            case StopAt(call):
                self.stop_at(call)
            case FlytekitIndex():
                self.index = message
            case _:
                self.saving.hear(message)

    def tell_of_first_step(self, relay):
        if self.alive:
            seconds = self.round.training.start_up
            relay(Started(StartTimes(function=seconds), seconds))

    def ask_for_index(self, relay):
        if self.alive:
            relay(IndexWanted())

    async def count_calls(self):
        self.calls = self.calls or self.round.training.chance.randrange(1, 9)
        return Counted(self.calls)

    def stop_at(self, call):
        assert call == 0 or call > self.calls, "a rank is past the call to stop at"
        if call and not self._is_dying:
            self._timeline.after(max(self._first_call_at, self.round.evaluates_until) - self._timeline.now, self._stop)
        elif self._is_stopping:
            self._exit_soon()

    def _stop(self):
        """`should_stop` turns true."""
        if not self.alive or self.round.hung_at is not None:
            return
        self._is_stopping = self._has_stopped = True
        self.failures = [Failure(FailureKind.STOPPED, "was told to stop by should_stop()", self.ranks[0], self.node)]
        self._changes.notify()
        if self.round.training.saves:
            self.save()
        self._exit_soon()

    def _exit_soon(self):
        training = self.round.training
        training.timeline.after(training.chance.choice([0.01, 0.01, 2, 100]), self.end, True)

    def end(self, is_noticed):
        if self.alive:
            self.alive = False
            if is_noticed is not None:
                self.round.break_up(is_noticed)
            self._changes.notify()

    async def kill(self):
        if self.alive and not (self._is_dying or self._has_stopped or self.round.is_broken):
            self.round.was_cut_short = True
        self.end(True)


class Launcher:
    """The `Launcher` of one process, which is ready after its imports and its setup.

    If it is wedged, its next start never ends.
    """

    compile_caches = None

    def __init__(self, cluster, node, copies):
        self._cluster, self._training, self._node = cluster, cluster.training, node
        self.node_start = StartTimes(imports=3, setup=cluster.training.setup)
        self.ready_at = cluster.timeline.now + self.node_start.total
        self.group, self.is_wedged, self.copies = None, False, copies

    @property
    def is_setting_up(self):
        return bool(self.node_start.setup) and self._training.timeline.now < self.ready_at

    async def prepare(self):
        await asyncio.sleep(self.ready_at - self._training.timeline.now)

    async def start(self, start, store_host, saves, relay):
        assert not (self.group and self.group.alive), "the last round's workers are still there"
        if self.is_wedged:
            self.is_wedged = False
            await asyncio.Future()
        await asyncio.sleep(0.02)
        round_ = self._training.rounds[start.round_id]
        round_.number = start.number
        ranks = range(start.first_rank, start.first_rank + self._node.workers)
        # A frozen agent relays nothing until it thaws.
        relay = functools.partial(self.copies.process.call_soon, relay)
        audit = self._cluster.audit
        saving = SavingRanks(self._cluster, self.copies, start.round_id, ranks, saves, relay)
        audit.begin_round(start.round_id, saving.settled, round_.prepared_at)
        self.group = Group(round_, self._node, ranks, saving)
        saves.expect_ranks(ranks, self.group.tell)
        if self._training.wants_index_after is not None:
            self._training.timeline.after(self._training.wants_index_after, self.group.ask_for_index, relay)
        if self._training.start_up and round_.calls_should_stop and 0 in ranks:
            self._training.timeline.after(self._training.start_up, self.group.tell_of_first_step, relay)
        round_.join(self.group)
        if round_.is_whole:
            audit.check_bases(saving.settled, [group.saving for group in round_.groups])
        if not saving.load():
            round_.had_bug = True
            self.group.fail(FailureKind.RECOVERABLE)
            round_.break_up()
        return self.group


class Services:
    """The `RoundServices` of one controller. It adds each round that is prepared to the training's."""

    def __init__(self, training, audit, earlier):
        self._training, self._audit, self._bucket, self._earlier = training, audit, audit.bucket, earlier

    async def earlier_attempts(self):
        # This is the first thing that is asked as a round is prepared.
        self._asked_at = self._training.timeline.now
        return [self._earlier.checkpoints] if self._earlier else []

    async def prepare(self, ranks):
        round_id = f"{self._training.name}-{len(self._training.rounds)}"
        self._training.rounds[round_id] = Round(self._training, round_id, ranks, self._asked_at)
        self._audit.prepare_round(round_id)
        return Prepared(round_id, 1)

    async def open_index(self, ranks, confirm):
        await confirm()
        await self._bucket.read("the index")
        self._training.indexes_opened += 1
        return Index(f"index-{self._training.indexes_opened}", ranks)

    async def rewrite_index(self):
        pass

    async def close(self, succeeded):
        pass
