"""What one warp does in one turn of a kernel's main loop, counted from its machine code.

The main loop is the one that multiplies most. A turn takes the shortest path that makes all of the loop's tensor-core
products and memory accesses, so optional arithmetic, such as a mask or a soft cap, is left out.
"""

import operator
import re
from collections import Counter
from collections.abc import Sequence

from support.sass import Instruction

Code = Sequence[Instruction]
Counts = Counter[str]  # of each opcode, and of the totals that `_counts_of` names

_WARP = 32
_MOST_TRIPS = 512
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


class UncountableError(Exception):
    pass


def main_loop(code: Code) -> Counts:
    return _busiest_loop(code)[1]


def outside_main_loop(code: Code) -> int:
    """The instructions that a warp runs before and after its main loop."""
    loop = _busiest_loop(code)[0]
    return _path_length(code, 0, loop.start) + _path_length(code, loop.stop, _last_exit(code))


def loops_after_main(code: Code) -> list[range]:
    """The loops of a kernel's epilogue, for a caller that knows how often they turn."""
    main = _busiest_loop(code)[0]
    return [each for each in _loops(code) if each.start >= main.stop]


def _busiest_loop(code: Code) -> tuple[range, Counts]:
    loops = _loops(code)
    turns = [(loop, _turn(code, loop, loops)) for loop in loops]
    loop, busiest = max(turns, key=lambda each: (flop(each[1]), -each[1]["instructions"]), default=(None, Counter()))
    if not flop(busiest):
        raise UncountableError("no loop multiplies")
    if not busiest["vector_load_bytes"]:
        raise UncountableError("the loop that multiplies most loads no vectors, so it is not the main one")
    return loop, busiest


def _path_length(code: Code, start: int, stop: int) -> int:
    """The length of the shortest way forward that makes the most shuffles, shared stores and vector accesses."""
    best_to = {start: (0, 0)}  # the work, and minus the length
    for index in range(start, stop):
        if index not in best_to:
            continue
        each, (work, length) = code[index], best_to[index]
        work += each.opcode in ("SHFL", "STS") or (each.opcode in ("LDG", "STG") and ".128" in each.name)
        successors = _successors(each, index, range(start, stop + 1))
        if each.opcode == "EXIT" and not each.guard and work:
            successors.append(stop)
        for successor in successors:
            best_to[successor] = max(best_to.get(successor, (work, length - 1)), (work, length - 1))
    return -best_to[stop][1]


def nested_lengths(code: Code) -> tuple[int, int, int]:
    """All the instructions, on any path, of the shortest loop, of the loop around it, and of the whole kernel."""
    inner = min(_loops(code), key=len)
    jumps_back = (range(each.target, index + 1) for index, each in enumerate(code) if each.target is not None)
    outer = max((each for each in jumps_back if inner.start in each), key=lambda each: -each.start)
    return len(inner), len(outer), max(outer.stop, _last_exit(code) + 1)


def flop(counts: Counts) -> int:
    """On the tensor cores if they are used at all, or else by `dp2a`, or else in float32."""
    return counts["mma_flop"] or 4 * _WARP * counts["IDP"] or 2 * _WARP * counts["FFMA"]


def _counts_of(instruction: Instruction) -> Counts:
    opcode, counts = instruction.opcode, Counter(instructions=1)
    if instruction.guard == "!PT":  # padding, which is issued and does nothing
        return counts
    counts[opcode] = 1
    width = re.search(r"\.[US]?(8|16|64|128)\b", instruction.name)
    size = _WARP * int(width[1] if width else 32) // 8
    if opcode.endswith("MMA"):
        m, n, k = map(int, re.search(r"\.(16|8)(8)(\d+)", instruction.name).groups())
        counts["mma_flop"] = 2 * m * n * k  # also on Volta, whose four products take four steps
    if opcode == "LDSM":
        matrices = re.search(r"\.([24])$", instruction.name)
        counts["shared_bytes"] = 8 * 8 * 2 * int(matrices[1] if matrices else 1)
    if opcode in ("LDS", "STS", "LDGSTS"):
        counts["shared_bytes"] = size
    if opcode in ("LDG", "LDGSTS"):
        counts.update({"vector_load_bytes": size} if size > 4 * _WARP else {"lookups": 1})  # of pages and scales
    return counts


def _last_exit(code: Code) -> int:
    """Code after it is out of line, and its jumps back are returns."""
    return max(index for index, each in enumerate(code) if each.opcode == "EXIT")


def _loops(code: Code) -> list[range]:
    jumps = ((index, each.target) for index, each in enumerate(code[: _last_exit(code)]) if each.target is not None)
    stops = {target: index + 1 for index, target in jumps if target < index}
    return [range(start, stop) for start, stop in stops.items()]


