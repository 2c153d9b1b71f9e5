"""Split a C++ file into its declarations, by matching brackets. No `#if` is evaluated, and no macro is expanded."""

import enum
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.templates import scan

Macros = Mapping[str, Sequence[str]]  # the bodies of each macro's definitions

_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)")
_BETWEEN = re.compile(
    r"""(?:[\s;}\\]++
         | (?:public|protected|private)\s*:(?!:)
         | (?:inline\s+)?namespace\b[^;={]*\{
         | extern\s*"\ *"\s*\{)*+""",
    re.VERBOSE,
)
_ATTRIBUTE = re.compile(
    r"\[\[.*?\]\]|\b(?:__attribute__|__declspec|alignas|__align__|__launch_bounds__|__cluster_dims__|__maxnreg__"
    r"|_Pragma|decltype|noexcept)\s*\(\)",
    re.DOTALL,
)
_CAPITALS = r"[A-Z][A-Z0-9_]+"
# These read an outline, in which `@` stands for the contents of angle brackets.
_TYPE = re.compile(
    rf"(?:template\s*@\s*)*(?:typedef\s+|static\s+|const\s+)*(?:struct|class|union|enum)\b"
    rf"(?:\s*{_CAPITALS}\s*\(\))?(?P<name>(?:[\w\s@]|::)*)(?::[^(){{]*)?\{{"
)
_CALLED = re.compile(r"\b(\w+) ?@? ?\(\)")
_DECLARATOR = re.compile(r"\b(\w+) ?@? ?(?=[=\[,;{])")
_NOT_A_FIELD = re.compile(r"\b(?:static|using|typedef|friend|static_assert|template)\b")


class Kind(enum.Enum):
    FUNCTION = enum.auto()
    TYPE = enum.auto()
    FIELD = enum.auto()  # a member that the layout of its class depends on, so also a virtual function
    MACRO = enum.auto()  # a use of one, which may declare anything
    OTHER = enum.auto()  # a variable, an alias, a `using` or a `static_assert`


class Declaration(NamedTuple):
    kind: Kind
    start: int
    end: int
    names: frozenset[str]  # those that it may declare; every operator is called "operator"
    head: str  # its code up to the first brace
    members: tuple["Declaration", ...] = ()

    @property
    def is_template(self) -> bool:
        return self.head.startswith("template")


class Directive(NamedTuple):
    start: int
    end: int  # before its line's end
    name: str
    operand: str


class _Brackets(NamedTuple):
    closing: dict[int, int]  # for the place of each opening bracket, the place after the one that closes it
    left_open: list[int]
    never_opened: list[int]


