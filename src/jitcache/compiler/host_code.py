"""Find the host code that keeps a source from compiling, and never anything that device code can depend on.

Code is taken for the host's only on evidence: the compiler has refused it, or it is an unmarked function that does what
only a host can. Evidence is not enough for a declaration whose name device code can reach, because without a
specialisation or an overload the compiler would silently choose another.
"""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.templates import includes, scan
from jitcache.templates.declarations import Declaration, File, Kind

_HOST_HEADER = re.compile(
    r"""(pybind11|nanobind|tvm|boost|nvtx3|numpy|fmt|glog|gtest|absl|opencv2|caffe2|TH|GL|EGL|arpa|net|netinet|linux
        |sys(?!/types)|bits|ext|cub/device)/.*
      | thrust/((host|device|universal)_\w+|execution_policy|system/.*|system_error|sort|scan|reduce|unique|copy|fill
               |for_each|sequence|transform\w*|gather|scatter|count|remove|extrema|binary_search|random)\.h
      | (cublas|cudnn|cufft|cusparse|cusolver|cutensor|cupti|nccl|nvml|nvToolsExt|nvrtc|cuda_profiler_api|cuda_gl)\w*\.h
      | (Python|curand|unistd|fcntl|pthread|semaphore|sched|dlfcn|dirent|getopt|signal|errno|ctype|strings|memory|malloc
        |alloca|omp|mpi|netdb|poll|execinfo|libgen|locale|wchar|fenv|setjmp|windows|\w+intrin)\.h
      | (io|i|o|f|s|str)stream|streambuf|ios|iomanip|iosfwd|string|string_view|charconv|format|locale|codecvt|regex
      | vector|(forward_)?list|deque|queue|stack|bitset|valarray|(unordered_)?(map|set)|variant|any|span|ranges|ratio
      | memory(_resource)?|chrono|random|thread|(shared_)?mutex|atomic|future|condition_variable|execution|filesystem
      | exception|stdexcept|system_error|typeinfo|typeindex|source_location|c(errno|ctype|signal|locale|wchar|fenv)""",
    re.VERBOSE,
)
_HOST_SIGN = re.compile(
    r"""<<\ ?<|\b(?:
        __host__|throw|stderr|stdout|PYBIND11_MODULE
      | (?:STD_|STABLE_)?TORCH_(?:CHECK|LIBRARY)\w*|AT_(?:DISPATCH|ERROR)\w*
      | (?:torch|at)::(?:stable::)?Tensor\w*|(?:pybind11|py)::\w+|thrust::(?:host|device)\w*
      | std::(?:cout|cerr|endl|[io]?(?:string|f)?stream|string|vector|(?:unordered_)?(?:map|set)|list|deque|queue
               |(?:unique|shared|weak)_ptr|\w+_error|chrono|hash|function|mutex|thread|atomic|variant|mt19937)
      | cuda(?!Texture|Surface)[A-Z]\w*_t|cudaDeviceProp|(?:cublas|cudnn|cufft|cusparse|nccl)[A-Z]\w*
      | (?:main|exit|cuda(?!GridDep|TriggerProg)[A-Z]\w*|cu(?!C[a-z]{3,4}f?\b|Complex)[A-Z]\w+)(?=\s*\()
    )\b""",
    re.VERBOSE,
)
_DEVICE_MARK = re.compile(r"\b(?:__(?:global|device|constant|shared|managed)__|(?:C10|CUTLASS|CUTE)_\w*DEVICE)\b")
_LIBRARY_MARK = re.compile(r"[^(]*\b[A-Z\d_]*(?:DEVICE|GLOBAL)(?:_[A-Z]*INLINE)?\s+\w")  # a macro that is not in sight
_LAMBDA_MARK = re.compile(r"\]\s*(?:__host__\s+)?__device__")
_USABLE_ON_DEVICE = re.compile(r"\b(?:constexpr|consteval)\b")
_DECLARES_MORE_THAN_FUNCTIONS = re.compile(
    r"\b(?:struct|union|enum|using|typedef|constexpr|namespace)\b|\bclass\s+\w+\s*[<:{]"
)
_WORD = re.compile(r"[A-Za-z_]\w*")


class Error(NamedTuple):
    """One of the compiler's errors, with the places that it may be due to: its own, and then what instantiated that."""

    message: str
    places: Sequence[tuple[str, int]]  # a file and a line, from 1


class Span(NamedTuple):
    start: int
    end: int
    reason: str


class _Item(NamedTuple):
    file: str
    declaration: Declaration
    owner: "_Item | None"  # the class that it is a member of

    def __hash__(self) -> int:
        return hash((self.file, self.declaration.start))


def is_host_header(name: str) -> bool:
    return _HOST_HEADER.fullmatch(name.removeprefix(includes.PREFIX)) is not None


