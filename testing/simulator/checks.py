"""What must hold after any scenario."""

import collections

from flytekitplugins.torchelastic.protocol.records.failures import FailureKind
from flytekitplugins.torchelastic.rehearsal.cluster import rules

from .faults import DAMAGE, HARMLESS_TO_THE_BUDGET, OUT_OF_REACH


def check(scenario, cluster):
    """Raises AssertionError if the finished run has broken a rule."""
    assert not cluster.timeline.errors, f"a failure reached nobody: {cluster.timeline.errors}"
    results = {(uri, data) for uri, data in cluster.bucket.writes if uri.rpartition("/")[0] == cluster.prefix}
    assert len(results) <= 1, f"more than one result: {results}"
    for _, name, code, files in cluster.exits:
        assert code or files, f"{name} exited 0 before the result was stored"
    if outputs := cluster.result_files().get("outputs.pb"):
        round_ = cluster.training.rounds[outputs.decode()]
        assert len(round_.returned) == round_.ranks, "a success, though not all ranks of its round returned"
    # With no pod left, there is nobody to end the job.
    assert cluster.condition or not cluster.pods, "the job never ended"
    assert cluster.condition != rules.SUCCEEDED or cluster.result, "Flyte found no result"
    assert cluster.condition != rules.BACKOFF, "the operator's backoff limit ended the job"
    idle = [pod.name for pod in cluster.pods.values() if pod.is_running]
    assert not (cluster.condition and idle), f"a minute after the end, these hold their resources: {idle}"
    twice = [uri for uri in cluster.bucket.rewritten if "/log/" in uri or "/catalog/" in uri]
    assert not twice, "an entry of a log was written twice"
    if cluster.earlier:
        cluster.audit.check_inheritance(cluster.earlier.audit)
    for round_ in cluster.training.rounds.values():
        indexes = {group.index for group in round_.groups if group.index and not group.index.error}
        assert len(indexes) <= 1, "the ranks of a round have different indexes"
        counts = scenario.options.get("node_counts") or range(scenario.low, scenario.high + 1)
        assert round_.ranks / cluster.workers in counts, "a round has a number of nodes that is ruled out"
    if all(fault.kind in HARMLESS_TO_THE_BUDGET for fault in scenario.faults):
        is_cut_short = any(round_.was_cut_short for round_ in cluster.training.rounds.values())
        assert not is_cut_short, "a healthy round was killed before should_stop() had turned true"
    assert not cluster.audit.findings, cluster.audit.findings[0]
    # Otherwise a node that lives on may be out of the job's reach, or a save void.
    if not {fault.kind for fault in scenario.faults} & {*OUT_OF_REACH, *DAMAGE}:
        assert not cluster.audit.lost_by_leaving, "a node has left with the only copy of the newest save"
        assert not cluster.unstored_at_result, "the job has its result, and the newest save is not stored"
    # A damaged entry takes with it what it added to the history.
    if "damaged job state" not in {fault.kind for fault in scenario.faults}:
        _check_budget(scenario, cluster)
        _check_bad_nodes(scenario, cluster)


def _check_bad_nodes(scenario, cluster):
    """Checks that only a bad pod is blamed, and that it is in no round after its second that could do without it."""
    bad_pods, ended = cluster.training.bad_pods, collections.Counter()
    blamed = {faults.pod_id for faults in cluster.history.device_faults.values()}
    assert blamed <= bad_pods, "a healthy pod is blamed for a fault of hardware"
    real = {round_.number: round_ for round_ in cluster.training.rounds.values() if round_.is_whole}
    for round_ in (round_ for round_ in cluster.history.rounds if round_.number in real):
        pods = {group.node: group.pod_id for group in real[round_.number].groups}
        is_needed = round_.nodes == scenario.low
        assert is_needed or all(ended[pod] < 2 for pod in pods.values()), "a bad node has joined a round again"
        if round_.failure and round_.failure.device_report:
            ended[pods[round_.failure.node]] += 1


def _check_budget(scenario, cluster):
    """Checks that restarts were spent as the table in docs/reference/failures.md says."""
    history, real = cluster.history, {round_.number: round_ for round_ in cluster.training.rounds.values()}
    harmful = [fault for fault in scenario.faults if fault.kind not in HARMLESS_TO_THE_BUDGET]
    struck = {f"job-worker-{fault.node}" for fault in harmful if fault.kind not in ("bug", "hang", "bad gpu", *DAMAGE)}
    if "suspend" in {fault.kind for fault in harmful} or cluster.condition != rules.SUCCEEDED:
        struck |= {pod.name for pod in cluster.everyone if pod.deleted}
    assert history.restarts <= scenario.max_restarts + 1, "more restarts than the budget"
    preemptions = scenario.options.get("max_preemptions")
    assert history.preemptions <= (preemptions or 0) + 1, "more preemptions than the budget"
    for round_ in history.rounds:
        had_bug, failure = round_.number in real and real[round_.number].had_bug, round_.failure
        is_charged = round_.spends_restart or round_.spends_preemption
        if failure and "all its pods" in failure.summary:
            had_workers = round_.number in real and real[round_.number].is_whole
            assert len(struck) >= round_.nodes or not had_workers, "a loss passed for a suspension"
            assert not is_charged, "a suspension was charged"
        elif failure and failure.kind in (FailureKind.NODE_LOST, FailureKind.PREEMPTED):
            # A controller that is cut off cannot tell that from the loss of all others.
            if "the network" not in failure.summary or not {"partition", "abandon"} & {fault.kind for fault in harmful}:
                assert failure.node in struck, f"the wrong node is blamed: {failure.summary}"
                assert not is_charged or round_.nodes - len(struck) < scenario.low, "a free loss was charged"
            assert is_charged or round_.nodes + len(round_.spares) > scenario.low, "a loss below the minimum was free"
            assert len({*round_.spares}) + round_.nodes <= scenario.high, "a node counts twice"
            assert not round_.spends_restart or preemptions is None, "a loss spent a restart"
        elif failure:
            assert round_.spends_restart, "a fault was free"
            assert had_bug or struck, f"a failure with no fault: {failure.summary}"
        else:
            assert not is_charged, "a resize was charged"
    if "error.pb" in cluster.result_files():
        assert harmful or None in scenario.arrivals.values(), (
            f"an error, though nothing went wrong: {cluster.result_files()}"
        )
        is_spent = history.restarts > scenario.max_restarts or history.preemptions > (preemptions or 0)
        assert history.startup_failure or is_spent, "an error with restarts left"
