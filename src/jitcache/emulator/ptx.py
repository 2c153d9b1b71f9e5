"""Parse PTX text into functions, variables and instructions."""

import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.lineinfo import LineInfo

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LINE_DIRECTIVE = re.compile(r"^[ \t]*\.(?:file\b.*|(?:version|target|address_size|loc)\b[^\n;]*)", re.MULTILINE)
_DEBUG_SECTION = re.compile(r"\.section\s+\.debug\w*\s*\{[^}]*\}")
_NAME = r"[\w$%]+"
_STATEMENT = re.compile(
    rf"""\s*(?P<text>
        (?P<brace>[{{}}])
      | (?P<table>{_NAME})\s*:\s*\.branchtargets(?P<targets>[^;]*);
      | (?P<label>{_NAME})\s*:(?!:)
      | (?:\.\w+\s+)*\.(?P<kind>entry|func)\b(?P<header>[^{{;]*)(?P<opens>[{{;])
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(rf"\s*(?:\((?P<returns>[^)]*)\))?\s*(?P<name>{_NAME})\s*(?:\((?P<params>[^)]*)\))?")
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*")


@dataclass(frozen=True, eq=False)
class Register:
    name: str
    bits: int  # 1 for a predicate


@dataclass(frozen=True, eq=False)
class Vector:
    """A vector register. Each element is a register of its own, in scope under its name."""

    elements: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str  # a device function's parameters, and a call's arguments, count as "local"
    size: int  # 0 for dynamic shared memory
    alignment: int
    type: str
    initial: tuple[str, ...]


@dataclass(frozen=True)
class JumpTable:
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    scope: "Scope"
    text: str
    line: int
    origin: str | None  # in the source, if it was compiled with -lineinfo


@dataclass(eq=False)
class Function:
    name: str
    params: list[Variable] = field(default_factory=list)
    returns: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    joins: set[int] = field(default_factory=set)  # the instructions that have a label
    register_count: int = 0
    required_block: tuple[int, ...] | None = None
    required_cluster: tuple[int, ...] | None = None
    max_cluster_blocks: int | None = None
    needs_cluster: bool = False
    decoded: dict[int, Any] = field(default_factory=dict)  # the scheduler's, by the instruction's index


Scope = ChainMap[str, Register | Vector | Variable | Function | JumpTable | int]  # a label is its instruction's index


@dataclass
class Module:
    version: tuple[int, int]
    target: str
    kernels: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)  # all but the local ones and the parameters


def type_bits(name: str) -> int:
    if name == "pred":
        return 1
    match = re.fullmatch(r"(?:[busf]|bf|tf)(\d+)(x2)?", name)
    if not match:
        raise UnsupportedError(f"the type .{name}")
    return int(match[1]) * (2 if match[2] else 1)


def split_operands(text: str) -> tuple[str, ...]:
    return tuple(operand.strip() for operand in _OPERAND.findall(text))


def parse(text: str) -> Module:
    version = re.search(r"\.version\s+(\d+)\.(\d+)", text)
    target = re.search(r"\.target\s+(\w+)", text)
    if not version or not target:
        raise UnsupportedError("PTX without .version and .target")
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    lines = LineInfo(text)
    text = _DEBUG_SECTION.sub(lambda match: "\n" * match[0].count("\n"), _LINE_DIRECTIVE.sub("", text))
    parser = _Parser(Module((int(version[1]), int(version[2])), target[1]), lines)
    position, line = 0, 1
    while match := _STATEMENT.match(text, position):
        parser.take(match, line + text.count("\n", position, match.start("text")))
        line += match[0].count("\n")
        position = match.end()
    return parser.module


class _Parser:
    def __init__(self, module: Module, lines: LineInfo) -> None:
        self.module = module
        self.lines = lines
        self.function_line = 0
        self.scope: Scope = ChainMap()
        self.function = Function("")

    def take(self, match: re.Match[str], line: int) -> None:
        if match["brace"]:
            self.scope = self.scope.new_child() if match["brace"] == "{" else self.scope.parents
        elif match["table"]:
            self.scope[match["table"]] = JumpTable(split_operands(match["targets"]))
        elif match["label"]:
            self.scope[match["label"]] = len(self.function.body)
            self.function.joins.add(len(self.function.body))
        elif match["kind"]:
            self.function_line = line
            self._function(match["kind"], match["header"], match["opens"] == "{")
        elif (statement := " ".join(match["statement"].split())).startswith("."):
            self._directive(statement)
        elif parts := _INSTRUCTION.fullmatch(statement):
            opcode, *modifiers = parts[2].split(".")
            operands, origin = split_operands(parts[3]), self.lines.origin(line, self.function_line)
            self.function.body.append(
                Instruction(parts[1], opcode, tuple(modifiers), operands, self.scope, statement, line, origin)
            )
        elif statement:
            raise UnsupportedError(f"the statement `{statement}` at PTX line {line}")

    def _function(self, kind: str, header: str, has_body: bool) -> None:
        parts = _HEADER.match(header)
        if not parts:
            raise UnsupportedError(f"the function header `{header.strip()}`")
        function = self.scope.setdefault(parts["name"], Function(parts["name"]))
        assert isinstance(function, Function)
        if not has_body:
            return
        self.function, self.scope = function, self.scope.new_child()
        space = "param" if kind == "entry" else "local"
        function.params = [v for item in (parts["params"] or "").split(",") for v in self._declare(item, space)]
        function.returns = self._declare(parts["returns"] or "", space)
        function.required_block = _dimensions("reqntid", header)
        function.required_cluster = _dimensions("reqnctapercluster", header)
        function.needs_cluster = ".explicitcluster" in header
        if rank := _dimensions("maxclusterrank", header):
            function.max_cluster_blocks = rank[0]
        if kind == "entry":
            self.module.kernels[function.name] = function

    def _directive(self, statement: str) -> None:
        if re.match(r"\.(pragma|callprototype|alias)\b", statement):
            return
        space = re.search(r"\.(reg|global|const|shared|local|param)\b", statement)
        if not space:
            raise UnsupportedError(f"the directive `{statement}`")
        if space[1] != "reg":
            self._declare(statement, "local" if space[1] == "param" else space[1])
            return
        parts = re.fullmatch(r"\.reg\s*(?:\.v(\d)\s*)?\.(\w+)(.*)", statement)
        if not parts:
            raise UnsupportedError(f"the declaration `{statement}`")
        length, kind, names = parts.groups()
        for name, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", names):
            for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                if length:
                    self._declare_vector(each, int(length), type_bits(kind))
                else:
                    self.scope[each] = Register(each, type_bits(kind))
                self.function.register_count += int(length or 1)

    def _declare_vector(self, name: str, length: int, bits: int) -> None:
        self.scope[name] = vector = Vector(tuple(f"{name}.{index}" for index in range(length)))
        for index, element in enumerate(vector.elements):
            self.scope[element] = register = Register(element, bits)
            for suffix in "xyzw"[index : index + 1] + "rgba"[index : index + 1]:
                self.scope[f"{name}.{suffix}"] = register

    def _declare(self, text: str, space: str) -> list[Variable]:
        if not text.strip():
            return []
        declaration, _, initial = text.partition("=")
        kind = re.search(r"\.([busf]\d+)\b", declaration)
        name = re.search(rf"({_NAME})\s*((?:\[\d*\])*)\s*$", declaration)
        if not kind or not name:
            raise UnsupportedError(f"the declaration `{text.strip()}`")
        vector = re.search(r"\.v(\d)\b", declaration)
        size = width = type_bits(kind[1]) // 8 * (int(vector[1]) if vector else 1)
        for extent in re.findall(r"\[(\d*)\]", name[2]):
            size *= int(extent or 0)
        # After .ptr, an alignment is the pointee's.
        aligned = re.search(r"\.align\s+(\d+)", declaration.partition(".ptr")[0])
        values = tuple(filter(None, map(str.strip, re.split(r"[{},]", initial))))
        variable = Variable(name[1], space, size, int(aligned[1]) if aligned else width, kind[1], values)
        self.scope[variable.name] = variable
        if space != "param":
            (self.function if space == "local" else self.module).variables.append(variable)
        return [variable]


def _dimensions(directive: str, header: str) -> tuple[int, ...] | None:
    found = re.search(rf"\.{directive}([\d,\s]+)", header)
    return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None


def named_by(kernel: Function) -> set[Variable]:
    """The variables that a kernel names, itself or in the functions that it calls."""
    variables, functions = set(), [kernel]
    for function in functions:
        for each in function.body:
            for found in map(each.scope.get, re.findall(r"(?<![%\w$])[A-Za-z_$][\w$]*", " ".join(each.operands))):
                if isinstance(found, Variable):
                    variables.add(found)
                elif isinstance(found, Function) and found not in functions:
                    functions.append(found)
    return variables


def lay_out(variables: list[Variable], start: int = 0, gap: int = 0) -> tuple[dict[Variable, int], int]:
    """Each variable's offset, and where the last one ends."""
    offsets, end = {}, start
    for variable, before in zip(variables, itertools.chain([0], itertools.repeat(gap)), strict=False):
        offsets[variable] = round_up(end + before, variable.alignment)
        end = offsets[variable] + variable.size
    return offsets, end


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