class File:
    """The declarations and the directives of a text, without those that a guard already hides from NVRTC."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.blanked = scan.device_code(text)
        self.directives = [Directive(*each.span(), each[1], each[2]) for each in _DIRECTIVE.finditer(self.blanked)]
        self.code = _without_directives(self.blanked, self.directives)
        self._closing = _match_brackets(self.code).closing

    def macros(self) -> Iterator[tuple[str, str]]:
        for directive in self.directives:
            if directive.name == "define" and (match := re.match(r"\s*(\w+)(?:\([^)]*\))?", directive.operand)):
                yield match[1], directive.operand[match.end() :]

    def declarations(self, macros: Macros) -> list[Declaration]:
        return list(self._split(0, len(self.code), macros, depth=0))

    def _split(self, position: int, limit: int, macros: Macros, depth: int) -> Iterator[Declaration]:
        while (between := _BETWEEN.match(self.code, position, limit)) and between.end() < limit:
            start = between.end()
            found = self._macro_use(start, limit, macros) or self._declaration(start, limit, macros, depth)
            yield found
            position = found.end

    def _macro_use(self, start: int, limit: int, macros: Macros) -> Declaration | None:
        """The use of a macro that is a whole declaration, and not a part of one as an attribute is."""
        word = re.compile(r"(\w+)(\s*\()?").match(self.code, start, limit)
        if not word or not (word[1] in macros or re.fullmatch(_CAPITALS, word[1])):
            return None
        end = self._closing.get(word.end() - 1, limit) if word[2] else word.end()
        rest = re.compile(r"([ \t]*\n)?\s*(\S?)").match(self.code, end, limit)
        ends_line, following = rest.groups() if rest else ("", "")
        if word[1] in macros:
            is_whole = any(re.search("[;{}]", body) for body in macros[word[1]]) or following == ";"
        else:  # a library's
            is_whole = bool(word[2] and (following == ";" or ends_line) and following != ":")
        if not is_whole or following == "{":
            return None
        return Declaration(Kind.MACRO, start, end, frozenset(), self.code[start:end])

    def _declaration(self, start: int, limit: int, macros: Macros, depth: int) -> Declaration:
        brace = self._next("{;}", start, limit)
        head, outline = self.code[start:brace], self._outline(start, min(brace + 1, limit))
        declared_type = _TYPE.match(outline)
        if not declared_type and (function := _function_name(outline, macros)):
            is_virtual = depth > 0 and re.search(r"\b(?:virtual|override)\b", head)
            end = self._end_of_function(brace, limit)
            return Declaration(Kind.FIELD if is_virtual else Kind.FUNCTION, start, end, frozenset([function]), head)
        end = min(self._next(";}", start, limit) + 1, limit)
        if not declared_type:
            names = [*_DECLARATOR.findall(self._outline(start, end)), *re.findall(r"\(\s*\*\s*(\w+)\s*\)", head)]
            is_field = depth > 0 and not _NOT_A_FIELD.search(outline)
            return Declaration(Kind.FIELD if is_field else Kind.OTHER, start, end, frozenset(names), head)
        close = self._closing.get(brace, limit)
        own = [word for word in re.findall(r"\w+", declared_type["name"]) if word != "final"][-1:]
        variables = re.findall(r"\w+", self.code[close:end])
        is_enum = re.search(r"\benum\b", outline)
        enumerators = re.findall(r"[{,]\s*(\w+)", self.code[brace:close]) if is_enum else []
        members = () if is_enum or depth > 8 else tuple(self._split(brace + 1, close - 1, macros, depth + 1))
        is_field = depth > 0 and not is_enum and (variables or not own) and not _NOT_A_FIELD.search(outline)
        declared = frozenset([*own, *variables, *enumerators])
        return Declaration(Kind.FIELD if is_field else Kind.TYPE, start, end, declared, head, members)

    def _next(self, wanted: str, position: int, limit: int) -> int:
        """Where the next of these characters is that no bracket encloses, or else `limit`."""
        while match := re.compile("[;(){}]").search(self.code, position, limit):
            if match[0] in wanted:
                return match.start()
            position = self._closing.get(match.start(), match.end())
        return limit

    def _end_of_function(self, position: int, limit: int) -> int:
        """A constructor's initialisers may have braces too, and a handler may follow the body."""
        while self.code[position : position + 1] == "{":
            position = self._closing.get(position, limit)
            if not re.compile(r"\s*(?:[,{]|catch\b)").match(self.code, position, limit):
                return position
            position = self._next("{;}", position, limit)
        return min(position + 1, limit)

    def _outline(self, start: int, end: int) -> str:
        """The code with its brackets emptied, `@` for each template argument list, and no attributes."""
        pieces = []
        while (opening := self._next("({", start, end)) < end:
            pieces += [self.code[start:opening], "()" if self.code[opening] == "(" else "{}"]
            start = self._closing.get(opening, end)
        outline = _ATTRIBUTE.sub(" ", " ".join("".join([*pieces, self.code[start:end]]).split()))
        outline = re.sub(r"\boperator\b(?:\s*\(\))?[^(]*", "operator", outline)
        outline, count = re.subn("->|<<|<=|(?<= )>=|(?<= )<(?= )", " ", outline)[0], 1
        while count:
            outline, count = re.subn("<[^<>]*>", "@", outline)
        return " ".join(outline.split())


def _function_name(outline: str, macros: Macros) -> str | None:
    if re.match(r"(?:template\s*@\s*)?(?:typedef|using|static_assert|namespace)\b|[^(]*=|[^(]*\(\)\s*\(\)", outline):
        return None
    called: list[str] = _CALLED.findall(outline)
    plain = [name for name in called if name not in macros and not re.fullmatch(_CAPITALS, name)]
    return next(iter(plain + called), None)


def _without_directives(code: str, directives: Sequence[Directive]) -> str:
    """Blank the directives and each `#if 0`. Where several branches open or close one bracket, only one keeps it."""
    kept = list(code)
    groups: list[list[Directive]] = []  # the directives so far of each open #if
    for directive in directives:
        start, end, name, _ = directive
        kept[start:end] = " " * (end - start)
        if name.startswith("if"):
            groups.append([directive])
        elif groups and (name.startswith("el") or name == "endif"):
            if (last := groups[-1][-1]).name == "if" and last.operand.strip() == "0":
                kept[last.end : start] = " " * (start - last.end)
            groups[-1].append(directive)
            if name == "endif" and len(group := groups.pop()) > 2:
                for position in _repeated_brackets(kept, group):
                    kept[position] = " "
    return "".join(kept)


def _repeated_brackets(code: Sequence[str], group: Sequence[Directive]) -> Iterator[int]:
    """A conditional's unmatched brackets. Spared are the first branch's that open, and the last one's that close."""
    opened, closed = [], []
    for first, second in itertools.pairwise(group):
        brackets = _match_brackets("".join(code[first.end : second.start]))
        opened += [[first.end + each for each in brackets.left_open]] if brackets.left_open else []
        closed += [[first.end + each for each in brackets.never_opened]] if brackets.never_opened else []
    return itertools.chain(*opened[1:], *closed[:-1])


def _match_brackets(code: str) -> _Brackets:
    found = _Brackets({}, [], [])
    for match in re.finditer("[(){}]", code):
        if match[0] in "({":
            found.left_open.append(match.start())
        elif found.left_open:
            found.closing[found.left_open.pop()] = match.end()
        else:
            found.never_opened.append(match.start())
    return found
