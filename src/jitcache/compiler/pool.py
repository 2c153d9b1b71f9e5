"""Start, reuse and time the compile workers. Each thread that compiles has one to itself."""

import atexit
import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from jitcache import settings
from jitcache.compiler.toolchain import Toolchain
from jitcache.errors import CompileError, ToolchainError
from jitcache.process import state
from jitcache.wording import byte_size

MEMORY_LIMIT = 8 << 30

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "worker.py")


class Worker:
    def __init__(self, toolchain: Toolchain) -> None:
        arguments = [toolchain.library, toolchain.builtins, str(os.getpid()), str(MEMORY_LIMIT)]
        # A socket, because writing to a dead worker's pipe would kill a host that does not ignore SIGPIPE.
        try:
            self.channel, theirs = socket.socketpair()
        except OSError as error:
            raise ToolchainError(f"cannot open a socket for the compile worker: {error}.") from None
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-I", "-S", _SCRIPT, *arguments],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",  # -lineinfo writes the working directory into the cubin
                    env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""), "MALLOC_ARENA_MAX": "1"},
                    start_new_session=True,  # out of reach of Ctrl-C and of signals to the group
                )
            except OSError as error:
                self.channel.close()
                raise ToolchainError(f"cannot start the compile worker with {sys.executable!r}: {error}.") from None

    def ask(self, request: tuple[Any, ...], timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        self.channel.settimeout(max(timeout, 0.001))
        self.channel.sendall(marshal.dumps(request), socket.MSG_NOSIGNAL)
        size = int.from_bytes(self._receive(8, deadline), "little")
        return marshal.loads(self._receive(size, deadline))

    def _receive(self, size: int, deadline: float) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self.channel.settimeout(max(deadline - time.monotonic(), 0.001))
            chunk = self.channel.recv(size - len(data))
            if not chunk:
                raise ConnectionResetError
            data += chunk
        return data

    def stop(self) -> int:
        self.channel.close()
        self.process.kill()
        return self.process.wait()

    def disown(self) -> None:
        """A forked child must not share its parent's workers, nor stop them when it exits."""
        self.channel.close()
        self.process.returncode = 0


def ask(toolchain: Toolchain, request: tuple[Any, ...], doing: str) -> Any:
    """Call a method of `worker.Nvrtc`. A worker that dies is replaced once: it may only have been signalled."""
    timeout = min(settings.current().compile_timeout, 1e6)
    worker = _take(toolchain)
    for last_try in (False, True):
        try:
            succeeded, result = worker.ask(request, timeout)
        except TimeoutError:
            worker.stop()
            raise CompileError(
                f"{doing} took over {timeout:g} s and was stopped.\n"
                "  Look for runaway templates or unrolling, or raise JITCACHE_COMPILE_TIMEOUT."
            ) from None
        except ConnectionError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(1)
            status = worker.stop()
            if last_try:
                raise CompileError(_explain_death(toolchain, doing, status)) from None
            worker = Worker(toolchain)
        except BaseException:
            worker.stop()
            raise
        else:
            break
    if not succeeded:
        worker.stop()
        raise ToolchainError(f"{doing} failed in {toolchain.library}: {result}.\n  Reinstall that NVRTC.")
    if isinstance(result, dict) and "failure" in result:
        worker.stop()  # a failed compile may leave NVRTC out of memory or half unwound
    else:
        state.idle_workers.setdefault(toolchain, []).append(worker)
    return result


def prepare(toolchain: Toolchain) -> None:
    """Have a worker loading NVRTC while the caller takes its lock."""
    state.idle_workers.setdefault(toolchain, []).append(_take(toolchain))


def _take(toolchain: Toolchain) -> Worker:
    while True:
        try:
            worker = state.idle_workers.get(toolchain, []).pop()
        except IndexError:
            return Worker(toolchain)
        if worker.process.poll() is None:
            return worker
        worker.stop()


def _explain_death(toolchain: Toolchain, doing: str, status: int) -> str:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return (
        f"{doing} killed {toolchain} twice ({how}).\n"
        f"  Very deep nesting does that, and so does a compile that needs over {byte_size(MEMORY_LIMIT)}."
    )


@atexit.register
def stop_idle() -> None:
    while state.idle_workers:
        for worker in state.idle_workers.popitem()[1]:
            worker.stop()
