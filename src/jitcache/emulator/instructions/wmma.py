"""`wmma`, which is what `mma.h` compiles to.

PTX leaves open which lane holds which element. Here the fragments are laid out as those of `mma.sync` are.
"""

from collections.abc import Callable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import Access
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.fragments import BYTES, Fragment
from jitcache.emulator.instructions.matrix import (
    multiply_accumulate,
    rows_reader,
    rows_writer,
    shape_of,
    warp_fragments,
)
from jitcache.emulator.instructions.memory import space_of
from jitcache.emulator.instructions.warp import whole_warp
from jitcache.emulator.values import WARP, dtype

_ALIGNMENT = 16  # bytes, of each row or column in memory


@instruction("wmma")
def wmma(op: Decoder) -> Step:
    action, (m, n, k) = op.require("load", "store", "mma"), shape_of(op)
    op.require("sync"), op.require("aligned")
    if (m, n) == (8, 8) and "f64" not in op.modifiers:
        raise UnsupportedError("wmma on 4-bit or 1-bit elements")
    kinds = [op.require(kind) for kind in list(op.modifiers) if kind in BYTES]
    if action == "mma":
        op.ignore("row|col")  # a load has already put its matrix in the one layout
        kinds = kinds if len(kinds) == 4 else [kinds[0], "f16", "f16", kinds[1]]
        return multiply_accumulate(op, warp_fragments((m, n, k), kinds))
    matrix, row_major = op.require("a", "b", "c", "d"), op.require("row", "col") == "row"
    if matrix in "ab":
        fragment = Fragment.operand(kinds[0], m if matrix == "a" else n, k)
    else:
        fragment = Fragment.accumulator(kinds[0], m, n)
    registers, address = op.operands[:2] if action == "load" else op.operands[1::-1]
    access = _accessor(op, fragment, address, by_rows=row_major != (matrix == "b"))  # B's fragment is its transpose
    items = op.items(registers)
    if action == "store":
        read = rows_reader(op, items, fragment.register_type)

        def store(batch: Batch) -> None:
            batch.touch(access(batch)._replace(kind="write", data=read(batch).view(f"u{BYTES[fragment.kind]}").ravel()))

        return whole_warp(store)
    write = rows_writer(op, items)

    def load(batch: Batch) -> None:
        rows = batch.load(access(batch)).view(dtype(fragment.register_type)).reshape(batch.active.count, -1)
        write(batch, np.tile(rows, len(items) // fragment.register_count))  # f16 operands always fill 8 registers

    return whole_warp(load)


def _accessor(op: Decoder, fragment: Fragment, operand: str, by_rows: bool) -> Callable[[Batch], Access]:
    """The read of every element of the active lanes' fragments."""
    space, size = space_of(op), BYTES[fragment.kind]
    length = fragment.columns if by_rows else fragment.rows
    read_start = op.address(operand, space)
    read_stride = op.reader(op.operands[2] if len(op.operands) > 2 else str(length), "u32")
    rows, columns = np.divmod(fragment.places, fragment.columns)
    major, minor = (rows, columns) if by_rows else (columns, rows)
    alignment = min(_ALIGNMENT, length * size)

    def access(batch: Batch) -> Access:
        active = batch.active
        starts = active.take(read_start(batch)).reshape(-1, WARP, 1)
        strides = active.take(read_stride(batch)).reshape(-1, WARP, 1).astype(np.int64) * size
        if (differing := (starts != starts[:, :1]) | (strides != strides[:, :1])).any():
            message = "the threads of a warp give wmma different addresses or strides"
            raise Fault(Error.ILLEGAL_INSTRUCTION, message, int(active.lanes[differing.argmax()]))
        if (off := (starts | strides) % alignment != 0).any():
            start, stride = starts.flat[off.argmax()], strides.flat[off.argmax()]
            message = f"misaligned matrix at {start:#x} with a stride of {stride} bytes: both must be multiples of"
            raise Fault(Error.MISALIGNED_ADDRESS, f"{message} {alignment}", int(active.lanes[off.argmax()]))
        addresses = starts + major * strides + minor * size
        return Access("read", space, np.repeat(active.lanes, major.shape[1]), addresses.ravel(), size)

    return access
