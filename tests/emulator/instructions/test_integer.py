import pytest
from support.asm import check, to_signed
from support.devices import on

NONZERO = {1: [1, 7, 2**31 - 1, 2**32 - 3, 12345]}


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def octets(value, signed):
    return [to_signed(value >> shift, 8) if signed else value >> shift & 255 for shift in (0, 8, 16, 24)]


def halves(value):
    return [to_signed(value >> shift, 16) for shift in (0, 16)]


CASES = [
    ("add.s16", "hhh", lambda a, b: a + b),
    ("add.u64", "lll", lambda a, b: a + b),
    ("add.sat.s32", "rrr", lambda a, b: max(min(a + b, 2**31 - 1), -(2**31))),
    ("sub.s32", "rrr", lambda a, b: a - b),
    ("mul.lo.s32", "rrr", lambda a, b: a * b),
    ("mul.hi.s32", "rrr", lambda a, b: a * b >> 32),
    ("mul.hi.u16", "hhh", lambda a, b: a * b >> 16),
    ("mul.hi.u64", "lll", lambda a, b: a * b >> 64),
    ("mul.hi.s64", "lll", lambda a, b: a * b >> 64),
    ("mul.wide.s32", "lrr", lambda a, b: a * b),
    ("mul.wide.u16", "rhh", lambda a, b: a * b),
    ("mad.lo.s64", "llll", lambda a, b, c: a * b + c),
    ("mad.wide.u32", "lrrl", lambda a, b, c: a * b + c),
    ("mad.hi.u32", "rrrr", lambda a, b, c: (a * b >> 32) + c),
    ("mul24.lo.s32", "rrr", lambda a, b: to_signed(a, 24) * to_signed(b, 24)),
    ("mad24.hi.u32", "rrrr", lambda a, b, c: (a % 2**24 * (b % 2**24) >> 16) + c),
    ("min.s32", "rrr", min),
    ("max.u64", "lll", max),
    ("neg.s32", "rr", lambda a: -a),
    ("abs.s64", "ll", abs),
    ("sad.s32", "rrrr", lambda a, b, c: abs(a - b) + c),
    ("div.s32", "rrr", quotient),
    ("div.u64", "lll", quotient),
    ("rem.s32", "rrr", lambda a, b: a - b * quotient(a, b)),
    ("rem.u64", "lll", lambda a, b: a % b),
    ("dp4a.u32.s32", "rrrr", lambda a, b, c: c + sum(map(int.__mul__, octets(a, False), octets(b, True)))),
    ("dp2a.lo.s32.s32", "rrrr", lambda a, b, c: c + sum(map(int.__mul__, halves(a), octets(b, True)))),
    ("dp2a.hi.s32.u32", "rrrr", lambda a, b, c: c + sum(map(int.__mul__, halves(a), octets(b, False)[2:]))),
]


@on(90)
@pytest.mark.parametrize(("name", "registers", "reference"), CASES, ids=[case[0] for case in CASES])
def test_an_instruction_agrees_with_python(device, name, registers, reference):
    text = f"{name} {', '.join(f'%{index}' for index in range(len(registers)))};"
    check(device, text, registers, reference, name[-3] == "s", NONZERO if name[:3] in ("div", "rem") else None)


@on(90)
@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("add.cc.u32 t, %1, %2; addc.u32 %0, %3, 0;", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 0;", lambda a, b, c: c - (a < b)),
        ("sub.cc.u32 t, %1, %2; addc.u32 %0, %3, 0;", lambda a, b, c: c + (a >= b)),
        ("add.cc.u32 t, %1, %2; subc.u32 %0, %3, 0;", lambda a, b, c: c - 1 + (a + b >> 32)),
        ("sub.cc.u32 t, %1, %2; subc.cc.u32 t, %3, %2; subc.u32 %0, 0, 0;", lambda a, b, c: -(c < b + (a < b))),
        ("mad.lo.cc.u32 t, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0;", lambda a, b, c: a * b + c >> 32),
    ],
)
def test_the_carry_passes_between_instructions(device, text, reference):
    check(device, f"{{ .reg .u32 t; {text} }}", "rrrr", reference)
