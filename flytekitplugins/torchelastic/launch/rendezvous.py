"""torch's c10d rendezvous for one round, with short polls, and with waits that the agent can break off."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic
from torch.distributed.elastic.rendezvous.api import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from .board import RoundCall
from .link import Link, Pause
from .plan import LOOPBACK, Plan


class _RoundStore:
    """What torch's rendezvous and agent ask of a store, under a prefix. `check` may raise to end a wait."""

    def __init__(self, link: Link, prefix: str, check: Callable[[], None]) -> None:
        self._link, self._prefix, self._check = link, prefix, check

    def set(self, key: str, value: Any) -> None:
        self._link.call("set", self._prefix + key, value)

    def multi_set(self, keys: list[str], values: list[Any]) -> None:
        self._link.call("multi_set", [self._prefix + key for key in keys], values)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        return self._link.call("compare_set", self._prefix + key, expected, value)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        keys, pause = [self._prefix + key for key in keys], Pause()
        while not self._link.call("check", keys):
            self._check()
            pause()
        return self._link.call("multi_get", keys)


class _Executor(dynamic._DistributedRendezvousOpExecutor):
    def _record(self, *args: Any, **kwargs: Any) -> None:
        """torch walks the whole stack for each of these events, and by default sends them nowhere."""


class RoundRendezvous(dynamic.DynamicRendezvousHandler):
    def __init__(self, plan: Plan, link: Link, call: RoundCall, agent: str, check: Callable[[], None]) -> None:
        store: Any = _RoundStore(link, f"elastic/round/{call.call}/", check)
        # torch's heartbeats compare the clocks of different nodes. The referee's do not, so they replace them.
        settings = dynamic.RendezvousSettings(
            plan.run_id, len(call.agents), len(call.agents), dynamic.RendezvousTimeout(), timedelta(days=365), 1
        )
        holder = dynamic._BackendRendezvousStateHolder(C10dRendezvousBackend(store, plan.run_id), settings, 0)
        # torch ranks nodes by sorting these.
        node = dynamic._NodeDesc(f"{call.agents.index(agent):08d}", 0, 0)
        super().__init__(node, settings, "c10d", store, holder)
        self._op_executor = _Executor(node, holder, settings)
        self._check = check
        self._master = RendezvousStoreInfo(plan.endpoint[0] if plan.endpoint else LOOPBACK, call.master_port)

    def next_rendezvous(self) -> RendezvousInfo:
        join, pause = dynamic._RendezvousJoinOp(), Pause()

        def step(context: Any, deadline: float) -> Any:
            # Left to torch, each of these waits would take a second.
            while (action := join(context, deadline)) == dynamic._Action.SYNC:
                self._check()
                pause()
                self._state_holder.sync()
                context.state = self._state_holder.state
            self._op_executor._state = context.state  # type: ignore[attr-defined]
            return action

        self._op_executor.run(step, float("inf"))
        return RendezvousInfo(self._store, *self._get_world(), self._master)
