"""A whole forward pass as one native call, which any number of threads may join at any time.

Each thread works through its own share of an operation's tasks, which keeps its reads of the weights consecutive, and
then takes what the others have left. Threads wait for tasks, never for each other: a late one holds nobody up.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

from handrail.runners.fused.formats import Format
from handrail.runners.fused.jit import I64, Code, Function, Module, Pointer, Target, Value, Variable
from handrail.runners.fused.kernels.attention import define_attention
from handrail.runners.fused.kernels.low_rank import lower, lower_tasks
from handrail.runners.fused.kernels.matmul import DEEPEST, define_matmul, matmul_tasks
from handrail.runners.fused.kernels.records import Fields, Kind, Op, Step, rows_of
from handrail.runners.fused.kernels.rowwise import gather, norm, rotate
from handrail.runners.fused.shape import Shape

_LINE = 8  # counters in a cache line
_SPINS = 200  # before a waiting thread offers its core to whichever thread it is waiting for


def counter_count(ops: int, threads: int) -> int:
    return _LINE + ops * threads


@lru_cache(maxsize=16)
def compile_forward(
    target: Target, shape: Shape, formats: tuple[Format, ...], adapted: bool
) -> Callable[[int, int], None]:
    module = Module(target)
    forward = define_forward(module, shape, formats, adapted)
    return module.compile().function(forward)


def define_forward(module: Module, shape: Shape, formats: Sequence[Format], adapted: bool) -> Function:
    """forward(step, thread). Only a model `adapted` by a LoRA waits for that kernel to compile."""
    others = {
        Kind.NORM: module.define(norm, shape),
        Kind.ROTATE: module.define(rotate, shape),
        Kind.ATTEND: define_attention(module, shape),
        Kind.GATHER: module.define(gather, shape),
    }
    if adapted:
        others[Kind.LOWER] = module.define(lower, shape)
    matmul = define_matmul(module, formats, shape.row_stride, max(shape.hidden, DEEPEST))
    return module.define(_forward, shape, matmul, [others[kind] for kind in sorted(others)])


def _forward(
    code: Code, shape: Shape, matmul: Function, others: Sequence[Function], record: Value, thread: Value
) -> None:
    step = Fields(Step, record)
    finished, earlier = step.counters.pointer(I64), Variable(code.integer(0))
    for index in code.range(0, step.op_count):
        op = Fields(Op, step.ops, index)
        rows, tasks = rows_of(op, step), _tasks(code, shape, op, step)
        with code.when(op.waits > 0):
            _wait(code, step, finished, earlier.get())
        done = Variable(code.integer(0))
        for turn in code.range(0, step.threads):
            owner = (thread + turn) % step.threads
            start, stop = (tasks * owner).ceil_div(step.threads), (tasks * (owner + 1)).ceil_div(step.threads)
            claimed = finished + (owner * step.op_count + index + _LINE)
            task = Variable(start + code.load_acquire(claimed))
            with code.when(task.get() < stop):
                task.set(start + code.fetch_add(claimed, 1))
            for _ in code.loop(lambda: task.get() < stop):  # noqa: B023
                with code.when(op.kind.equals(Kind.MATMUL.value)):
                    code.call(matmul, op.address, rows, task.get())
                code.call_one(op.kind - 1, others, op.address, record, task.get())
                done.set(done.get() + 1)
                task.set(start + code.fetch_add(claimed, 1))
        with code.when(done.get() > 0):
            code.fetch_add(finished, done.get())
        earlier.set(earlier.get() + tasks)
    with code.when(thread.equals(0)):
        _wait(code, step, finished, earlier.get())


def _tasks(code: Code, shape: Shape, op: Fields, step: Fields) -> Value:
    tasks = Variable(rows_of(op, step))
    with code.when(op.kind.equals(Kind.MATMUL.value)):
        tasks.set(matmul_tasks(op, tasks.get()))
    with code.when(op.kind.equals(Kind.LOWER.value)):
        tasks.set(lower_tasks(op, tasks.get()))
    with code.when(op.kind.equals(Kind.ATTEND.value)):
        tasks.set(step.span_count * shape.kv_heads)
    with code.when(op.kind.equals(Kind.GATHER.value)):
        tasks.set(2)
    return tasks.get()


def _wait(code: Code, step: Fields, finished: Pointer, count: Value) -> None:
    spins = Variable(code.integer(0))
    for _ in code.loop(lambda: code.load_acquire(finished) < count):
        code.pause()
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            code.call_address(step.give_way)
