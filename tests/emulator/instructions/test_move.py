import pytest
from support.asm import check, run
from support.devices import Emulated, on

from jitcache import LaunchError
from jitcache.emulator import ptx


@on(90)
@pytest.mark.parametrize(
    ("text", "reference"),
    [
        (".reg .v4 .b32 v; mov.v4.b32 v, {%1, %2, 3, 4}; sub.u32 v.w, v.x, v.g; mov.b32 %0, v.a;", lambda a, b: a - b),
        (
            ".reg .v2 .b32 v; mov.v2.b32 v, {%1, %2}; mov.v2.b32 {v.y, v.x}, v; sub.u32 %0, v.x, v.y;",
            lambda a, b: b - a,
        ),
        (
            ".reg .v2 .b16 v, w; mov.b32 v, %1; mov.b32 w, %2; mov.b16 v.y, w.x; mov.b32 %0, v;",
            lambda a, b: a % 65536 | b << 16,
        ),
        (
            ".local .v2 .b32 m; .reg .v2 .b32 v<2>; mov.v2.b32 v0, {%1, %2}; st.local.v2.b32 [m], v0;"
            "ld.local.v2.b32 v1, [m]; sub.u32 %0, v1.x, v1.y;",
            lambda a, b: a - b,
        ),
    ],
    ids=["elements", "swap", "packing", "memory"],
)
def test_vector_registers_hold_their_elements(device, text, reference):
    check(device, f"{{ {text} }}", "rrr", reference)


def test_a_128_bit_register_is_refused_by_name():
    with pytest.raises(LaunchError, match=r"does not support the instruction mov\.b128"):
        run(Emulated(90), "{ .reg .b128 q; mov.b128 q, {%1, %1}; mov.b128 {%0, _}, q; }", "ll", [1])


def test_a_vector_of_eight_is_moved_whole(monkeypatch):
    """ptxas refuses it on this SM, so it is put into the PTX afterwards."""
    wide = "mov.v8.u16 {a7, a6, a5, a4, a3, a2, a1, a0}, {a0, a1, a2, a3, a4, a5, a6, a7};"
    parse = ptx.parse
    monkeypatch.setattr(ptx, "parse", lambda text: parse(text.replace("/*wide*/", wide)))
    text = "{ .reg .u16 a<8>; mov.b32 {a0, a1}, %1; /*wide*/ mov.b32 %0, {a6, a7}; }"
    assert run(Emulated(89), text, "rr", [0x12345678]) == [0x56781234]