class HostCode:
    """The host code of some files, as far as the errors that `find` has been given reveal it."""

    def __init__(self, texts: Mapping[str, str], own_headers: Collection[str] = ()) -> None:
        """`own_headers` are the names, as included, of the files in `texts`."""
        self.files = {name: File(text) for name, text in texts.items()}
        self.spans: dict[str, set[Span]] = defaultdict(set)
        self._own_headers = own_headers
        self._macros: dict[str, list[str]] = defaultdict(list)
        for name, body in (each for file in self.files.values() for each in file.macros()):
            self._macros[name].append(body)
        self._items = {name: list(_walk(name, file.declarations(self._macros))) for name, file in self.files.items()}
        self._by_name: dict[str, list[_Item]] = defaultdict(list)
        for item in self._all_items():
            for name in item.declaration.names:
                self._by_name[name].append(item)
        self._found: set[_Item] = set()
        self._host_names: set[str] = set()
        self._remaining = {name: {each for each in items if not each.owner} for name, items in self._by_name.items()}

    def find(self, errors: Sequence[Error], files: Iterable[str], trust_errors: bool = True) -> bool:
        """Add the host code that explains these errors, and whatever is plainly the host's in these files.

        Returns whether there was any more. Without `trust_errors`, an error alone does not make code the host's.
        """
        before = sum(map(len, self.spans.values()))
        for error in errors:
            item = self._at_fault(error)
            reason = item and (self._sign(item) or self._host_name_in(item))
            if item and item not in self._found and (reason or trust_errors) and self._may_guard(item, bool(reason)):
                self._add(item, reason or "not marked __device__")
            elif item not in self._found:
                trust_errors = False  # the errors after a real one may only follow from it
        for name in files:
            self._add_plain_host_code(name)
        return sum(map(len, self.spans.values())) > before

    def joined(self, name: str) -> list[Span]:
        """A file's spans in order, with neighbours joined."""
        found: list[Span] = []
        for span in sorted(self.spans.get(name, ())):
            if found and re.fullmatch(r"[\s;]*", self.files[name].blanked[found[-1].end : span.start]):
                found[-1] = found[-1]._replace(end=max(found[-1].end, span.end))
            else:
                found.append(span)
        return found

    def words_elsewhere(self) -> set[str]:
        """The names that anything but the host code uses."""
        pieces = []
        for name, file in self.files.items():
            bounds = [0, *(each for span in self.joined(name) for each in (span.start, span.end)), len(file.blanked)]
            pieces += [file.blanked[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True)]
        return set(_WORD.findall(self._with_macros("\n".join(pieces))))

    def _add(self, item: _Item, reason: str) -> None:
        self._found.update(_walk(item.file, [item.declaration], item.owner))
        for name in () if item.owner else item.declaration.names:
            self._host_names.add(name)
            self._remaining[name].discard(item)
        self.spans[item.file].add(Span(item.declaration.start, item.declaration.end, reason))

    def _add_plain_host_code(self, name: str) -> None:
        file = self.files[name]
        for start, end, directive, _ in file.directives:
            for each in scan.references(file.text[start:end].lstrip()) if directive == "include" else ():
                if each.header and is_host_header(each.header) and each.header not in self._own_headers:
                    self.spans[name].add(Span(start, end, f"#include <{each.header.removeprefix(includes.PREFIX)}>"))
        for item in self._items[name]:
            is_open = item not in self._found and self._is_host_function(item)
            if is_open and (reason := self._sign(item) or self._host_name_in(item)) and not self._is_needed(item):
                self._add(item, reason)

    def _at_fault(self, error: Error) -> _Item | None:
        """The innermost declaration at an error's place, or else the host function that instantiated it."""
        found = [self._item_at(name, line, error.message) for name, line in error.places if name in self.files]
        callers = [each for each in found[1:] if each and (each in self._found or self._is_host_function(each))]
        return next(iter(callers + found), None)

    def _item_at(self, name: str, line: int, message: str) -> _Item | None:
        starts = self._line_starts[name]
        start, end = starts[min(line, len(starts) - 1) - 1], starts[min(line, len(starts) - 1)]
        items = self._items[name][: bisect.bisect_left(self._items[name], end, key=lambda item: item.declaration.start)]
        quoted = re.findall(r'"(\w+)"', message)[:1]

        def likelihood(item: _Item) -> tuple[bool, ...]:
            is_quoted = any(word in self._own_code(item) for word in quoted)
            return is_quoted, bool(self._sign(item)), item not in self._found, bool(item.owner)

        item = max((each for each in items if each.declaration.end > start), key=likelihood, default=None)
        while item and item.owner and _is_part_of_its_class(item):
            item = item.owner
        return item

    @functools.cached_property
    def _line_starts(self) -> dict[str, list[int]]:
        texts = {name: file.text for name, file in self.files.items()}
        return {name: [0, *(each.end() for each in re.finditer("\n", f"{text}\n"))] for name, text in texts.items()}

    def _may_guard(self, item: _Item, has_sign: bool) -> bool:
        """Whether a declaration that the compiler has refused is the host's."""
        if self._is_host_function(item):
            return has_sign or not self._is_needed(item)
        if item.declaration.kind is Kind.MACRO or self._is_marked(item) or self._is_needed(item):
            return False
        # A template can also be reached from an entry, as a kernel's traits are, or from a library's own code.
        return has_sign or not item.declaration.is_template

    def _is_host_function(self, item: _Item) -> bool:
        """Whether nvcc would compile it for the host alone. A macro's use counts if it declares only such functions."""
        if item.declaration.kind not in (Kind.FUNCTION, Kind.MACRO) or self._is_marked(item):
            return False
        head = self._with_macros(item.declaration.head)
        if item.declaration.kind is Kind.FUNCTION:
            return not _USABLE_ON_DEVICE.search(head)
        count = 1
        while count:
            head, count = re.subn(r"\{[^{}]*\}", ";", head)
        is_known = self._sign(item) or _WORD.findall(head)[0] in self._macros
        return bool(is_known) and not item.owner and not _DECLARES_MORE_THAN_FUNCTIONS.search(head) and "{" not in head

    def _is_marked(self, item: _Item) -> bool:
        """Whether it, or a member of it, is marked for the device."""
        return any(
            _DEVICE_MARK.search(_LAMBDA_MARK.sub("", self._with_macros(each.declaration.head)))
            or _LIBRARY_MARK.match(each.declaration.head)
            for each in _walk(item.file, [item.declaration])
        )

    def _is_needed(self, item: _Item) -> bool:
        declared = item.declaration.names
        if item.declaration.kind is Kind.MACRO:  # which functions it declares is not known, so any that it seems to
            code = self._with_macros(item.declaration.head)
            declared = frozenset(re.findall(r"[\w>*&]\s+(\w+)\s*(?:<[^<>]*>)?\s*\([^()]*\)[\s\\]*\{", code))
        return not item.declaration.head.startswith("using namespace") and not declared.isdisjoint(self._needed)

    @functools.cached_property
    def _needed(self) -> set[str]:
        """Every name that device code can reach, whatever its namespace."""
        pending = [item for item in self._all_items() if self._is_marked(item)]
        pending += [item for item in self._by_name["operator"] if not item.owner and not self._sign(item)]
        needed, seen = {"operator"}, set(pending)
        while pending:
            item = pending.pop()
            words = set(self._words(item)) - needed
            needed |= words
            members = _walk(item.file, item.declaration.members, item)
            reached = [each for each in members if "operator" in each.declaration.names]  # they are used without a name
            for each in reached + [each for word in words for each in self._by_name.get(word, ())]:
                if each not in seen and not (self._is_host_function(each) and self._sign(each)):
                    seen.add(each)
                    pending.append(each)
        return needed

    def _sign(self, item: _Item) -> str | None:
        """What in its code only a host can do. A function that the source itself declares is no sign of that."""
        signs = (match[0] for match in _HOST_SIGN.finditer(self._with_macros(self._own_code(item))))
        return next((sign for sign in signs if sign not in self._by_name or sign == "main" or sign.isupper()), None)

    def _host_name_in(self, item: _Item) -> str | None:
        """A name that it uses, and that only host code declares."""
        hidden = (word for word in self._words(item) if word in self._host_names)
        return next((word for word in hidden if self._remaining[word] <= {item}), None)

    def _words(self, item: _Item) -> list[str]:
        return _WORD.findall(self._with_macros(self._own_code(item)))

    def _own_code(self, item: _Item) -> str:
        """Its code, without the members that can be guarded by themselves."""
        code, declaration = self.files[item.file].code, item.declaration
        apart = [each for each in declaration.members if each.kind not in (Kind.FIELD, Kind.MACRO)]
        starts, ends = (
            [declaration.start, *(each.end for each in apart)],
            [*(each.start for each in apart), declaration.end],
        )
        return " ".join(code[start:end] for start, end in zip(starts, ends, strict=True))

    def _with_macros(self, code: str) -> str:
        """The code, followed by the body of every macro that it can expand."""
        pieces, seen = [code], set()
        for piece in pieces:
            for word in dict.fromkeys(_WORD.findall(piece)):
                if word in self._macros and word not in seen:
                    seen.add(word)
                    pieces += self._macros[word]
        return "\n".join(pieces)

    def _all_items(self) -> Iterator[_Item]:
        return (item for items in self._items.values() for item in items)


def _walk(file: str, declarations: Iterable[Declaration], owner: _Item | None = None) -> Iterator[_Item]:
    for declaration in declarations:
        yield (item := _Item(file, declaration, owner))
        yield from _walk(file, declaration.members, item)


def _is_part_of_its_class(item: _Item) -> bool:
    return item.declaration.kind in (Kind.FIELD, Kind.MACRO)
