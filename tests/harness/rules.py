"""What training operator 1.9 and the kubelet do with a job's pods. The harness and the simulator both follow it."""

SUCCEEDED, POD_FAILED = "Succeeded", "1 Worker replica(s) failed"
BACKOFF = "reached the specified backoff limit"


class Rules:
    def __init__(self, custom):
        workers, policy = custom.get("workerReplicas", {}), custom.get("runPolicy", {})
        self.replicas = workers.get("replicas", 1)
        self.replaces = workers.get("restartPolicy") == "RESTART_POLICY_ON_FAILURE"
        self._backoff_limit = policy.get("backoffLimit")
        self._cleans = policy.get("cleanPodPolicy") in ("CLEANPOD_POLICY_RUNNING", "CLEANPOD_POLICY_ALL")

    def condition(self, pods):
        """How the job has ended, if it has. Each pod has `code`, `deleted` and `restarts`."""
        if any(pod.code == 0 for pod in pods):
            # Even one that is being deleted.
            return SUCCEEDED
        if not self.replaces:
            return POD_FAILED if any(pod.deleted or pod.code for pod in pods) else None
        return BACKOFF if self._backoff_limit and sum(pod.restarts for pod in pods) >= self._backoff_limit else None

    def deletes_running_pods(self, condition):
        """Otherwise they run on, since Flyte does not delete the last attempt's job."""
        return self._cleans or condition == BACKOFF


def restart_delay(restarts):
    """Of a container that has failed. A pod that is made again starts with a count of 0."""
    return [1, 14, 25][restarts] if restarts < 3 else min(300, 5 * 2**restarts)
