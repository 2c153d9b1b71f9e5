"""Branches, calls and exits."""

from jitcache.driver_api import Error
from jitcache.emulator import syscalls
from jitcache.emulator.batch import Batch, Frame
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.ptx import Function, JumpTable, Variable


@instruction("bra")
def branch(op: Decoder) -> Step:
    op.flag("uni")
    target = _label(op, op.operands[0])

    def step(batch: Batch) -> bool:
        batch.send((*batch.position[:-1], target), batch.active.mask)
        return True

    return step


@instruction("brx")
def indexed_branch(op: Decoder) -> Step:
    op.require("idx")
    op.flag("uni")
    index, table = op.reader(op.operands[0], "u32"), op.lookup(op.operands[1])
    if not isinstance(table, JumpTable):
        raise UnsupportedError(f"a branch through `{op.operands[1]}`")
    targets = [_label(op, name) for name in table.labels]

    def step(batch: Batch) -> bool:
        indices, active = batch.everywhere(index(batch)), batch.active.mask
        for chosen in sorted(set(indices[active].tolist())):
            if chosen >= len(targets):
                raise Fault(
                    Error.LAUNCH_FAILED, f"brx.idx was given the index {chosen}, and has {len(targets)} targets"
                )
            batch.send((*batch.position[:-1], targets[chosen]), active & (indices == chosen))
        return True

    return step


@instruction("ret", "exit")
def leave(op: Decoder) -> Step:
    op.flag("uni")

    def step(batch: Batch) -> bool:
        if op.opcode == "ret" and batch.frame.on_return:
            batch.frame.on_return(batch)
        else:
            batch.exit(batch.active.mask)
        return True

    return step


@instruction("trap")
def trap(op: Decoder) -> Step:
    def step(batch: Batch) -> None:
        raise Fault(Error.LAUNCH_FAILED, "the kernel trapped")

    return step


@instruction("call")
def call(op: Decoder) -> Step:
    op.flag("uni")
    returned, name, passed, *_ = (*([] if op.operands[0].startswith("(") else ["()"]), *op.operands, "()")
    callee = op.lookup(name)
    if not isinstance(callee, Function):
        raise UnsupportedError("calls through a function pointer")
    results, arguments = _variables(op, returned), _variables(op, passed)
    if not callee.body:
        return syscalls.bind(callee.name, arguments, results)

    def step(batch: Batch) -> bool:
        site, caller = batch.position, batch.frame
        frame = batch.enter(site, callee, caller.end)

        def on_return(batch: Batch) -> None:
            _copy(batch, frame, callee.returns, caller, results)
            batch.send((*site[:-1], site[-1] + 1), batch.active.mask)

        frame.on_return = on_return
        _copy(batch, caller, arguments, frame, callee.params)
        batch.send((*site, 0), batch.active.mask)
        return True

    return step


def _label(op: Decoder, name: str) -> int:
    target = op.lookup(name)
    if not isinstance(target, int):
        raise UnsupportedError(f"a branch to `{name}`")
    return target


def _variables(op: Decoder, operand: str) -> list[Variable]:
    found = [op.lookup(item) for item in op.items(operand)]
    variables = [each for each in found if isinstance(each, Variable)]
    if len(variables) < len(found):
        raise UnsupportedError("a call that passes values in registers")
    return variables


def _copy(batch: Batch, source: Frame, these: list[Variable], target: Frame, those: list[Variable]) -> None:
    stack, lanes = batch.local.rows, batch.active.lanes
    for this, that in zip(these, those, strict=False):
        size, start, to = min(this.size, that.size), source.addresses[this], target.addresses[that]
        stack[lanes, to : to + size] = stack[lanes, start : start + size]
