"""The controller's decisions: a pure function of its state, an event and the time."""

from __future__ import annotations

import copy
import itertools
import zlib
from dataclasses import replace
from logging import INFO, WARNING

from ..core import text
from ..diagnosis import failure, versions
from ..protocol import progress
from ..protocol.messages import (
    Counted,
    Heartbeat,
    Hello,
    MakeRoom,
    Message,
    Noticed,
    Reported,
    Resumed,
    RoundEnded,
    Stacks,
    Started,
    StartRound,
    Status,
    StopAt,
    StopReason,
    StopRound,
)
from ..protocol.records.checkpoints import Resume
from ..protocol.records.failures import Failure, FailureKind
from ..protocol.records.rounds import NodeLoss, NodeReport, RoundRecord
from . import failure_policy, growth_policy, hang_watch, scaling_policy
from . import state as events
from .state import Action, Disconnect, Event, Log, Member, Phase, Prepare, SaveHistory, Send, StallReport, State

# Beyond the grace period, an agent needs time to await the cause, to dump stacks, and for killed workers to die.
_STOP_MARGIN = 30.0
_FRUITLESS_LOSSES = 3
_PROGRESS_INTERVAL = 30.0
_MOST_WARNINGS = 20
_IN_ROUND = (Phase.PREPARING, Phase.RUNNING, Phase.STOPPING)


def step(state: State, event: Event, now: float, time: float) -> tuple[State, list[Action]]:
    """Returns the next state and what to do. `now` is monotonic. `time` is the wall clock's, and only for display."""
    change = _Step(state, now, time)
    change.take(event)
    return change.state, change.actions


