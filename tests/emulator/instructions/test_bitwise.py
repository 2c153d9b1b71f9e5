import pytest
from support.asm import check, to_signed
from support.devices import on

AMOUNTS = [0, 1, 5, 16, 31, 32, 33, 64, 200]


def permuted(a, b, selectors):
    result = 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (b << 32 | a) >> 8 * (selector & 7) & 255
        result |= (255 * (byte >> 7) if selector & 8 else byte) << 8 * position
    return result


def inserted(field, base, start, length):
    mask = (1 << length) - 1 << start
    return base & ~mask | field << start & mask


CASES = [
    ("and.b32 %0, %1, %2", "rrr", lambda a, b: a & b, ()),
    ("or.b64 %0, %1, %2", "lll", lambda a, b: a | b, ()),
    ("xor.b16 %0, %1, %2", "hhh", lambda a, b: a ^ b, ()),
    ("not.b32 %0, %1", "rr", lambda a: ~a, ()),
    ("cnot.b32 %0, %1", "rr", lambda a: a == 0, ()),
    ("lop3.b32 %0, %1, %2, %3, 0x6a", "rrrr", lambda a, b, c: a & b ^ c, ()),
    ("shl.b32 %0, %1, %2", "rrr", lambda a, n: a << n, (1,)),
    ("shl.b64 %0, %1, %2", "llr", lambda a, n: a << n, (1,)),
    ("shr.u16 %0, %1, %2", "hhr", lambda a, n: a >> n, (1,)),
    ("shr.s32 %0, %1, %2", "rrr", lambda a, n: to_signed(a, 32) >> n, (1,)),
    ("shf.l.wrap.b32 %0, %1, %2, %3", "rrrr", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, (2,)),
    ("shf.r.clamp.b32 %0, %1, %2, %3", "rrrr", lambda a, b, n: (b << 32 | a) >> min(n, 32), (2,)),
    ("popc.b64 %0, %1", "rl", int.bit_count, ()),
    ("clz.b32 %0, %1", "rr", lambda a: 32 - a.bit_length(), ()),
    ("brev.b32 %0, %1", "rr", lambda a: int(f"{a:032b}"[::-1], 2), ()),
    ("bfind.u64 %0, %1", "rl", lambda a: a.bit_length() - 1, ()),
    ("bfind.s32 %0, %1", "rr", lambda a: min(a, 2**32 - 1 - a).bit_length() - 1, ()),
    ("bfind.shiftamt.u32 %0, %1", "rr", lambda a: 32 - a.bit_length() if a else -1, ()),
    ("bfe.u32 %0, %1, %2, %3", "rrrr", lambda a, start, n: a >> start & (1 << n) - 1, (1, 2)),
    ("bfe.s32 %0, %1, %2, %3", "rrrr", lambda a, start, n: n and to_signed(to_signed(a, 32) >> start, n), (1, 2)),
    ("bfi.b64 %0, %1, %2, %3, %4", "lllrr", inserted, (2, 3)),
    ("bmsk.clamp.b32 %0, %1, %2", "rrr", lambda start, n: (1 << n) - 1 << start, (0, 1)),
    ("bmsk.wrap.b32 %0, %1, %2", "rrr", lambda start, n: (1 << n % 32) - 1 << start % 32, (0, 1)),
    ("szext.clamp.s32 %0, %1, %2", "rrr", lambda a, n: n and to_signed(a, min(n, 32)), (1,)),
    ("szext.wrap.u32 %0, %1, %2", "rrr", lambda a, n: a % (1 << n % 32), (1,)),
    ("prmt.b32 %0, %1, %2, %3", "rrrr", permuted, ()),
]


@on(90)
@pytest.mark.parametrize(("text", "registers", "reference", "amounts"), CASES, ids=[c[0].split()[0] for c in CASES])
def test_an_instruction_agrees_with_python(device, text, registers, reference, amounts):
    check(device, text + ";", registers, reference, choices=dict.fromkeys(amounts, AMOUNTS))
