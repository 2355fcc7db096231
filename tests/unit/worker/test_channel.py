"""The two ends of the socket between a worker and its agent, with a plain fork in the worker's place."""

import asyncio
import os
import signal
import threading

from flytekitplugins.torchelastic.agent.channel import WorkerChannel
from flytekitplugins.torchelastic.protocol.messages import FlytekitIndex, StopAt
from flytekitplugins.torchelastic.worker.channel import Channel
from flytekitplugins.torchelastic.worker.protocol import Signalled

LONG = "x" * 2**22


def talk(worker, orders=(), is_listening=True):
    """Runs `worker` in a process of its own, which is then killed. Returns what its agent has heard."""

    async def agent():
        heard = []
        channel = WorkerChannel(heard.append)
        for order in orders:
            channel.send(order)
        if (pid := os.fork()) == 0:
            try:
                worker(Channel(channel.workers_fds[0]))
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        for fd in channel.workers_fds:
            os.close(fd)
        if is_listening:
            await asyncio.to_thread(os.waitpid, pid, 0)
        else:
            os.waitpid(pid, 0)
        channel.send(StopAt(1))
        channel.drain()
        channel.close()
        return [message.name for message in heard]

    return asyncio.run(agent())


def test_last_words_arrive_though_nobody_was_listening_and_a_write_has_failed_since():
    def worker(channel):
        channel.send(Signalled("last"))

    assert talk(worker, [FlytekitIndex(text=LONG)], is_listening=False) == ["last"]


def test_long_messages_stay_whole_between_threads_signal_handlers_and_forked_children():
    def worker(channel):
        def speak(name):
            channel.send(Signalled(name + channel.receive(FlytekitIndex).text))

        def interrupt():
            if (child := os.fork()) == 0:
                speak("child")
                os._exit(0)
            # A signal that arrived during the fork could have its handler run in the child too.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            speak("thread")
            os.waitpid(child, 0)

        signal.signal(signal.SIGUSR1, lambda *_: speak("handler"))
        speak("first")
        (thread := threading.Thread(target=interrupt)).start()
        speak("main")
        thread.join()

    heard = talk(worker, [FlytekitIndex(text=LONG)])
    assert sorted(name.removesuffix(LONG) for name in heard) == ["child", "first", "handler", "main", "thread"]
