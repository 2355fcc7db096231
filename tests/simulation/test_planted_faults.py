"""Faults planted in the plugin's own code, each of which the simulator's rules must find."""

import contextlib
import dataclasses
import math

import pytest

from flytekitplugins.torchelastic import node
from flytekitplugins.torchelastic.agent.agent import Agent
from flytekitplugins.torchelastic.agent.checkpoints import node_saves
from flytekitplugins.torchelastic.checkpoint.catalog import attempts, catalog, catalog_log
from flytekitplugins.torchelastic.controller import failure_policy, hang_watch, job_state, scaling_policy
from flytekitplugins.torchelastic.controller.checkpoints import coordinator, handover, holdings, uploads
from flytekitplugins.torchelastic.protocol.messages import Uploaded
from flytekitplugins.torchelastic.protocol.records.checkpoints import Lineage
from flytekitplugins.torchelastic.protocol.settings import Settings
from flytekitplugins.torchelastic.storage import ballots, numbered_log
from flytekitplugins.torchelastic.storage.retry import retrying
from testing.simulator.faults import Fault
from testing.simulator.saving import Workload
from testing.simulator.scenario import Scenario


def success_by_majority(mocker):
    close = failure_policy.close_round

    def planted(round_, reports, *rest):
        closed = close(round_, reports, *rest)
        return dataclasses.replace(closed, succeeded=bool(next(iter(reports.values())).returned))

    mocker.patch.object(failure_policy, "close_round", planted)


def a_claim_with_no_race(mocker):
    async def planted(self, owner, files, first_to_exit):
        for name, content in files.items():
            await self._blobs.create(f"{self._prefix}/{name}", content)
            self._blobs._target.writes.append((f"{self._prefix}/{name}", content))
        self.state = dataclasses.replace(self.state, result=[])

    mocker.patch.object(job_state.JobStateLog, "claim", planted)


def exit_before_the_upload(mocker):
    mocker.patch.object(job_state.JobStateLog, "publish", mocker.AsyncMock())


def every_loss_is_charged(mocker):
    lose = failure_policy.lose
    mocker.patch.object(failure_policy, "lose", lambda *given: dataclasses.replace(lose(*given), spends_restart=True))


def nobody_takes_over(mocker):
    mocker.patch.object(job_state.JobStateLog, "challenge", mocker.AsyncMock())


def agents_wait_less_than_the_lease(mocker):
    init = Agent.__init__

    def planted(self, agent_id, info, launcher, settings: Settings, *rest):
        init(self, agent_id, info, launcher, dataclasses.replace(settings, keep_alive_max_attempt=2), *rest)

    mocker.patch.object(Agent, "__init__", planted)


def a_pod_that_leaves_exits_0(mocker):
    run = node.Node.run

    async def planted(self):
        try:
            return await run(self)
        except node.Leaving:
            return None

    mocker.patch.object(node.Node, "run", planted)


def crashes_are_not_counted(mocker):
    mocker.patch.object(failure_policy, "crash_loop", return_value=None)


def a_start_has_no_deadline(mocker):
    mocker.patch.object(hang_watch, "_START_PATIENCE", math.inf)


def an_outage_is_not_waited_out(mocker):
    mocker.patch.object(node, "retrying", lambda target, _, *rest: retrying(target, 0, *rest))


def a_lost_nodes_files_are_not_missed(mocker):
    upload = uploads.UploadScheduler._upload

    async def planted(self, save):
        with contextlib.suppress(ConnectionError):
            await upload(self, save)
        save.uploaded = set(save.file_list.files)

    mocker.patch.object(uploads.UploadScheduler, "_upload", planted)


def the_old_checkpoint_is_deleted_first(mocker):
    commit = catalog.Catalog.commit

    async def planted(self, contents):
        await self.remove([stored.uri for stored in self.entry.checkpoints])
        return await commit(self, contents)

    mocker.patch.object(catalog.Catalog, "commit", planted)


def a_new_controller_does_not_read_the_catalog(mocker):
    mocker.patch.object(catalog.Catalog, "_begin_with")


def an_append_is_not_followed_by_a_listing(mocker):
    versions, create = numbered_log.NumberedLog._versions, numbered_log.NumberedLog._create

    async def create_and_trust(self, version, entry):
        won = await create(self, version, entry)
        self.trusts = won == entry
        return won

    async def planted(self):
        return [] if vars(self).pop("trusts", False) else await versions(self)

    mocker.patch.multiple(numbered_log.NumberedLog, _create=create_and_trust, _versions=planted)


def a_damaged_entrys_checkpoint_is_not_looked_for(mocker):
    mocker.patch.object(catalog_log.CatalogLog, "_is_of_a_damaged_entry", return_value=False)


def files_are_not_checked_before_a_round(mocker):
    mocker.patch.object(catalog, "find_damage", mocker.AsyncMock(return_value=None))


def a_store_is_trusted_to_create_conditionally(mocker):
    mocker.patch.object(numbered_log.NumberedLog, "probe", mocker.AsyncMock(return_value=True))


def a_ballot_is_never_outbid(mocker):
    mocker.patch.object(ballots, "_is_outbid", return_value=False)


