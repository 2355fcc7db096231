"""The training operator's part, after `pytorchjob_controller.go`, `elastic.go` and `core/job.go` of release 1.9."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time

import psutil

from . import rules
from .flyte import Result, wait_until
from .forked import ForkedCommand
from .hosts import Hosts, free_port, has_namespaces


class Pod:
    def __init__(self):
        self.deleted, self.restarts, self.code, self.restart_at = False, 0, None, None
        # It outlives the pod's containers.
        self.shm = tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)

    def start(self, process):
        self.process = process
        self.started = time.time()
        self.code = self.restart_at = None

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
        shutil.rmtree(self.shm, ignore_errors=True)


class Job:
    """A PyTorchJob, or the plain pod of a one-node task."""

    def __init__(self, attempt, own_network=False, environment=None, prefix=(), speed=1, forked=False, setup="true"):
        """`speed` shortens the waits before a container restarts. `setup` is a shell line for each container's start.

        A `forked` container is a fork of this process, and not a new interpreter.
        """
        self.attempt, self._prefix, self._extra = attempt, list(prefix), environment or {}
        self._forked = forked
        self._setup = setup
        custom = attempt.template.custom or {}
        self._elastic = custom.get("elasticConfig")
        self._rules, self._speed = rules.Rules(custom), speed
        self.replicas = self._rules.replicas
        self.hosts, self.port = Hosts(attempt.folder, self.replicas, own_network), free_port()
        self.pods, self.exits, self.result, self.files_at_result = {}, [], None, None
        self.unschedulable, self.strays, self.condition, self._is_suspended = set(), [], None, False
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
            self._is_suspended = False
            for index in indexes or range(self.replicas):
                self.unschedulable.discard(index)
                self.pods[index] = Pod()
                self._start_container(index)
        return self

    def _start_container(self, index):
        name, pod = f"job-worker-{index}", self.pods[index]
        self.hosts.publish(index, name)
        command = self._prefix + self.attempt.command
        environment = self.attempt.environment | self._variables(name) | self._extra
        folder = self.attempt.folder
        if self._forked:
            enter_pod = functools.partial(self.hosts.enter, index, pod.shm, self._setup)
            pod.start(ForkedCommand(command, environment, folder, self._log_file(index), enter_pod))
            return
        command = self.hosts.wrap(index, pod.shm, self._setup, command)
        with open(self._log_file(index), "a") as log:
            pod.start(
                subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True)
            )

    def suspend(self):
        """Returns when all pods are gone. `start` resumes the job."""
        with self._lock:
            self._is_suspended = True
            for index in self.pods:
                self.delete(index, signal.SIGTERM, replace=False)
        wait_until(lambda: not self.pods, "the pods to go")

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
                for index, pod in self.pods.items():
                    if pod.code is None and (code := pod.process.poll()) is not None:
                        pod.code = code
                        self.exits.append((index, code))
                self._judge()
                for index, pod in list(self.pods.items()):
                    if pod.code is not None:
                        self._after_exit(index, pod)

    def _judge(self):
        # A plain pod that is being deleted has not ended until its container has.
        pods = [pod for pod in self.pods.values() if self._elastic or pod.code is not None]
        if self.condition or self._is_suspended or not (condition := self._rules.condition(pods)):
            return
        self.condition, self.files_at_result = condition, self.attempt.result_files
        self.result = self.attempt.read() if condition == rules.SUCCEEDED else Result(error=condition, retryable=True)
        for index, pod in self.pods.items() if self._rules.deletes_running_pods(condition) else ():
            if pod.code is None:
                self.delete(index, signal.SIGTERM)

    def _after_exit(self, index, pod):
        is_replaced = self._rules.replaces and not self.condition
        if is_replaced and not pod.deleted:
            pod.restart_at = pod.restart_at or time.monotonic() + rules.restart_delay(pod.restarts) / self._speed
            if time.monotonic() >= pod.restart_at:
                pod.restarts += 1
                self._start_container(index)
            return
        self.pods.pop(index).kill()
        if is_replaced and index not in self.unschedulable:
            self.start(index)
        else:
            self.hosts.forget(index)

    def finish(self, timeout=150):
        """Flyte's result, taken when the operator gave its own, once all pods have left by themselves."""

        def is_over():
            with self._lock:
                return self.result and not self.pods

        wait_until(is_over, "the job to end", timeout)
        return self.result


def run(attempt, **options):
    with Job(attempt, **options) as job:
        job.start().finish()
    return job
