"""Runs a program on several threads, which wait for tasks and never for each other.

An instruction's tasks are dealt out in consecutive runs, one to each thread's queue. A thread takes from the front of
its own queue and then from the back of the others', so one that has lost its core is not missed. Whoever finishes an
instruction's last task starts the next instruction.
"""

from llvmlite import ir
from numba import types

from unmoor.backends.cpu.kernels.language import I8, I32, I64, TARGET, Emitter, Operand, inline, primitive
from unmoor.backends.cpu.kernels.pointer import address, cast, reader
from unmoor.backends.cpu.records import QUEUE_STRIDE, Crew, Instruction, Pointer

_read_instruction, _INSTRUCTION_SLOTS = reader(Instruction), len(Instruction._fields)
_SPINS = 4000  # before a waiting thread starts to nap, which lends its core to whoever holds things up
_NAPS = 40  # before an idle helper goes back to sleep for good


def _cell(b: Emitter, pointer: Operand) -> ir.Value:
    return b.bitcast(pointer.value, I64.as_pointer())


@primitive(types.int64)
def _observe(b: Emitter, cell: Operand) -> ir.Value:
    return b.load_atomic(_cell(b, cell), "acquire", 8)


@primitive(types.none)
def _publish(b: Emitter, cell: Operand, value: Operand) -> None:
    b.store_atomic(b.scalar(value), _cell(b, cell), "release", 8)


@primitive(types.int64)
def _subtract(b: Emitter, cell: Operand, amount: Operand) -> ir.Value:
    return b.sub(b.atomic_rmw("sub", _cell(b, cell), b.scalar(amount), "acq_rel"), b.scalar(amount))


@primitive(types.boolean)
def _replace(b: Emitter, cell: Operand, old: Operand, new: Operand) -> ir.Value:
    return b.extract_value(b.cmpxchg(_cell(b, cell), b.scalar(old), b.scalar(new), "acq_rel", "acquire"), 1)


@primitive(types.none)
def _pause(b: Emitter) -> None:
    if TARGET.has("sse2"):
        b.invoke_named("llvm.x86.sse2.pause", ir.VoidType())
    elif TARGET.has("neon"):  # a barrier takes about as long as x86's pause; Arm's own hint takes no time
        b.invoke_named("llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(types.none)
def _nap(b: Emitter) -> None:
    b.invoke_named("usleep", I32, I32(20))


@primitive(types.none)
def _call(b: Emitter, kernel: Operand, record: Operand, task: Operand, scratch: Operand) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64, I8.as_pointer()])
    b.call(b.inttoptr(kernel.value, kind.as_pointer()), [record.value, b.scalar(task), scratch.value])


@inline
def _start(crew: Crew, at: Pointer, scratch: Pointer) -> None:
    """Runs instructions until one has tasks to share out, or the program ends."""
    while True:
        instruction = _read_instruction(at)
        if not instruction.kernel:
            break
        tasks = -(-instruction.size[0] // instruction.grain) * instruction.parts
        _publish(crew.current, address(at))
        if tasks > 1:
            _publish(crew.unfinished, tasks)
            for thread in range(crew.threads):
                first, end = tasks * thread // crew.threads, tasks * (thread + 1) // crew.threads
                _publish(crew.queues + thread * QUEUE_STRIDE, first << 32 | end)
            return
        if tasks:
            _call(instruction.kernel, instruction.record, 0, scratch)
        at += _INSTRUCTION_SLOTS
    _publish(crew.current, 0)


@inline
def _has_tasks(state: int) -> bool:
    return state >> 32 < state & 0xFFFFFFFF


@inline
def _drain(crew: Crew, thread: int, scratch: Pointer) -> None:
    """Works until no queue has a task."""
    while True:
        finished, at = 0, crew.current
        for other in range(thread, thread + crew.threads):
            queue = crew.queues + other % crew.threads * QUEUE_STRIDE
            state, own = _observe(queue), other == thread
            while _has_tasks(state):
                if _replace(queue, state, state + (1 << 32) if own else state - 1):
                    if not finished:  # the instruction cannot change while this thread holds one of its tasks
                        at = cast(_observe(crew.current), at)
                    instruction = _read_instruction(at)
                    task = state >> 32 if own else (state & 0xFFFFFFFF) - 1
                    _call(instruction.kernel, instruction.record, task, scratch)
                    finished += 1
                state = _observe(queue)
        if not finished or _subtract(crew.unfinished, finished):
            return
        _start(crew, at + _INSTRUCTION_SLOTS, scratch)


@inline
def _work(crew: Crew, thread: int, scratch: Pointer, patience: int) -> None:
    """Returns once no program is running and it has waited `patience` times."""
    waits = 0
    while waits < patience or _observe(crew.current):
        if _has_tasks(_observe(crew.queues + thread * QUEUE_STRIDE)):
            _drain(crew, thread, scratch)
            waits = 0
        elif waits < _SPINS:
            _pause()
        else:
            _nap()
        waits += 1


def lead(crew: Crew, program: int, scratch: Pointer) -> None:
    _start(crew, cast(program, "i64"), scratch)
    _drain(crew, 0, scratch)
    _work(crew, 0, scratch, 0)


def assist(crew: Crew, thread: int, scratch: Pointer) -> None:
    _work(crew, thread, scratch, _SPINS + _NAPS)