def _turn(code: Code, loop: range, loops: Sequence[range]) -> Counts:
    """The counts along the best path through a loop. All other jumps go forward, so one pass finds it."""

    def merit(path: Counts) -> tuple[int, ...]:
        moved = path["vector_load_bytes"] + path["shared_bytes"]
        return path["mma_flop"], moved, path["lookups"], -path["instructions"]

    inner_loops = {each.start: each for each in loops if loop.start < each.start and each.stop <= loop.stop}
    best_to = {loop.start: Counter()}
    for index in loop:
        if index not in best_to:
            continue
        if inner := inner_loops.get(index):
            counts = _all_turns(code, inner, loop, loops)
            successors = [inner.stop, *(code[each].target for each in inner if (code[each].target or 0) > inner.stop)]
        else:
            counts, successors = _counts_of(code[index]), _successors(code[index], index, loop)
        path = best_to[index] + counts
        for successor in successors:
            best_to[successor] = max(best_to.get(successor, path), path, key=merit)
    return best_to.get(loop.stop, Counter())


def _successors(instruction: Instruction, index: int, loop: range) -> list[int]:
    """Where this turn can go next. Its end is `loop.stop`."""
    target, leaves = instruction.target, instruction.target is not None or instruction.opcode in ("EXIT", "RET")
    found = [index + 1] if instruction.condition or not leaves or index == loop[-1] else []
    return [*found, target] if target is not None and index < target < loop.stop else found


def _all_turns(code: Code, inner: range, outer: range, loops: Sequence[range]) -> Counts:
    turn, trips = _turn(code, inner, loops), _trips(code, inner, outer)
    if flop(turn) and not trips:
        raise UncountableError("an inner loop multiplies, and its trip count cannot be read")
    return Counter({name: count * (trips or 1) for name, count in turn.items()})


def _trips(code: Code, inner: range, outer: range) -> int | None:
    """How often an inner loop turns, found by following its counter until its test ends it."""
    registers = _Registers()
    for index in range(inner.start):
        if index == outer.start:
            registers.forget(code[outer.start : outer.stop])
        registers.execute(code[index])
    for trips in range(1, _MOST_TRIPS):
        for instruction in code[inner.start : inner.stop]:
            if instruction.target is None:
                registers.execute(instruction)
                continue
            taken = registers.predicate(instruction.condition)
            if (taken and instruction.target >= inner.stop) or (taken is False and instruction.target == inner.start):
                return trips
    return None


class _Registers:
    """Each integer as a constant plus multiples of unknowns, so that a pointer can be compared with its own end."""

    def __init__(self) -> None:
        self.sums: dict[str, Counter[object]] = {}  # the constant is the multiple of 1
        self.predicates: dict[str, bool] = {}

    def predicate(self, operand: str) -> bool | None:
        value = self.predicates.get(operand.lstrip("!"))
        return None if value is None else value != operand.startswith("!")

    def forget(self, code: Code) -> None:
        """Whatever this code writes becomes a new unknown."""
        for instruction in code:
            self.sums[instruction.operands[0]] = Counter({object(): 1})
            self.predicates.pop(instruction.operands[0], None)

    def execute(self, instruction: Instruction) -> None:
        name, (result, *operands) = instruction.name, instruction.operands
        operands = [each for each in operands if not re.fullmatch(r"!?U?P\w", each)]
        test = re.fullmatch(r"U?ISETP\.(\w\w)(\.U32)?\.AND", name)
        terms = [operands[0], f"-{operands[1]}"] if test else self._addends(name, operands)
        total = None if terms is None or instruction.guard else self._sum(terms)
        self.forget([instruction])
        if total is not None and not test:
            self.sums[result] = total
        elif total is not None and not any(multiple for unknown, multiple in total.items() if unknown != 1):
            self.predicates[result] = _COMPARISONS[test[1]](total[1], 0)

    @staticmethod
    def _addends(name: str, operands: list[str]) -> list[str] | None:
        """Those of a move or an addition, in any of its spellings."""
        if re.fullmatch(r"U?(MOV|V?IADD3?)(32I)?|R2UR", name):
            return operands
        if name.startswith(("IMAD.MOV", "IMAD.IADD")):
            return operands[::2]
        return [] if name.startswith(("CS2R", "HFMA2")) and set(operands) <= {"SRZ", "RZ", "-RZ", "0"} else None

    def _sum(self, terms: list[str]) -> Counter[object]:
        total: Counter[object] = Counter()
        for term in terms:
            name = term.lstrip("-")
            if name.startswith("0x"):
                value = Counter({1: int(name, 16)})
            else:
                value = Counter() if name.endswith("RZ") else self.sums.get(name, Counter({name: 1}))
            (total.subtract if term.count("-") % 2 else total.update)(value)
        return total
