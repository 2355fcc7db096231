"""The job as a whole: when a round begins and ends, what ended it, and whether another follows.

It runs beside worker 0's agent, since that is where the store is, and speaks to all agents through the store.
"""

from __future__ import annotations

import threading
import time

from ..checkpoint.keeper import Keeper
from ..diagnosis import hang, judge, preflight
from ..diagnosis.failure import headline
from ..diagnosis.text import listing
from ..log import log
from ..records import Failure, History, Report, Round, Sighting
from . import board
from .board import Alarm, Board, Look, RoundCall
from .ledger import Ledger, Superseded
from .link import Link, serve
from .plan import Plan
from .roster import Roster
from .signals import Departure

_STEADY_POLL = 1.0
_LOOK_PATIENCE = 5.0
# Beyond the grace period: settling, looking, and waiting for killed workers.
_STOP_MARGIN = 30.0


class Referee(threading.Thread):
    def __init__(self, plan: Plan, link: Link, host: str, ledger: Ledger, keeper: Keeper, departure: Departure) -> None:
        super().__init__(name="elastic-referee", daemon=True)
        self._plan, self._link, self._ledger, self._keeper, self._departure = plan, link, ledger, keeper, departure
        self._roster, self._host = Roster(link, plan.lease, host), host
        self._board = Board()
        self._woken = threading.Event()
        self._dismissed = False
        self.history = History()
        self.error: Exception | None = None
        self.decided = False
        link.call("append", board.ROLL, " ")
        self._post()

    def nudge(self) -> None:
        self._woken.set()

    def dismiss(self) -> None:
        self._dismissed = True
        self.nudge()
        self.join()

    def run(self) -> None:
        try:
            self.history = judge.after_host_loss(self._ledger.take_over(), self._plan, time.time())
            self._keeper.adopt()
            while not judge.is_decided(self.history, self._plan) and (agents := self._gather()):
                self._play(agents)
            self._ledger.save(self.history)
            succeeded = judge.has_succeeded(self.history)
            self.decided = succeeded or (judge.is_decided(self.history, self._plan) and not self._departure.is_due)
            if succeeded:
                # Leaves one copy of the checkpoint.
                self._keeper.begin_round(0)
            self._keeper.wait()
        except Exception as error:
            self.error = error
        # A host that leaves says nothing, so that the others wait for its replacement.
        if (self.decided or self.error) and not self._dismissed:
            self._board.over = True
            self._post()

    def _post(self) -> None:
        self._link.call("set", board.BOARD, self._board.to_json())

    def _rest(self, since: float, longest: float) -> None:
        """Polls fast while things are happening."""
        self._woken.wait(min(max((time.monotonic() - since) / 10, 0.004), longest))
        self._woken.clear()
        if self._dismissed or self._ledger.is_superseded:
            raise Superseded

    def _gather(self) -> list[str] | None:
        """The agents of the next round. None if this pod leaves, or with an obstacle in the history."""
        plan, roster, rounds = self._plan, self._roster, self.history.rounds
        since, quorum_since, has_logged = time.monotonic(), None, False
        # After the first round the nodes that are left are known, unless the store that knew them is new.
        awaited = plan.min_nodes if self._board.call else len(rounds[-1].nodes) if rounds else plan.max_nodes
        while not self._departure.is_due:
            roster.refresh()
            agents, present, now = roster.available()[: plan.max_nodes], roster.present(), time.monotonic()
            self.history.nodes.update((node.name, node) for node in map(roster.node, present))
            obstacles = [obstacle for agent in present if (obstacle := roster.beat(agent).obstacle)]
            names = [roster.node(agent).name for agent in present if not roster.beat(agent).obstacle]
            if plan.max_nodes - len(obstacles) < plan.min_nodes or any(each.node == self._host for each in obstacles):
                self.history.obstacle = obstacles[0]
                return None
            if len(names) < plan.min_nodes and self._host in names and now - since >= plan.join_timeout:
                self.history.obstacle = judge.absence(names, plan)
                return None
            has_quorum = len(agents) >= plan.min_nodes and roster.node(agents[0]).name == self._host
            quorum_since = (quorum_since or now) if has_quorum else None
            if quorum_since and (
                len(agents) + len(obstacles) >= awaited or now - quorum_since >= plan.last_call_timeout
            ):
                return agents
            waiting_for = (
                f"Waiting for nodes at {plan.address}: {len(names)} of {max(awaited, plan.min_nodes)} are here "
                f"({listing(names)}), {len(agents)} ready; join_timeout is {plan.join_timeout:g} s."
            )
            if waiting_for != self._board.waiting_for:
                self._board.waiting_for = waiting_for
                self._post()
            if not has_logged and now - since > 3 and agents and len(names) < awaited:
                has_logged = True
                log.info("%s", waiting_for)
            self._rest(since, 0.25)
        return None

    def _play(self, agents: list[str]) -> None:
        plan, history, nodes = self._plan, self.history, [self._roster.node(agent) for agent in agents]
        round_ = Round(len(history.rounds) + 1, [n.name for n in nodes], sum(n.workers for n in nodes), time.time())
        differences = preflight.differences(nodes)
        for warning in set(differences) - set(history.differences):
            log.warning("%s", warning)
        history.differences = differences
        history.rounds.append(round_)
        self._ledger.save(history)
        # The workers' own store. One from an earlier round would hand out that round's addresses.
        workers_store = serve(0, loopback_only=plan.endpoint is None)
        call = RoundCall(
            self._board.call + 1, agents, round_.number - 1, self._keeper.begin_round(round_.ranks), workers_store.port
        )
        self._link.call("multi_set", [board.call_key(call.call), board.alarms_key(call.call)], [call.to_json(), " "])
        self._board = Board(call.call, self._board.look)
        self._post()
        log.info("Round %d: %d rank(s) on %d node(s).", round_.number, round_.ranks, len(agents))
        finding = self._watch(call)
        round_.ended = time.time()
        reports = self._collect(call)
        alarms = self._alarms(call)
        judge.close_round(
            round_,
            {self._roster.node(agent).name: reports.get(agent) for agent in agents},
            [self._roster.node(agent).name for agent, alarm in alarms if alarm is Alarm.FAULT and agent in agents],
            bool(alarms) and alarms[0][1] is Alarm.REGROUP,
            finding,
            plan,
        )
        judge.forget_details(history)
        if round_.failure:
            used = f"{history.restarts} of max_restarts={plan.max_restarts}"
            sequel = "" if judge.is_decided(history, plan) else f" Starting again ({used} used)."
            log.warning("%s.%s", headline(round_).rstrip("."), sequel)
        for agent, report in reports.items():
            if report.preempted:
                self._roster.dismiss(agent)
        if not round_.succeeded:
            self._ledger.save(history)

    def _alarms(self, call: RoundCall) -> list[tuple[str, Alarm]]:
        return board.parse_alarms(self._link.read(board.alarms_key(call.call))[0])

    def _reports(self, call: RoundCall) -> dict[str, Report]:
        reports = map(Report.from_json, self._link.read(*map(board.report_key, call.agents)))
        return {agent: report for agent, report in zip(call.agents, reports, strict=True) if report.call == call.call}

    def _watch(self, call: RoundCall) -> Failure | None:
        """Returns when the round is ending, with what was found here if that is why."""
        watch, roster, since = hang.Watch(self._plan.hang_timeout), self._roster, time.monotonic()
        some_done = False
        while not self._alarms(call):
            roster.refresh()
            reports = self._reports(call)
            busy = [agent for agent in call.agents if agent not in reports]
            if not busy:
                return None
            beats = [roster.beat(agent) for agent in busy]
            activities = [beat.activity for beat in beats if beat.call == call.call]
            returned = [rank for report in reports.values() for rank in report.returned]
            all_heard = len(activities) == len(busy)
            finding = watch.verdict(activities + [each.activity for each in reports.values()]) if all_heard else None
            newcomers = len(call.agents) < self._plan.max_nodes and set(roster.available()) - set(call.agents)
            alarm = None
            if not all(map(roster.is_alive, busy)):
                alarm = Alarm.FAULT
            elif finding:
                alarm = Alarm.HANG
            elif newcomers and not returned and not any(each.returned for each in activities):
                log.info("%s has come, so the job regroups.", listing([roster.node(each).name for each in newcomers]))
                alarm = Alarm.REGROUP
            if alarm:
                self._link.call("append", board.alarms_key(call.call), alarm.entry("referee"))
                return finding
            if waited := watch.long_wait(activities):
                log.warning("%s", "\n".join(hang.stall_report(waited, self._look(busy), returned)))
            if reports and not some_done:
                some_done, since = True, time.monotonic()
            self._rest(since if some_done else 0, _STEADY_POLL)
        return None

    def _look(self, agents: list[str]) -> list[Sighting]:
        self._board.look += 1
        self._post()
        since = time.monotonic()
        while True:
            looks = map(Look.from_json, self._link.read(*map(board.sightings_key, agents)))
            answers = [look for look in looks if look.number == self._board.look]
            if len(answers) == len(agents) or time.monotonic() - since > _LOOK_PATIENCE:
                return [sighting for look in answers for sighting in look.sightings]
            self._rest(since, 0.1)

    def _collect(self, call: RoundCall) -> dict[str, Report]:
        """The report of every agent that is still there to give one."""
        since = time.monotonic()
        while True:
            self._roster.refresh()
            reports = self._reports(call)
            owing = [agent for agent in call.agents if agent not in reports and self._roster.is_alive(agent)]
            if not owing or time.monotonic() - since > self._plan.grace + _STOP_MARGIN:
                break
            self._rest(since, 0.25)
        # A pod that was killed at the end of its grace period has said that it was leaving.
        silent = [agent for agent in call.agents if agent not in reports]
        return reports | {agent: Report(preempted=True) for agent in silent if self._roster.beat(agent).leaving}
