"""Turn one instruction into a step: the toolbox of the modules in `instructions/`."""

import re
from collections.abc import Callable

import numpy as np

from jitcache.emulator import ptx
from jitcache.emulator.batch import WINDOWS, Batch
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.ptx import Function, Instruction, Register, Variable, Vector
from jitcache.emulator.values import Values, cast, dtype, literal

Step = Callable[[Batch], bool | None]  # returns True if the active lanes have gone elsewhere
Reader = Callable[[Batch], Values]
Writer = Callable[[Batch, Values], None]
Builder = Callable[["Decoder"], Step]

_UNDEFINED = np.array([0xCDCDCDCDCDCDCDCD], np.uint64)
_builders: dict[str, list[tuple[Builder, tuple[str, ...]]]] = {}


def instruction(*opcodes: str, types: tuple[str, ...] = ()) -> Callable[[Builder], Builder]:
    """Register a builder for these opcodes; with `types`, only where the last modifier is one of them."""

    def register(builder: Builder) -> Builder:
        for opcode in opcodes:
            _builders.setdefault(opcode, []).append((builder, types))
        return builder

    return register


def decode(source: Instruction) -> tuple[Step, "Decoder"]:
    """The step, and the decoder that has noted which registers it reads and writes."""
    name = ".".join((source.opcode, *source.modifiers))
    for builder, types in _builders.get(source.opcode, []):
        if not types or (source.modifiers and source.modifiers[-1] in types):
            decoder = Decoder(source)
            step = builder(decoder)
            if decoder.modifiers:  # a modifier that nothing asked about could change the meaning
                raise UnsupportedError(f".{decoder.modifiers[0]} in the instruction {name}")
            return step, decoder
    raise UnsupportedError(f"the instruction {name}")


class Decoder:
    def __init__(self, source: Instruction) -> None:
        self.opcode = source.opcode
        self.operands = source.operands
        self.modifiers = list(source.modifiers)  # those not yet accounted for
        self.source = source
        self.reads: list[Register] = []
        self.writes: list[Register] = []

    def option(self, *names: str) -> str | None:
        """Take the first modifier that is one of `names`."""
        found = next((modifier for modifier in self.modifiers if modifier in names), None)
        if found:
            self.modifiers.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def require(self, *names: str) -> str:
        if found := self.option(*names):
            return found
        raise UnsupportedError(f"the instruction {'.'.join([self.opcode, *self.source.modifiers])}")

    def ignore(self, pattern: str) -> None:
        """Drop the modifiers, such as cache hints, that have no effect on the result."""
        self.modifiers = [modifier for modifier in self.modifiers if not re.fullmatch(pattern, modifier)]

    def lookup(self, name: str) -> Register | Vector | Variable | Function | ptx.JumpTable | int | None:
        return self.source.scope.get(name)

    def items(self, operand: str) -> tuple[str, ...]:
        """The parts of `{a, b}`, `(a, b)` or a vector register; anything else is its own one part."""
        if isinstance(found := self.lookup(operand), Vector):
            return found.elements
        return ptx.split_operands(operand[1:-1]) if operand[0] in "{(" else (operand,)

    def reader(self, operand: str, kind: str) -> Reader:
        wanted, found = dtype(kind), self.lookup(operand)
        if isinstance(found, Register):
            self.reads.append(found)
            # Compilers do read registers that hold nothing yet, for values that they never use.
            undefined = _UNDEFINED.astype(wanted)
            return lambda batch: cast(batch.frame.registers.get(found, undefined), wanted)
        if isinstance(found, Variable):
            local = found.space == "local"
            return lambda batch: np.array([(batch.frame if local else batch.launch).addresses[found]], wanted)
        if isinstance(found, Vector):
            raise UnsupportedError(f"the whole of the vector register {operand} in {self.opcode}")
        if found is not None:
            raise UnsupportedError("the address of a function or a label")
        if operand.startswith("!"):
            positive = self.reader(operand[1:], kind)
            return lambda batch: ~positive(batch)
        if operand.startswith("%") or operand == "WARP_SZ":
            return lambda batch: cast(batch.special(operand), wanted)
        if "+" in operand and not operand[0].isdigit():
            base, offset = (self.reader(part.strip(), kind) for part in operand.split("+", 1))
            return lambda batch: base(batch) + offset(batch)
        constant = literal(operand, kind)
        return lambda _: constant

    def writer(self, operand: str) -> Writer:
        """A register may be wider than the value, which is then extended by its own sign."""
        if operand == "_":
            return lambda batch, values: None
        register = self.lookup(operand)
        if not isinstance(register, Register):
            raise UnsupportedError(f"the destination `{operand}`")
        self.writes.append(register)
        stored = dtype("pred" if register.bits == 1 else f"b{register.bits}")
        return lambda batch, values: batch.assign(register, cast(values, stored))

    def pair(self, operand: str) -> tuple[Writer, Writer]:
        """The writers of `d|p`, whose second half is optional."""
        first, _, second = operand.partition("|")
        return self.writer(first.strip()), self.writer(second.strip() or "_")

    def address(self, operand: str, space: str) -> Reader:
        """Read `[base+offset]` as int64."""
        base, _, displacement = operand.strip("[]").replace(" ", "").partition("+")
        offset, found = literal(displacement or "0", "s64"), self.lookup(base)
        if isinstance(found, Variable) and space == "generic":
            offset = offset + WINDOWS[found.space]
        read = self.reader(base, "s64")
        if space.startswith("shared"):  # these addresses have 32 bits, and wrap
            return lambda batch: (read(batch) + offset) & 0xFFFFFFFF
        return lambda batch: read(batch) + offset

    def compute(self, function: Callable[..., Values], *kinds: str) -> Step:
        """The step `first operand = function(the others)`, which are read as `kinds`."""
        if len(kinds) != len(self.operands) - 1:
            raise UnsupportedError(f"{self.opcode} with {len(self.operands)} operands")
        write = self.writer(self.operands[0])
        readers = [self.reader(operand, kind) for operand, kind in zip(self.operands[1:], kinds, strict=True)]
        return lambda batch: write(batch, function(*[read(batch) for read in readers]))
