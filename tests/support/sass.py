"""A cubin's machine code, as NVIDIA's disassembler reads it."""

import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_LABEL = re.compile(r"\s*(\.L\w+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/[\s{]*(?:@(!?\w+)\s+)?([A-Z][\w.]*)([^;}]*)")
_JUMPS = ("BRA", "SYNC", "BRK", "CONT")  # the last three are Pascal's


class Instruction(NamedTuple):
    guard: str  # a predicate such as "!P0", or nothing
    name: str  # with its modifiers, as in "LDG.E.128"
    operands: tuple[str, ...]
    target: int | None  # the index of the instruction that it jumps to

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def condition(self) -> str:
        """What decides whether a jump is taken: its guard, or an operand before its label."""
        return self.guard or (self.operands[0] if self.opcode == "BRA" and len(self.operands) > 1 else "")


def disassembler() -> str:
    """NVDISASM, which must be CUDA 12's to read sm_60 to sm_70; or else the one that Triton carries."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    return os.environ.get("NVDISASM") or str(triton / "backends/nvidia/bin/nvdisasm")


def disassemble(cubin: bytes) -> list[Instruction]:
    """The instructions of a cubin that has one kernel."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        finished = subprocess.run([disassembler(), "-c", file.name], capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{finished.stderr.strip()}. Set NVDISASM to CUDA 12's disassembler, as `make static` does.")
    return parse(finished.stdout)


def parse(listing: str) -> list[Instruction]:
    rows, labels = [], {}
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(rows)
        elif row := _INSTRUCTION.match(line):
            rows.append(row.groups(""))

    def instruction(guard: str, name: str, rest: str) -> Instruction:
        # BRA.DIV leads to a slow path for a diverged warp, which jumps back as if it were a loop.
        label = name.startswith(_JUMPS) and ".DIV" not in name and re.search(r"\.L\w+", rest)
        operands = tuple(each.strip().removesuffix(".reuse") for each in rest.split(","))
        return Instruction(guard, name, operands, labels[label[0]] if label else None)

    return [instruction(*row) for row in rows]
