"""A pod's command in a fork of the test's process, which saves it the seconds of importing flytekit and torch."""

import contextlib
import logging
import multiprocessing.context
import os
import signal
import sys
import tempfile
from importlib.metadata import entry_points

from flytekit import FlyteContextManager

from flytekitplugins.torchelastic.core import _cpython
from flytekitplugins.torchelastic.worker import ending

from .flyte import MODULE_PREFIX


class ForkedCommand(multiprocessing.context.ForkProcess):
    """It has what a pod needs of `subprocess.Popen`. The fork calls `enter_pod` first."""

    def __init__(self, command, environment, folder, log, enter_pod):
        super().__init__()
        (script,) = entry_points(group="console_scripts", name=command[0])
        self._main = script.load()
        self._command = command
        self._environment = environment
        self._folder = folder
        self._log = log
        self._enter_pod = enter_pod
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()

    def run(self):
        os.setsid()
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        _write_only_to(self._log)
        self._enter_pod()
        _forget_the_test()
        sys.argv[:] = self._command
        error = None
        try:
            self._main()
        except BaseException as raised:
            error = raised
        ending.clean_up(joins_threads=True)
        ending.end_copy(error)


def _write_only_to(log):
    """A socket that stayed open here would hide its closing from its peer."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            os.dup2(nothing, fd, inheritable=fd < 3)
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__
    sys.stdout.reconfigure(write_through=True)
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler:
                handler.stream = sys.stderr


def _forget_the_test():
    _cpython.forget_parents_clean_up()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    tempfile.tempdir = None
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    for name in [name for name in sys.modules if name.startswith(MODULE_PREFIX)]:
        del sys.modules[name]
    FlyteContextManager.initialize()
