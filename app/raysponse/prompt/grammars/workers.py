"""A pool of subprocesses for work that a client's input can crash, stall or bloat.

llguidance recurses on the native stack and can't be interrupted, so nothing less than a process contains it.
Both ends are here: `run` is the parent's, and `serve` is the worker's.
"""

import asyncio
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import psutil
from anyio.lowlevel import RunVar

from raysponse.core.errors import ApiError, unavailable

MAX_WORKERS = 8
MAX_WORKERS_PER_TENANT = 2
MAX_IDLE_WORKERS = 3
CPU_LIMIT_S = 4.0  # Processor time, so that a busy machine doesn't make a good grammar look bad.
WAIT_LIMIT_S = 30.0  # For a worker to be free, and again for it to answer.
MEMORY_LIMIT_BYTES = 256 << 20  # Beyond what the worker holds once it has loaded the tokenizer.
STACK_BYTES = 1 << 20  # A replica compiles on threads of 8 MiB, and llguidance's own have 2 MiB.

_LENGTH = struct.Struct("!Q")

Result = TypeVar("Result", covariant=True)


class Task(Protocol[Result]):
    """Work that can be pickled and sent to a worker."""

    def load(self) -> None:
        """Does the setup that no client controls, outside the limits."""

    def run(self, report: Callable[[str], None]) -> Result:
        """Does the work. It reports each stage that it begins, so that a crash can be traced to one."""


@dataclass(frozen=True)
class Crash:
    """A task broke one of the worker's limits."""

    stage: str
    reason: str  # A clause.


@dataclass(frozen=True)
class _Stage:
    name: str


class _Worker:
    """The parent's handle on one process. It is tied to no event loop."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant  # The last to use it.
        self._socket, theirs = socket.socketpair()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),  # Ray extends the path at run time.
            "MALLOC_ARENA_MAX": "1",  # Each further arena reserves address space, which the memory limit counts.
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent, which may still have requests to finish.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def run(self, task: bytes) -> Any:
        reader, writer = await asyncio.open_unix_connection(sock=self._socket.dup())
        stage = None
        try:
            writer.write(task)
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                message = pickle.loads(await reader.readexactly(length))
                if not isinstance(message, _Stage):
                    return message
                stage = message.name
        except (asyncio.IncompleteReadError, ConnectionError):
            return await self._explain_exit(stage)
        finally:
            writer.transport.abort()

    def kill(self) -> None:
        self._process.kill()
        self._socket.close()
        threading.Thread(target=self._process.wait, daemon=True).start()

    async def _explain_exit(self, stage: str | None) -> Crash:
        status = await asyncio.to_thread(self._process.wait)
        if stage is None or status in (-signal.SIGKILL, -signal.SIGTERM):
            raise unavailable("The process that compiles grammars was lost. Try again.")
        if status == -signal.SIGPROF:
            return Crash(stage, f"it takes more than {CPU_LIMIT_S:g} seconds to compile")
        return Crash(stage, "it is too large, or nested too deeply")


class _Slots:
    """The right to use a worker. A tenant queues for its own share first, so its backlog is in nobody's way."""

    def __init__(self) -> None:
        self.total = asyncio.Semaphore(MAX_WORKERS)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def share(self, tenant: str) -> asyncio.Semaphore:
        return self._shares.setdefault(tenant, asyncio.Semaphore(MAX_WORKERS_PER_TENANT))


_SLOTS = RunVar[_Slots]("grammar_slots")
_IDLE: list[_Worker] = []  # Oldest first. All the models of a process share them.


async def run(task: Task[Result], tenant: str) -> Result | Crash:
    """Runs the task in a worker. Cancelling this kills the worker."""
    slots = _SLOTS.get(None) or _Slots()
    _SLOTS.set(slots)
    try:
        async with asyncio.timeout(WAIT_LIMIT_S) as waiting, slots.share(tenant), slots.total:
            waiting.reschedule(None)
            result: Result | Crash = await _run_now(pickle.dumps(task), tenant)
            return result
    except TimeoutError:
        message = "Too many schemas and grammars are waiting to be compiled. Try again shortly."
        raise ApiError(message, code="rate_limit_exceeded", status=429) from None


async def _run_now(task: bytes, tenant: str) -> Any:
    worker = _take_worker(tenant)
    is_reusable = False
    try:
        async with asyncio.timeout(WAIT_LIMIT_S):
            result = await worker.run(task)
        is_reusable = not isinstance(result, Crash)
        return result
    except TimeoutError:
        raise unavailable("The server is too busy to compile a grammar. Try again.") from None
    finally:
        if is_reusable:
            _IDLE.append(worker)
        else:
            worker.kill()
        if len(_IDLE) > MAX_IDLE_WORKERS:
            _IDLE.pop(0).kill()


def _take_worker(tenant: str) -> _Worker:
    """A worker changes tenants only when the pool is full, so one who crashes workers can't leave the rest cold."""
    for worker in [worker for worker in _IDLE if not worker.is_alive]:
        _IDLE.remove(worker)
        worker.kill()
    own = [worker for worker in _IDLE if worker.tenant == tenant]
    if not own and len(_IDLE) < MAX_IDLE_WORKERS:
        return _Worker(tenant)
    worker = own[-1] if own else _IDLE[0]
    _IDLE.remove(worker)
    worker.tenant = tenant
    return worker


def serve() -> None:
    """The worker's program. Its main thread only reads, and so sees at once when the parent is gone."""
    connection = socket.socket(fileno=sys.stdin.fileno())
    connection.setblocking(True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, even inside native code.
    threading.stack_size(STACK_BYTES)
    small_stack = ThreadPoolExecutor(1)
    incoming = connection.makefile("rb")
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        while True:
            task = pickle.load(incoming)
            _limit_memory(None)
            task.load()
            small_stack.submit(_work, task, connection)
    os._exit(0)


def _work(task: Task[object], connection: socket.socket) -> None:
    def send(message: object) -> None:
        data = pickle.dumps(message)
        connection.sendall(_LENGTH.pack(len(data)) + data)

    try:
        log = os.dup(sys.stderr.fileno())
        with open(os.devnull, "wb") as nowhere:  # A panic's message may quote the client's text.
            os.dup2(nowhere.fileno(), sys.stderr.fileno())
        _limit_memory(psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES)
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        result = task.run(lambda stage: send(_Stage(stage)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.dup2(log, sys.stderr.fileno())
        os.close(log)
        send(result)
    except BaseException:  # A panic in Rust is no Exception.
        os._exit(1)


def _limit_memory(limit: int | None) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if limit is None or (ceiling != resource.RLIM_INFINITY and limit > ceiling):
        limit = ceiling
    resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))
