"""A whole forward pass as one native call, which any number of threads may join at any time.

Each thread works through its own share of an operation's tasks, which keeps its reads of the weights consecutive, and
then steals what the others have left. Threads wait for tasks to finish, never for each other, so a thread that arrives
late holds nobody up.
"""

import ctypes
import queue
import sys
import threading
from collections.abc import Sequence

from handrail.runners.fused.disk_cache import DiskCache
from handrail.runners.fused.jit import Compiled, compile_kernel
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.language.arguments import I64Ptr, Int, Record, Struct, integers
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import Pointer, Value
from handrail.runners.fused.machine import Target

_LINE = 8  # counters in a cache line
_MOST_THREADS = 32
_THREAD_BYTES = 16 << 20
_SPINS = 200  # spins before a waiting thread yields its core


class Op(Struct):
    kernel: Int  # an index into the table that the pass was compiled for
    args: Struct  # that kernel's `Args`
    waits: Int  # whether all earlier operations must finish first
    logit_rows_only: Int
    copies: Int  # how many routed rows each row has become, or 1


class Launch(Struct):
    """The arguments of one forward pass, which runs the operations from `first` to `stop` on one batch."""

    ops: Op
    first: Int
    stop: Int
    batch: ForwardBatch
    threads: Int
    # Zeroed counters: one cache line for the tasks finished, then the tasks claimed for each thread's share of each op.
    counters: I64Ptr
    tasks: I64Ptr  # for each kernel of the table, the address of its `compile_task`
    yield_core: Int  # the address of `sched_yield` or its Windows equivalent


def forward(code: Code, table: Sequence[Kernel], *, launch: Launch, thread: Int) -> None:
    batch, threads = launch.batch, launch.threads
    finished, earlier = launch.counters, Variable(code.integer(0))
    for index in code.range(launch.first, launch.stop):
        op = launch.ops[index]
        rows = (op.logit_rows_only > 0).select(batch.logit_rows, batch.rows) * op.copies
        tasks = _num_tasks(code, table, op, batch, rows)
        with code.when(op.waits > 0):
            _wait(code, launch, finished, earlier.get())
        done = Variable(code.integer(0))
        for turn in code.range(0, (tasks > 0).select(threads, 0)):
            owner = (thread + turn) % threads
            start, stop = (tasks * owner).ceil_div(threads), (tasks * (owner + 1)).ceil_div(threads)
            claimed = finished + (owner * launch.stop + index + _LINE)
            task = Variable(start + code.load_acquire(claimed))
            with code.when(task.get() < stop):
                task.set(start + code.fetch_add(claimed, 1))
            for _ in code.loop(lambda: task.get() < stop):  # noqa: B023
                code.call_at(launch.tasks[op.kernel], _task, args=op.args, batch=batch, rows=rows, task=task.get())
                done.set(done.get() + 1)
                task.set(start + code.fetch_add(claimed, 1))
        with code.when(done.get() > 0):
            code.fetch_add(finished, done.get())
        earlier.set(earlier.get() + tasks)
    with code.when(thread.equals(0)):
        _wait(code, launch, finished, earlier.get())


def _num_tasks(code: Code, table: Sequence[Kernel], op: Op, batch: ForwardBatch, rows: Value) -> Value:
    tasks = Variable(code.integer(0))
    for index in code.switch(op.kernel, range(len(table))):
        kernel = table[index]
        tasks.set(kernel.num_tasks(code, kernel.Args(op.args.address), batch, rows))
    return tasks.get()


def compile_task(target: Target, kernel: Kernel, disk: DiskCache | None = None) -> Compiled:
    """Compile the function that runs one task of `kernel`. It is cached, so it can be compiled ahead of `forward`."""
    return compile_kernel(target, _task, kernel, disk=disk)


def _task(code: Code, kernel: Kernel, *, args: Struct, batch: ForwardBatch, rows: Int, task: Int) -> None:
    kernel.run(code, args=kernel.Args(args.address), batch=batch, rows=rows, task=task)


def _wait(code: Code, launch: Launch, finished: Pointer, count: Value) -> None:
    spins = Variable(code.integer(0))
    for _ in code.loop(lambda: code.load_acquire(finished) < count):
        code.pause()
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            code.call_address(launch.yield_core)


def default_threads(cores: int, weight_bytes: int) -> int:
    """Return how many threads to use for a model whose weights take `weight_bytes`.

    Threads synchronise about ten times in a layer, and each added thread makes that slower, so each must have enough
    weights to read in between. Beyond `_MOST_THREADS`, memory bandwidth is used up. Both limits are estimates, and
    were not measured on a large machine.
    """
    return min(cores, _MOST_THREADS, max(4, weight_bytes // _THREAD_BYTES))


class ThreadPool:
    """The threads that join the calling thread in each pass of a compiled `forward`.

    They sleep between passes, so an idle model costs nothing. They are separate from torch's threads.
    """

    def __init__(self, target: Target, table: Sequence[Kernel], size: int, disk: DiskCache | None = None) -> None:
        self._compiled, self._size = compile_kernel(target, forward, tuple(table), disk=disk), size
        self._tasks = [compile_task(target, kernel, disk) for kernel in table]
        self._addresses = integers(task.address for task in self._tasks)
        function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        self._yield_core = ctypes.cast(function, ctypes.c_void_p).value
        self._queues: list[queue.SimpleQueue[Record | None]] = [queue.SimpleQueue() for _ in range(1, size)]
        self._threads = [
            threading.Thread(target=self._work, args=(number, launches), name=f"handrail-kernels-{number}", daemon=True)
            for number, launches in enumerate(self._queues, 1)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, ops: Record, first: int, stop: int, batch: Record) -> None:
        """Run the operations from `first` to `stop` on `batch`, and return when they are done.

        A late thread may still enter the pass after that. The `Launch` record that it holds keeps the memory alive.
        """
        launch = Launch.record(
            ops=ops,
            first=first,
            stop=stop,
            batch=batch,
            threads=self._size,
            counters=integers([0]) * (_LINE + stop * self._size),
            tasks=self._addresses,
            yield_core=self._yield_core,
        )
        for launches in self._queues:
            launches.put(launch)
        self._compiled(launch=launch, thread=0)

    def close(self) -> None:
        for launches in self._queues:
            launches.put(None)
        for thread in self._threads:
            thread.join(timeout=1)  # this thread may have garbage-collected the handler, and be waiting for us

    def _work(self, number: int, launches: "queue.SimpleQueue[Record | None]") -> None:
        while (launch := launches.get()) is not None:
            self._compiled(launch=launch, thread=number)
            del launch  # or an idle thread would keep the last step's adapters in memory