class _Step:
    """The work of one step. Its state is a shallow copy, so it replaces a dict or a record instead of changing it."""

    def __init__(self, state: State, now: float, time: float) -> None:
        self.state = copy.copy(state)
        self.time = time
        self.settings = state.settings
        self.actions: list[Action] = []
        self.state.now = now
        if (pause := now - state.now) > 2 * self.settings.heartbeat_interval:
            # This process stood still, and that time is not held against the others.
            self.state.members = {
                agent: replace(member, heard_at=member.heard_at + pause) for agent, member in state.members.items()
            }
            self.state.since = state.since + pause
            self.state.thawed_at = now
            if pause > self.settings.lease:
                self.state.stood_still = True

    def take(self, event: Event) -> None:
        state = self.state
        match event:
            case events.Received(agent, Hello() as hello):
                self._admit(agent, hello)
            case events.Received(agent, message) if agent in state.members:
                if not self._hear(agent, message):
                    return
            case events.Disconnected(agent) if agent in state.members:
                self._remove(agent, NodeLoss.DIED)
            case events.Prepared():
                self._note_checkpoint(event.fingerprint)
                self._start_round(event)
            case events.FingerprintFound(fingerprint):
                self._note_checkpoint(fingerprint)
            case events.Catalogued(checkpoints, held, address):
                state.history = replace(state.history, checkpoints=checkpoints, address=address)
                state.held = held
            case events.Suspected(topic, warning):
                self._warn_once(topic, warning)
            case events.PreparationFailed(error):
                problem = Failure(FailureKind.BAD_NODE, error, node=state.name)
                state.history = replace(state.history, rounds=state.history.rounds[:-1], startup_failure=problem)
                self._enter(Phase.GATHERING)
            case events.ShutdownRequested():
                state.leaving = True
                self._stop(state.name, StopReason.RESIZE)
            case events.Tick():
                self._remove_silent_agents()
                if state.phase is Phase.RUNNING:
                    self._watch_for_hangs()
        if state.has_workers and not state.busy:
            self._close_round()
        elif state.phase is Phase.GATHERING:
            self._gather()
        elif state.phase is Phase.RUNNING:
            self._note_spares()
            self._make_room_for_newcomers()
        if state.has_workers and state.counts and state.counts.keys() >= set(state.busy):
            self._agree_on_stop()

    def _enter(self, phase: Phase) -> None:
        self.state.phase = phase
        self.state.since = self.state.now
        self.state.quorum_since = None
        self.state.waiting_for = ""

    def _admit(self, agent: int, hello: Hello) -> None:
        state = self.state
        for other, member in state.members.items():
            if member.name == hello.node.name and member.hello.agent != hello.agent:
                if hello.agent in state.replaced:
                    # Kubernetes has given this pod up, and its replacement is here.
                    self.actions.append(Disconnect(agent))
                    return
                state.replaced |= {member.hello.agent}
            if member.name == hello.node.name:
                self._remove(other, NodeLoss.DIED)
        status = Status(startup_failure=hello.startup_failure, is_setting_up=hello.is_setting_up)
        state.members = state.members | {agent: Member(hello, status, state.now, state.now)}
        state.nodes = state.nodes | {hello.node.name: hello.node}
        state.history = failure_policy.forget_replaced_pod(state.history, hello.node)

    def _hear(self, agent: int, message: Message) -> bool:
        """Takes an agent's message in, and returns whether it is more than a heartbeat."""
        state = self.state
        member = self.state.members[agent]
        status = message if isinstance(message, Status) else member.status
        ready_at = member.ready_at if member.status.ready else state.now
        state.members = state.members | {agent: replace(member, status=status, heard_at=state.now, ready_at=ready_at)}
        is_busy = state.phase in _IN_ROUND and agent in state.participants and agent not in state.reports
        match message:
            case Status():
                # After a suspension, a new pod has the name of the last round's spare.
                is_spare = (
                    bool(self.settings.node_counts) and state.has_survivor and member.name in state.history.spares
                )
                is_left_out = member.name in state.history.bad_nodes and agent in scaling_policy.left_out(state)
                waiting_for = failure.left_out(state.history, member.name) if is_left_out else state.waiting_for
                self.actions.append(Send(agent, Heartbeat(waiting_for, is_spare)))
                if status.leaving and not member.status.leaving:
                    state.departed_at = state.now
                if status.leaving and is_busy:
                    self._stop(member.name, StopReason.RESIZE)
                return replace(member.status, activity=status.activity) != status
            case StopRound(reason) if is_busy:
                self._stop(member.name, reason)
            case Counted() if is_busy:
                state.counts = state.counts | {agent: message}
            case Reported(reported) if is_busy:
                self._note_progress(reported)
            case Started(times, lost_seconds) if is_busy:
                round_ = replace(state.history.rounds[-1], worker_start=times, lost_seconds=lost_seconds)
                state.history = failure_policy.record(state.history, round_)
            case Resumed(resume) if is_busy:
                self._note_resume(resume)
            case Noticed(topic, warning):
                self._warn_once(topic, warning)
            case Stacks(dumps):
                state.stall = replace(state.stall, stacks=state.stall.stacks | {agent: dumps})
            case RoundEnded(report) if is_busy:
                state.reports = state.reports | {agent: report}
                state.members[agent] = replace(state.members[agent], status=Status(leaving=status.leaving))
        return True

    def _warn_once(self, topic: str, warning: str) -> None:
        history = self.state.history
        if topic not in history.warnings:
            latest = dict(list(history.warnings.items())[1 - _MOST_WARNINGS :])
            self.state.history = replace(history, warnings=latest | {topic: warning})
            self.actions.append(Log(WARNING, warning))

    def _note_resume(self, resume: Resume) -> None:
        """A round is said to resume from the first checkpoint it reads with no series, or else its latest series'."""
        history = self.state.history
        known = history.rounds[-1].resume
        if known and known.save == resume.save:
            from_peers = known.from_peers + resume.from_peers
            resume = replace(known, from_peers=from_peers, from_store=known.from_store + resume.from_store)
        elif known and known.series in (None, resume.series):
            return
        self.state.history = failure_policy.record(history, replace(history.rounds[-1], resume=resume))

    def _note_progress(self, reported: progress.Progress) -> None:
        state = self.state
        known = self.state.progress
        if known and known.precedence < reported.precedence:
            return
        state.progress = reported
        state.history = failure_policy.record(state.history, replace(state.history.rounds[-1], steps=reported.steps))
        if reported.steps.last is not None and state.now - state.progress_logged_at >= _PROGRESS_INTERVAL:
            state.progress_logged_at = state.now
            self.actions.append(Log(INFO, reported.summary()))

    def _remove(self, agent: int, loss: NodeLoss) -> None:
        state = self.state
        member = self.state.members[agent]
        state.members = {other: state.members[other] for other in state.members if other != agent}
        state.short_stays = scaling_policy.short_stays(state, member)
        state.departed_at = state.now
        self.actions.append(Disconnect(agent))
        if state.phase in _IN_ROUND and agent in state.busy:
            state.reports = state.reports | {agent: NodeReport(NodeLoss.PREEMPTED if member.status.leaving else loss)}
            self._stop(member.name, StopReason.FAULT)

    def _remove_silent_agents(self) -> None:
        state = self.state
        settings = self.settings
        is_overdue = state.phase is Phase.STOPPING and state.now - state.since > settings.grace + _STOP_MARGIN
        overdue = state.busy if is_overdue else []
        # By then an agent that is cut off has killed its workers.
        silence = settings.lease + 2 * settings.heartbeat_interval
        for agent, member in state.members.items():
            if agent in overdue or state.now - member.heard_at > silence:
                self._remove(agent, NodeLoss.SILENT)

    def _gather(self) -> None:
        """Between two rounds, it ends the job, resigns, prepares the next round, or says what that waits for."""
        state = self.state
        settings = self.settings
        state.quorum_since = (state.quorum_since or state.now) if scaling_policy.has_quorum(state) else None
        if scaling_policy.has_minimum(state):
            state.had_minimum_at = state.now
        if state.leaving and not state.history.succeeded:
            if self._is_whole_job_leaving:
                self.actions.append(Log(WARNING, f"The job has stopped. {self._how_to_go_on()}"))
            self._enter(Phase.RESIGNED)
        elif failure_policy.is_decided(state.history, settings) and not failure_policy.may_be_suspension(state):
            self._finish()
        elif problem := scaling_policy.startup_failure(state):
            state.history = replace(state.history, startup_failure=problem)
            self._finish()
        elif successor := scaling_policy.successor(state):
            state.successor = successor
            self._enter(Phase.RESIGNED)
        elif state.now - state.since < failure_policy.backoff(state.quick_failures):
            state.waiting_for = "Pausing, as the last rounds all failed at once."
        elif agents := scaling_policy.next_round(state):
            state.history = failure_policy.forgive_suspension(state)
            if not failure_policy.is_decided(state.history, settings):
                self._prepare_round(agents)
        else:
            state.waiting_for = scaling_policy.waiting_for(state)

    @property
    def _is_whole_job_leaving(self) -> bool:
        """Whether no other node is left to go on, as after Ctrl-C in a local run, or a one-node pod's SIGTERM."""
        return self.state.leaving and (self.settings.endpoint is None or self.settings.max_nodes == 1)

    def _how_to_go_on(self) -> str:
        state = self.state
        if self.settings.in_pod:
            return "If Flyte starts it again, it goes on from its newest checkpoint, if it has one."
        if not (state.history.checkpoints or state.held):
            return "It has no checkpoint from save_checkpoint to go on from."
        return f"To go on from its newest checkpoint, run it again with fallback={state.history.address!r}."

    def _finish(self) -> None:
        """Ends the job, though not within a lease of a node's going.

        Flyte misses the end of a job that was marked Restarting in the same second, as it is while a pod goes.
        """
        state = self.state
        settings = self.settings
        may_restart = not settings.is_on_one_machine and settings.replaces_pods
        if state.leaving or not may_restart or state.now - state.departed_at >= settings.lease:
            self._enter(Phase.FINISHED)

    def _prepare_round(self, agents: list[int]) -> None:
        state = self.state
        state.participants = {agent: state.members[agent].hello.node for agent in agents}
        state.reports = {}
        state.reasons = ()
        state.finding = None
        state.stood_still = False
        state.stall = StallReport()
        state.is_making_room = False
        state.counts = {}
        state.charts = progress.join(state.charts, progress.charts_of(state.progress, state.history.last_round))
        state.progress = None
        state.first_round = state.first_round or state.history.last_round + 1
        nodes = list(state.participants.values())
        for name in sorted({*state.history.bad_nodes} - {node.name for node in nodes}):
            topic = f"left out {name} {state.history.device_faults[name].pod_id}"
            self._warn_once(topic, failure.left_out(state.history, name))
        known = state.differences
        state.differences = versions.differences(nodes)
        self.actions += [Log(WARNING, line) for line in state.differences if line not in known]
        ranks = sum(node.workers for node in nodes)
        spares = scaling_policy.spares(state)
        round_ = RoundRecord(state.history.last_round + 1, len(nodes), ranks, self.time, spares=spares)
        round_ = replace(round_, node_start=scaling_policy.node_start(state))
        state.history = failure_policy.begin(state.history, round_)
        self.actions.append(Prepare(state.history))
        self._enter(Phase.PREPARING)

    def _note_checkpoint(self, fingerprint: int) -> None:
        """Records what the round begins with, in a number that shows whether the job has advanced since the last."""
        state = self.state
        *earlier, round_ = state.history.rounds
        known = [*state.history.checkpoints, *(held.checkpoint for held in state.held)]
        checkpoint = zlib.crc32(known[-1].save.encode()) if known else 0
        if round_.checkpoint is not None:
            # The round may have saved since.
            checkpoint = round_.checkpoint
        checkpoint ^= fingerprint
        if not earlier or checkpoint != earlier[-1].checkpoint:
            state.quick_failures = 0
        state.history = failure_policy.record(state.history, replace(round_, checkpoint=checkpoint))
        self.actions.append(SaveHistory(state.history))

    def _start_round(self, prepared: events.Prepared) -> None:
        state = self.state
        round_ = self.state.history.rounds[-1]
        if state.reasons:
            # A node has left meanwhile, so no worker starts.
            leaving = {name for name, reason in state.reasons if reason is StopReason.RESIZE}
            losses = {agent: NodeLoss.PREEMPTED for agent, node in state.participants.items() if node.name in leaving}
            state.reports = {agent: NodeReport(losses.get(agent)) for agent in state.busy} | state.reports
        else:
            first_ranks = itertools.accumulate((node.workers for node in state.participants.values()), initial=0)
            for place, (agent, first_rank) in enumerate(zip(state.participants, first_ranks, strict=False)):
                start = StartRound(
                    round_.number,
                    round_.nodes,
                    place,
                    round_.ranks,
                    first_rank,
                    prepared.round_id,
                    prepared.store_port,
                    self.settings.host_name,
                )
                self.actions.append(Send(agent, start))
            self.actions.append(Log(INFO, f"Round {round_.number}: {round_.ranks} rank(s) on {round_.nodes} node(s)."))
            if round_.spares:
                self._log_spares()
            if (lost := failure_policy.fruitless_losses(state.history)) >= _FRUITLESS_LOSSES:
                advice = "Save more often, and when should_stop() turns true, or use steadier machines."
                self.actions.append(
                    Log(WARNING, f"The job has lost nodes {lost} times with no new checkpoint. {advice}")
                )
        self._enter(Phase.RUNNING)

    def _stop(self, name: str, reason: StopReason) -> None:
        """Stops the round for a reason that this node has given. The name is empty for the controller's own finding."""
        state = self.state
        if state.phase not in _IN_ROUND or (name, reason) in state.reasons:
            return
        if state.phase is not Phase.PREPARING and all(reason is not known for _, known in state.reasons):
            self.actions += [Send(agent, StopRound(reason)) for agent in state.busy]
        state.reasons += ((name, reason),)
        if state.phase is Phase.RUNNING:
            state.history = failure_policy.record(state.history, replace(state.history.rounds[-1], ended=self.time))
            self._enter(Phase.STOPPING)

    def _agree_on_stop(self) -> None:
        """Tells all ranks at which call `should_stop` turns true: the first that none of them has made yet."""
        state = self.state
        counts = state.counts.values()
        state.counts = {}
        is_too_late = any(count.has_returned for count in counts) or any(
            report.returned for report in state.reports.values()
        )
        call = 0 if is_too_late else max(count.calls for count in counts) + 1
        never_called = [rank for count in counts for rank in count.never_called]
        if never_called and any(count.calls for count in counts):
            self._warn_once(
                "never called should_stop",
                f"{text.sentence(text.ranks(never_called))} never called should_stop(), as the others did, so a save "
                "at this stop cannot become whole. Call it on every rank, once a step.",
            )
        self.actions += [Send(agent, StopAt(call)) for agent in state.busy]

    def _note_spares(self) -> None:
        """Keeps the spares in the job state, as the next controller must know whether this one's loss is free."""
        state = self.state
        spares = scaling_policy.spares(state)
        if spares != state.history.spares:
            state.history = failure_policy.record(state.history, replace(state.history.rounds[-1], spares=spares))
            self._log_spares()
            self.actions.append(SaveHistory(state.history))

    def _log_spares(self) -> None:
        if self.settings.node_counts:
            self.actions.append(Log(INFO, f"Spare nodes: {text.listing(self.state.history.spares) or 'none'}."))

    def _make_room_for_newcomers(self) -> None:
        state = self.state
        growth = None if state.is_making_room else growth_policy.growth(state)
        why_waiting = growth.why_waiting if growth and not growth.is_due else ""
        if why_waiting and not state.waiting_for:
            self.actions.append(Log(INFO, why_waiting))
        state.waiting_for = why_waiting
        if (
            growth
            and growth.is_due
            and not state.reports
            and not any(state.members[agent].status.activity.returned for agent in state.busy)
        ):
            state.is_making_room = True
            names = text.listing(growth.names)
            self.actions.append(Log(INFO, f"The round stops as soon as it can, to take in {names}."))
            self.actions += [Send(agent, MakeRoom()) for agent in state.busy]

    def _watch_for_hangs(self) -> None:
        if found := hang_watch.find_hang(self.state):
            self.state.finding, reason = found
            self._stop("", reason)
        else:
            self.state.stall, actions = hang_watch.report_stall(self.state)
            self.actions += actions

    def _close_round(self) -> None:
        state = self.state
        settings = self.settings
        round_ = self.state.history.rounds[-1]
        reports = {node.name: state.reports[agent] for agent, node in state.participants.items()}
        round_ = replace(round_, ended=round_.ended or self.time, spares=scaling_policy.spares(state))
        round_ = failure_policy.close_round(round_, reports, state.reasons, state.finding, settings)
        if state.stood_still and round_.failure and round_.failure.kind is FailureKind.NODE_LOST:
            round_ = failure_policy.lose(round_, {state.name: NodeLoss.SILENT}, settings)
        state.history = failure_policy.record(state.history, round_)
        state.history = failure_policy.note_device_fault(state.history, state.participants.values())
        state.quick_failures = state.quick_failures + 1 if failure_policy.is_quick_failure(round_) else 0
        if round_.failure:
            pause = f" in {seconds:g} s" if (seconds := failure_policy.backoff(state.quick_failures)) else ""
            is_charged = round_.spends_restart or round_.spends_preemption
            cost = "{} of {} used".format(*failure.budget(state.history, settings)) if is_charged else "no restart used"
            goes_on = not failure_policy.is_decided(state.history, settings) and not self._is_whole_job_leaving
            sequel = f" Starting again{pause} ({cost})." if goes_on else ""
            self.actions.append(Log(WARNING, f"{failure.headline(round_).rstrip('.')}.{sequel}"))
        elif not round_.succeeded:
            self.actions.append(Log(INFO, failure.headline(round_)))
        self.actions.append(SaveHistory(state.history))
        self._enter(Phase.GATHERING)
        self._gather()
