"""Evaluate a constant expression of a source.

The entry `constant(EXPRESSION)` stands for an empty kernel whose template arguments are that value's type and bits. So
the value is in a symbol, and is cached, recorded and warmed as any kernel is.
"""

import re
import struct
from collections.abc import Sequence

from jitcache.compiler.signature import KINDS

# The arithmetic is exact. C++17 has no other way to a float's bits, and none to the sign of a zero.
_PROBE = """
#line 1 "<jitcache>"
namespace jc_probe {
template <int, unsigned, unsigned long long> __global__ void jc_constant() {}
template <class jc_t> constexpr unsigned jc_code_of(jc_t) { return jc_kind<jc_t>::jc_value; }
template <class jc_t> constexpr unsigned long long jc_bits(jc_t jc_x) { return (unsigned long long)jc_x; }
constexpr unsigned long long jc_bits(double jc_x) {
  if (jc_x != jc_x) return 0x7ff8ull << 48;
  if (jc_x < 0) return 1ull << 63 | jc_bits(-jc_x);
  if (jc_x > 1.7976931348623157e308) return 0x7ffull << 52;
  unsigned long long jc_exponent = 1022;
  for (; jc_x >= 2; jc_x /= 2) jc_exponent++;
  for (; jc_x < 1 && jc_exponent; jc_x *= 2) jc_exponent--;
  return (jc_exponent << 52) + (unsigned long long)(jc_x * 4503599627370496.0);
}
constexpr unsigned long long jc_bits(float jc_x) { return jc_bits((double)jc_x); }
}
"""
_VALUE = """\
#line 1 "<constant>"
constexpr auto jc_value_{index} = ({expression});
static_assert({is_number}, "a constant must be a number, a bool or an enum");
"""
_NUMBERS = [code for code, kind in enumerate(KINDS) if re.fullmatch(r"bool|char|u?int\d+|float(32|64)", kind)]


def entry_for(expression: str) -> str:
    return f"constant({expression.strip()})"


def expression_in(entry: str) -> str | None:
    return match[1] if (match := re.fullmatch(r"constant ?\((.*)\)", entry)) else None


def probes(entries: Sequence[str]) -> tuple[str, list[str]]:
    """Return the text that must follow the source, and the entries with each constant replaced by its kernel."""
    values, kernels = [], list(entries)
    for index, entry in enumerate(entries):
        if (expression := expression_in(entry)) is not None:
            code = f"jc_probe::jc_code_of(jc_value_{index})"
            is_number = f"{code} < 32 && {sum(1 << each for each in _NUMBERS)} >> {code} & 1"
            values.append(_VALUE.format(index=index, expression=expression, is_number=is_number))
            kernels[index] = f"jc_probe::jc_constant<{index}, {code}, jc_probe::jc_bits(jc_value_{index})>"
    return "".join([_PROBE, *values]) if values else "", kernels


def decode(symbol: str) -> bool | int | float:
    ((code, bits),) = re.findall(r"Lj(\d+)ELy(\d+)E", symbol)
    kind = list(KINDS)[int(code)]
    layout = "<d" if "float" in kind else "<?7x" if kind == "bool" else "<Q" if kind.startswith("uint") else "<q"
    value: bool | int | float = struct.unpack(layout, int(bits).to_bytes(8, "little"))[0]
    return value
