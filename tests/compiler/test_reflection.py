"""The compiler's account of a struct, held against what a kernel of the same compiler measures."""

import copy
import math

import pytest
import torch
from support import pinned_nvrtc
from support.devices import on

import jitcache
from jitcache.artifacts.artifact import entry_of, structs_of, validate
from jitcache.cache.entry import DamagedError
from jitcache.compiler import dataflow, nvrtc, pool
from jitcache.errors import ArgumentError, CompileError

TYPES = """
#include <cuda_fp16.h>
#define STRIDES(name) index_t name##_rows, name##_columns
enum class Mode : signed char { kOn };
namespace lib {
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T values[N]; };
struct Empty {};
struct Base { using index_t = unsigned long long; static constexpr int kSize = 1; STRIDES(x); int shadowed; char tail; Base() {} };
template <class T> class Params : public Base, Empty {
 public:
  char early;
  short shadowed;
#if 0
  int absent;
#endif
  const Pack<T, 4>* __restrict__ packs;
  T table[2][3];
  union { int number; bool flags[2]; };
  unsigned few : 3, : 2, more : 7;
  struct __attribute__((packed)) { char c; double d; } tight;
  Empty tag;
  __int128 wide;
 private:
  Mode mode;
};
}
template <class T> __global__ void k(int n, lib::Params<T> params) {}
"""
FIELDS = [  # the name, the first bit, and the type as it is checked
    ("x_rows", 0, "unsigned long long"),
    ("x_columns", 64, "unsigned long long"),
    ("Base::shadowed", 128, "int"),
    ("tail", 160, "char"),
    ("early", 168, "char"),  # in its base's padding
    ("shadowed", 176, "short"),
    ("packs", 192, "const struct*"),
    ("table", 256, "struct[12 bytes]"),
    ("number", 352, "int"),
    ("flags", 352, "struct[2 bytes]"),
    ("few", 384, "unsigned int"),
    ("more", 389, "unsigned int"),
    ("tight", 400, "struct[9 bytes]"),
    ("tag", 472, "struct[0 bytes]"),
    ("wide", 512, "struct[16 bytes]"),
    ("mode", 640, "signed char"),
]


def artifact_of(text, entry=None, sm=80, **keywords):
    return jitcache.from_source(text, entry=entry, **keywords).compile(sm)


@pytest.mark.parametrize("release", ["12.1", "12.8", "13.0", "13.5"])
def test_each_compiler_describes_every_kind_of_field(release):
    jitcache.configure(nvrtc=pinned_nvrtc(release))
    nothing, layout = structs_of(artifact_of(TYPES, "k<__half>", 120 if release == "13.5" else 80)).layouts
    assert nothing is None
    assert layout.type.endswith("Params<__half>")
    assert [(each.name, each.bits.start, each.parameter.type) for each in layout.fields] == FIELDS
    fields = {each.name: each for each in layout.fields}
    assert (fields["packs"].parameter.element, fields["packs"].parameter.alignment) == ("float16", 8)
    (row,) = fields["table"].fields
    assert (fields["table"].type, row.length, row.fields[0].parameter.kind) == ("__half[2][3]", 3, "float16")
    assert [each.offset for each in fields["tight"].fields] == [0, 1]


@pytest.mark.parametrize(
    ("parameters", "compiles"), [("float* x, Plain* p", 1), ("Plain p", 2), ("Plain p, WithEnum e", 3)]
)
def test_only_a_struct_by_value_costs_more_compiles(parameters, compiles, monkeypatch):
    calls, compile_program = [], nvrtc.compile_program
    monkeypatch.setattr(nvrtc, "compile_program", lambda *given: calls.append(given) or compile_program(*given))
    text = "enum E { kA }; struct Plain { float* x; int n; }; struct WithEnum { E e; };"
    artifact_of(f"{text} __global__ void counted({parameters}) {{}}")
    assert len(calls) == compiles


def test_asking_for_a_layout_does_not_change_the_code_of_later_compiles():
    text = "struct P { float *a, *b; }; __global__ void k(const __grid_constant__ P p) { *p.a = *p.b; } // "
    pool.stop_idle()
    assert artifact_of(text + "first").cubin == artifact_of(text + "second").cubin


@pytest.mark.parametrize("options", ["", "--dopt=on"])
def test_debugging_macros_and_options_do_not_change_a_layout(options):
    text = "struct P {\n#ifdef __CUDACC_DEBUG__\nint b, a;\n#else\nint a, b;\n#endif\n}; __global__ void k(P p) {}"
    assert [each.name for each in structs_of(artifact_of(text, options=options)).layouts[0].fields] == ["a", "b"]


