"""The functions that the driver supplies to device code: `printf` and a failed `assert`."""

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import Access
from jitcache.emulator.batch import Batch
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.ptx import Variable, round_up

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([a-zA-Z%])")


class _Thread:
    """Checked reads of generic memory, on behalf of one lane."""

    def __init__(self, batch: Batch, lane: int) -> None:
        self.batch, self.lane = batch, lane

    def read(self, address: int, size: int) -> bytes:
        access = Access("read", "generic", np.array([self.lane]), np.array([address], np.int64), size)
        return self.batch.load(access).tobytes()

    def string(self, address: int) -> str:
        data = bytearray()
        while (byte := self.read(address + len(data), 1)) != b"\0":
            data += byte
        return data.decode(errors="replace")


def _printf(thread: _Thread, pattern: int, cursor: int) -> int:
    count = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal cursor, count
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        if kind not in "cdiouxXeEfFgGsp":
            raise UnsupportedError(f"{match[0]} in printf")
        code = "d" if kind in "eEfFgG" else "q" if kind in "sp" or length in ("l", "ll", "z") else "i"
        size = struct.calcsize(code)
        cursor, count = round_up(cursor, size) + size, count + 1
        (value,) = struct.unpack(code.upper() if kind in "ouxXp" else code, thread.read(cursor - size, size))
        if kind == "p":
            return hex(value)
        return f"%{flags}{kind}" % (thread.string(value) if kind == "s" else value)

    sys.stdout.write(_CONVERSION.sub(convert, thread.string(pattern)))
    return count


def _assert_failed(thread: _Thread, condition: int, file: int, line: int, *_: int) -> int:
    message = f"{thread.string(file)}:{line}: the assertion `{thread.string(condition)}` failed"
    raise Fault(Error.ASSERT, message, thread.lane)


_FUNCTIONS: dict[str, Callable[..., int]] = {"vprintf": _printf, "__assertfail": _assert_failed}


def bind(name: str, arguments: list[Variable], results: list[Variable]) -> Callable[[Batch], None]:
    if name not in _FUNCTIONS:
        raise UnsupportedError(f"the external function {name}")

    def step(batch: Batch) -> None:
        addresses = batch.frame.addresses
        for lane in batch.active.lanes:
            stack = batch.local.rows[lane]
            values = [int.from_bytes(stack[addresses[each] :][: each.size], "little") for each in arguments]
            returned = _FUNCTIONS[name](_Thread(batch, int(lane)), *values)
            for each in results:
                stack[addresses[each] :][: each.size] = list(returned.to_bytes(each.size, "little"))

    return step
