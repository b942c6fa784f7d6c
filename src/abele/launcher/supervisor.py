"""Starting a job's processes on this machine, and ending all of them when one fails."""

import contextlib
import json
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from abele.launcher.job import Job
from abele.launcher.output import LabelledStream
from popdist import Launch

_GRACE_SECONDS = 5
_POLL_SECONDS = 0.1
_KEPT_BYTES = 1 << 14
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How JAX says, as it ends a process, that the job is lost, and which processes fell silent.
_JOB_IS_LOST = b"JAX distributed service detected fatal errors"
_SILENT_TASKS = re.compile(rb"tasks are unhealthy[^\n]*\n((?:\S*\d\n)+)")


def supervise(job: Job, script: Sequence[str], is_module: bool) -> int:
    """Run this machine's instances of `script` to their end. Returns the exit status for the job."""
    signals: list[int] = []
    for number in _STOPPING_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    instances = _Instances(job)
    try:
        instances.start(script, is_module)
        while instances.are_running() and not instances.failed() and not signals:
            instances.relay(_POLL_SECONDS)
        failed = instances.failed()
        if signals:
            instances.interrupt(signals)
        elif failed:
            instances.stop()
        instances.drain()
    finally:
        instances.kill()
    if signals:
        return 128 + signals[0]
    for instance, status in failed.items():
        print(f"abele: {instances.describe_failure(instance, status)}", file=sys.stderr)
    return next((status if status > 0 else 128 - status for status in failed.values()), 0)


class _Instances:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._pipes = selectors.DefaultSelector()
        self._out, self._errors = LabelledStream(sys.stdout.buffer), LabelledStream(sys.stderr.buffer)
        self._last_words = dict.fromkeys(job.here, b"")

    def start(self, script: Sequence[str], is_module: bool) -> None:
        job = self._job
        # The writing end stays open for as long as this process lives.
        lifeline, _ = os.pipe()
        for position, (instance, gpu) in enumerate(job.here.items()):
            settings = {
                "coordinator": job.coordinator,
                "gpu": gpu,
                "is_across_hosts": len(job.here) < job.instances,
                "lifeline": lifeline,
                "is_module": is_module,
            }
            # In a session of its own, an instance can be signalled together with its children.
            process = self._processes[instance] = subprocess.Popen(
                [sys.executable, "-uPm", "abele.launcher.instance", json.dumps(settings), *script],
                env=os.environ | Launch(job.instances, instance, job.replicas).environment(),
                stdin=subprocess.DEVNULL if instance else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[lifeline],
                start_new_session=True,
            )
            _give_own_cores(process.pid, position, len(job.here))
            for pipe, stream in ((process.stdout, self._out), (process.stderr, self._errors)):
                assert pipe is not None
                self._pipes.register(pipe, selectors.EVENT_READ, (instance, stream))

    def are_running(self) -> bool:
        return any(process.poll() is None for process in self._processes.values())

    def failed(self) -> dict[int, int]:
        """The status of each instance that has ended badly."""
        return {instance: p.returncode for instance, p in self._processes.items() if p.poll()}

    def relay(self, seconds: float) -> bool:
        """Pass on the output that comes within `seconds`. Returns whether there was any."""
        ready = self._pipes.select(seconds)
        for key, _ in ready:
            instance, stream = key.data
            if data := os.read(key.fd, 1 << 16):
                stream.take(instance, data)
            else:
                self._pipes.unregister(key.fileobj)
            if stream is self._errors:
                self._last_words[instance] = (self._last_words[instance] + data)[-_KEPT_BYTES:]
        self._out.show_unfinished()
        self._errors.show_unfinished()
        return bool(ready)

    def stop(self) -> None:
        """Ask the instances to end, and give them a little while."""
        self._signal(signal.SIGTERM)
        self._wait_briefly()

    def interrupt(self, signals: list[int]) -> None:
        """Pass a signal on. The first instance may then be saving its work, so only a second one kills it."""
        self._signal(signals[0])
        self._wait_briefly()
        first = next(iter(self._processes.values()))
        if first.poll() is None and len(signals) == 1:
            print("abele: waiting for the script to end. Press Ctrl-C again to kill it.", file=sys.stderr)
            while first.poll() is None and len(signals) == 1:
                self.relay(_POLL_SECONDS)

    def _wait_briefly(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.are_running() and time.monotonic() < deadline:
            self.relay(_POLL_SECONDS)

    def drain(self) -> None:
        """End whatever is left, and pass on the last of the output."""
        self.kill()
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.relay(0) and time.monotonic() < deadline:
            pass
        self._out.finish()
        self._errors.finish()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        while self._processes:
            self._processes.popitem()[1].wait()

    def describe_failure(self, instance: int, status: int) -> str:
        words = self._last_words[instance]
        if _JOB_IS_LOST not in words:
            end = f"failed with status {status}" if status > 0 else f"was killed by signal {-status}"
            return f"instance {instance} {end}."
        if silent := _SILENT_TASKS.search(words):
            lost = ", ".join(re.findall(r"\d+", silent[1].decode()))
            return f"instance {instance} stopped, because instance {lost} no longer answers."
        if b"DEADLINE_EXCEEDED" in words:
            return f"instance {instance} gave up waiting for the others at {self._job.coordinator}."
        return (
            f"instance {instance} stopped, because instance 0 no longer answers at {self._job.coordinator}."
        )

    def _signal(self, number: int) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)


def _give_own_cores(process: int, position: int, count: int) -> None:
    """XLA starts a thread for each core that it may use, and they would spin in each other's way."""
    if hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) >= count:
            os.sched_setaffinity(
                process, cores[position * len(cores) // count : (position + 1) * len(cores) // count]
            )