def a_failed_upload_is_not_reported(mocker):
    mocker.patch.object(node_saves, "Uploaded", lambda uri, error="", lacking=(): Uploaded(uri))


def a_hang_is_not_looked_for(mocker):
    mocker.patch.object(hang_watch.hang, "finding", return_value=None)


def an_earlier_attempt_is_not_adopted(mocker):
    mocker.patch.object(attempts, "adopt", mocker.AsyncMock())


def a_round_starts_from_the_store_alone(mocker):
    begin = holdings.Holdings.begin_round

    def planted(self, round_id):
        self.saves = []
        return begin(self, round_id)

    mocker.patch.object(holdings.Holdings, "begin_round", planted)


def an_outdated_save_is_inherited(mocker):
    mocker.patch.object(Lineage, "position", return_value=0)
    mocker.patch.object(holdings.Holdings, "drop_outdated")


def a_leaving_node_is_dismissed_at_once(mocker):
    mocker.patch.object(handover.Handover, "at_risk", return_value={})


def the_result_does_not_wait_for_the_upload(mocker):
    mocker.patch.object(coordinator.CheckpointCoordinator, "await_stored", mocker.AsyncMock())


def no_held_save_makes_way(mocker):
    mocker.patch.object(holdings.Holdings, "drop_superseded")


def the_last_copied_save_is_not_kept(mocker):
    note_copies = holdings.Holdings.note_copies

    def planted(self):
        note_copies(self)
        self.backups = [save for save in self.backups if save is self.copying]

    mocker.patch.object(holdings.Holdings, "note_copies", planted)


def one_copy_counts_as_two(mocker):
    mocker.patch.object(holdings.HeldSave, "is_copied", True)


def a_bad_node_joins_again(mocker):
    mocker.patch.object(scaling_policy, "left_out", return_value=[])


@pytest.mark.parametrize(
    ("plant", "kinds", "finding", "first"),
    [
        (success_by_majority, ["lose machine"], "not all ranks", 323),
        (a_claim_with_no_race, ["freeze"], "more than one result", 3),
        (exit_before_the_upload, None, "exited 0 before", 0),
        (a_pod_that_leaves_exits_0, None, "exited 0 before", 2),
        (every_loss_is_charged, None, "a free loss was charged", 64),
        (nobody_takes_over, ["lose machine"], "never ended", 8),
        (agents_wait_less_than_the_lease, ["short freeze"], "wrong node is blamed", 128),
        (crashes_are_not_counted, ["crash loop"], "backoff limit", 102),
        (a_start_has_no_deadline, ["wedge"], "never ended", 0),
        (an_outage_is_not_waited_out, ["outage"], "wrong node is blamed", 53),
        (a_lost_nodes_files_are_not_missed, ["kill"], "is not whole", 34),
        (the_old_checkpoint_is_deleted_first, None, "is not whole", 0),
        (a_new_controller_does_not_read_the_catalog, ["kill"], "has gone back", 20),
        (a_store_is_trusted_to_create_conditionally, None, "written twice", 775),
        (a_ballot_is_never_outbid, None, "written twice", 607),
        (a_failed_upload_is_not_reported, ["failed upload"], "is not whole", 0),
        (a_hang_is_not_looked_for, ["hang"], "never ended", 0),
        (an_earlier_attempt_is_not_adopted, None, "was done in the last", 515),
        (an_append_is_not_followed_by_a_listing, None, "had been replaced went on", 508),
        (a_damaged_entrys_checkpoint_is_not_looked_for, None, "has gone back", 997),
        (files_are_not_checked_before_a_round, None, "is cut short", 407),
        (a_round_starts_from_the_store_alone, None, "whole on its nodes", 14),
        (a_leaving_node_is_dismissed_at_once, ["preempt"], "left with the only copy", 30),
        (the_result_does_not_wait_for_the_upload, None, "newest save is not stored", 806),
        (no_held_save_makes_way, None, "too many copies", 41),
        (the_last_copied_save_is_not_kept, None, "newest save that was copied", 17),
        (one_copy_counts_as_two, None, "counts as copied", 3),
        (a_bad_node_joins_again, None, "joined a round again", 35),
    ],
)
def test_a_planted_fault_is_found(mocker, plant, kinds, finding, first):
    plant(mocker)
    # A job that never ends would run to the full limit. Without their planted faults, these seeds end within 500 s.
    mocker.patch("testing.simulator.scenario.LIMIT", 600)
    # The search begins at a seed that has found it. After a change to the protocol, that may be a later one.
    for seed in range(first, first + 1000):
        try:
            Scenario.seeded(seed, kinds).run()
        except AssertionError as broken:
            if finding in str(broken):
                return
    pytest.fail("no seed found it")


def test_a_node_that_comes_back_to_a_new_controller_does_not_revive_its_outdated_save(mocker):
    faults = [Fault(22, "freeze", 2, 60), Fault(70, "kill", 0, None)]
    scenario = Scenario(2, 3, 1, faults, seconds=120, options={"upload_interval": 1000}, workload=Workload(False))
    assert "outputs.pb" in scenario.run().result
    an_outdated_save_is_inherited(mocker)
    with pytest.raises(AssertionError, match=r"gone back|two histories|starts behind"):
        scenario.run()