@pytest.mark.parametrize(
    ("body", "read_only"),
    [
        ("p.out[i] = p.a[i] + p.b[i];", "a b"),
        ("if (p.a) atomicAdd(p.b + (int)p.a[0], 1);", "a out"),
        ("float *a = p.a, *b = p.b; *(a + (i ? b - a : 1)) = p.out[0];", "out"),
        ("*(float**)p.out = p.a;", "b"),
        ("hidden(p.a); p.b[0] = *p.out;", "out"),
        ('asm volatile("{ AGAIN: st.f32 [%0], 0f00000000; }" :: "l"(p.b));', "a out"),
        ("*(float*)((size_t)p.a & ~15ull) = p.b[0];", "b out"),
        ("(&p.a)[i][0] = 0;", ""),
        ("whole(p);", ""),
        ("float* both[] = {p.a, p.b, p.a + 1, p.b + 1}; both[i][0] = *p.out;", "out"),
    ],
)
@pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
def test_a_pointer_is_read_only_if_no_write_can_reach_it(body, read_only, qualifier):
    text = f"""
        struct P {{ float *a, *b, *out; }};
        __device__ __noinline__ void hidden(float* x) {{ *x = 0; }}
        __device__ __noinline__ void whole(const P& p) {{ (&p.a)[threadIdx.x][0] = 0; }}
        __global__ void k({qualifier} P p) {{ [[maybe_unused]] int i = threadIdx.x; {body} }}"""
    (offsets,) = structs_of(artifact_of(text)).read_only
    assert [name for at, name in enumerate(("a", "b", "out")) if 8 * at in offsets] == read_only.split()


def test_a_pointer_is_followed_through_a_register_that_points_into_the_struct():
    ptx = """.visible .entry k(.param .align 8 .b8 k_param_0[24])
{
    mov.b64 %rd1, k_param_0; add.s64 %rd2, %rd1, 16;
    ld.param.u64 %rd3, [%rd2+-8]; ld.param.u64 %rd4, [%rd2];
    ld.global.f32 %f1, [%rd4]; st.global.f32 [%rd3], %f1;
    MORE
}"""
    assert dataflow.never_written(ptx.replace("MORE", ""), "k", [[0, 8, 16]]) == [[0, 16]]
    assert dataflow.never_written(ptx.replace("MORE", "add.s64 %rd2, %rd2, 8;"), "k", [[0, 8, 16]]) == [[]]


@pytest.mark.parametrize(("column", "value"), [(8, 12), (8, -4), (4, 64), (1, "float128"), (9, 2), (5, 0), (8, "0")])
def test_a_stored_layout_that_leaves_its_struct_is_damage(column, value):
    entry = copy.deepcopy(entry_of(artifact_of("struct P { int a, b; }; __global__ void k(P p) {}")))
    validate(entry)
    entry.metadata["layouts"][0][-1][1][column] = value
    with pytest.raises(DamagedError):
        validate(entry)


CONSTANTS = """
// /// kernel
// entries = ["k<T>", "constant(Traits<T>::kBytes)"]
// [params]
// T = ["float", "double"]
// Rows = 3
// ///
#include <cuda/std/limits>
#define TILE 32
enum class Mode : signed char { kOff = -2 };
template <class T> struct Traits { static constexpr int kBytes = TILE * sizeof(T); };
template <class T> __global__ void k(T* x) {}
"""


def test_a_constant_comes_back_exactly():
    expected = {
        "Traits<T>::kBytes * Rows": 768,
        "Mode::kOff": -2,
        "~0ull": 2**64 - 1,
        "TILE > 4": True,
        "0.1": 0.1,
        "-0.1f": -torch.tensor(0.1).item(),
        "4.9406564584124654e-324": 5e-324,
        "1.7976931348623157e308": 1.7976931348623157e308,
        "0.0": 0.0,
        "-cuda::std::numeric_limits<float>::infinity()": -math.inf,
        "__CUDA_ARCH__": 890,
    }
    entries = ["k<T>", *(f"constant({each})" for each in expected)]
    module = jitcache.module(source=CONSTANTS, entries=entries, T="double")
    found = {each: module.constant(each, target=89) for each in expected}
    assert (found, list(map(type, found.values()))) == (expected, list(map(type, expected.values())))


@on(80)
def test_a_constant_is_for_the_current_device_unless_a_target_is_named(device):
    module = jitcache.module(source=CONSTANTS)
    assert (module.constant("__CUDA_ARCH__"), module.constant("__CUDA_ARCH__", target=75)) == (10 * device.sm, 750)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("Traits<T>::kByte", CompileError, 'has no member "kByte"'),
        ("Traits<T>{}", CompileError, "must be a number, a bool or an enum"),
        ("threadIdx.x", CompileError, "constant value"),
        (3, ArgumentError, "in a string"),
    ],
)
def test_what_is_no_constant_is_refused(expression, error, message):
    with pytest.raises(error, match=message):
        jitcache.module(source=CONSTANTS).constant(expression, target=80)
