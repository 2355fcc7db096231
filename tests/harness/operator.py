"""The training operator's part, after `pytorchjob_controller.go`, `elastic.go` and `core/job.go` of release 1.9."""

import contextlib
import signal
import subprocess
import threading
import time

import psutil

from .flyte import Verdict, wait_until
from .hosts import Hosts, free_port, has_namespaces


class Pod:
    def __init__(self, command, environment, folder, log):
        self.started, self.deleted, self.restarts = time.time(), False, 0
        with open(log, "a") as output:
            self.process = subprocess.Popen(
                command, env=environment, cwd=folder, stdout=output, stderr=output, start_new_session=True
            )

    def tree(self):
        """The container's processes, its own first."""
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self.process.pid)
            return ([] if has_namespaces() else [top]) + top.children(recursive=True)
        return []

    def signal(self, number, everyone=True):
        if self.process.poll() is None:
            for process in self.tree()[: None if everyone else 1]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()


class Job:
    """A PyTorchJob, or the plain pod of a one-node task."""

    def __init__(self, attempt, own_network=False, environment=None, prefix=()):
        self.attempt, self._prefix, self._extra = attempt, list(prefix), environment or {}
        custom = attempt.template.custom or {}
        self._elastic = custom.get("elasticConfig")
        self.replicas = custom.get("workerReplicas", {}).get("replicas", 1)
        self._replaces = custom.get("workerReplicas", {}).get("restartPolicy") == "RESTART_POLICY_ON_FAILURE"
        self._backoff_limit = custom.get("runPolicy", {}).get("backoffLimit")
        self.hosts, self.port = Hosts(attempt.folder, self.replicas, own_network), free_port()
        self.pods, self.exits, self.verdict, self.files_at_verdict = {}, [], None, None
        self.unschedulable, self.strays = set(), []
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._controller = threading.Thread(target=self._control, daemon=True)
        self._controller.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._closed.set()
        self._controller.join()
        for pod in [*self.pods.values(), *self.strays]:
            pod.kill()
        self.hosts.close()
        if kind:
            print(*(f"--- worker {index}\n{self.log(index)[-6000:]}" for index in range(self.replicas)), sep="\n")

    def _variables(self, name):
        if not self._elastic:
            return {}
        return {
            "_F_WN": name,
            "PET_RDZV_ENDPOINT": f"{'job-worker-0' if has_namespaces() else '127.0.0.1'}:{self.port}",
            "PET_RDZV_BACKEND": "c10d",
            "PET_NNODES": f"{self._elastic['minReplicas']}:{self._elastic['maxReplicas']}",
            "PET_NPROC_PER_NODE": str(self._elastic["nprocPerNode"]),
            "PET_MAX_RESTARTS": str(self._elastic.get("maxRestarts", 0)),
        }

    def start(self, *indexes):
        with self._lock:
            for index in indexes or range(self.replicas):
                name, folder = f"job-worker-{index}", self.attempt.folder
                self.unschedulable.discard(index)
                self.pods[index] = Pod(
                    self.hosts.wrap(index, name, self._prefix + self.attempt.command),
                    self.attempt.environment | self._variables(name) | self._extra,
                    folder,
                    self._log_file(index),
                )
        return self

    def _log_file(self, index):
        return self.attempt.folder / f"attempt-{self.attempt.number}-worker-{index}.log"

    def log(self, index=0):
        return self._log_file(index).read_text(errors="replace") if self._log_file(index).exists() else ""

    def delete(self, index, number=signal.SIGKILL, replace=True):
        """A deleted pod's replacement counts against no backoff limit."""
        with self._lock:
            if not replace:
                self.unschedulable.add(index)
            self.pods[index].deleted = True
            self.pods[index].signal(number, everyone=number != signal.SIGTERM)

    def abandon(self, index):
        """The API server forgets a pod whose machine is out of reach, though it may still run there."""
        with self._lock:
            self.strays.append(self.pods.pop(index))
            return self.strays[-1]

    def _control(self):
        while not self._closed.wait(0.02):
            with self._lock:
                for index, pod in list(self.pods.items()):
                    if (code := pod.process.poll()) is not None:
                        del self.pods[index]
                        self._on_exit(index, pod, code)
                        self.exits.append((index, code))

    def _on_exit(self, index, pod, code):
        if code == 0:
            self._conclude(self.attempt.read())
        elif not self._replaces:
            self._conclude(Verdict(error=f"Job failed: worker {index} exited with {code}", retryable=True))
        elif index in self.unschedulable:
            self.hosts.forget(index)
        elif self.verdict is None:
            self.start(index)
            self.pods[index].restarts = 0 if pod.deleted else pod.restarts + 1
            if self._backoff_limit and sum(each.restarts for each in self.pods.values()) >= self._backoff_limit:
                self._conclude(Verdict(error="Job failed: backoff limit reached", retryable=True))

    def _conclude(self, verdict):
        if self.verdict is None:
            self.files_at_verdict, self.verdict = self.attempt.verdict_files, verdict

    def finish(self, timeout=150):
        """Flyte's verdict, taken when the operator gave its own, once all pods have left by themselves."""

        def is_over():
            with self._lock:
                return self.verdict and not self.pods

        wait_until(is_over, "the job to end", timeout)
        return self.verdict


def run(attempt, **options):
    with Job(attempt, **options) as job:
        job.start().finish()
    return job
