"""The protocol under seeded faults. `python -m benchmarks.simulate --seeds N --first SEED` runs more, or one again."""

import copy
import dataclasses

import pytest

from flytekitplugins.torchelastic.controller import server, step
from testing.simulator.faults import Fault
from testing.simulator.scenario import Scenario


@pytest.mark.parametrize("first", range(0, 90, 30))
def test_seeded_faults_break_no_rule(first):
    for seed in range(first, first + 30):
        try:
            Scenario.seeded(seed).run()
        except AssertionError as broken:
            pytest.fail(f"seed {seed}: {broken}")


@pytest.mark.parametrize("seed", [1840, 2156])
def test_the_loser_of_a_ballot_does_not_write_a_damaged_entry_back(seed):
    assert not Scenario.seeded(seed).run().bucket.rewritten


def test_a_seed_always_gives_the_same_run():
    first, second = (Scenario.seeded(5).run() for _ in range(2))
    assert first.bucket.writes == second.bucket.writes and first.exits == second.exits


def test_a_step_changes_nothing_that_it_was_given_and_depends_on_nothing_else(mocker):
    def twice(state, event, now, time):
        before, result = copy.deepcopy(state), step.step(state, event, now, time)
        assert state == before and step.step(before, event, now, time) == result
        return result

    checked = mocker.patch.object(server, "step", side_effect=twice)
    Scenario(2, 3, 2, [Fault(12, "bug"), Fault(16, "preempt", 2)], seconds=15).run()
    assert checked.call_count > 100


def test_seed_179_breaks_no_rule_on_a_store_without_conditional_writes():
    dataclasses.replace(Scenario.seeded(179), is_atomic=False).run()
