"""Structs by field name, and tuples for vectors."""

import collections
import contextlib
import ctypes
import gc
import re
import sys
import types

import numpy as np
import pytest
import torch
from support import ROOT, pinned_nvrtc, spy
from support.devices import STANDIN, emulate, on
from support.launchers import twice

import jitcache
from jitcache import counters, pointer
from jitcache.aot import replay, warmup
from jitcache.compiler import probing
from jitcache.errors import ArgumentError, LaunchError, NotWarmedError

AXPY = """
struct Shape { using index_t = unsigned; index_t n; bool negate; };
enum class Mode : unsigned char { kCopy, kAdd };
template <class T> struct Params : Shape {
  const T* __restrict__ x;
  T *y, *out;
  struct { float scale; short shifts[2]; } affine;
  Mode mode;
};
template <class T> __global__ void axpy(Params<T> p) {
  const unsigned i = threadIdx.x;
  if (i >= p.n) return;
  const T value = p.affine.scale * p.x[i] + p.affine.shifts[0] - p.affine.shifts[1] + (p.mode == Mode::kAdd ? p.y[i] : 0);
  p.out[i] = p.negate ? -value : value;
}
"""


def axpy():
    return jitcache.from_source(AXPY, entry="axpy<float>")


def params(device, **changes):
    x, y, out = (device.put(each) for each in (torch.arange(4.0), torch.ones(4), torch.zeros(4)))
    affine = {"scale": 2, "shifts": (5, 2)}
    return {"out": out, "x": x, "y": y, "n": 4, "negate": True, "affine": affine, "mode": 1} | changes


RESULT = [-4, -6, -8, -10]


@on(80)
def test_a_dict_fills_a_struct_in_both_launchers(device):
    kernel = axpy()
    for _ in range(2):
        given = params(device)
        kernel[1, 32](given)
        assert given["out"].tolist() == RESULT
    twice(lambda: kernel[1, 32](given))


@on(80)
def test_any_mapping_or_named_tuple_goes_by_its_names(device):
    given = params(device, affine=collections.namedtuple("Affine", "shifts scale")([5, 2], 2))
    axpy()[1, 32](types.MappingProxyType(given))
    assert given["out"].tolist() == RESULT


@on(80)
def test_the_other_fields_are_zero_only_on_request(device):
    given, kernel = params(device), axpy()
    few = {"x": given["x"], "out": given["out"], "n": 4, "affine": {"scale": 3, ...: 0}}
    with pytest.raises(ArgumentError, match="lacks the fields negate, y and mode"):
        kernel[1, 32](few)
    twice(lambda: kernel[1, 32](few | {...: 0}))
    assert given["out"].tolist() == [0, 3, 6, 9]


ITSELF = []
ITSELF += [ITSELF, ITSELF]
WHOLE = "argument 1 (Params<float> p)"


@on(80)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"negat": True}, f"{WHOLE} has no field 'negat'. Did you mean 'negate'?"),
        (lambda x: {"negat": True, ...: 0}, "has no field 'negat'"),
        (lambda x: {7: 1}, "has no field 7. It has n, negate, x, y, out, affine and mode."),
        (lambda x: {...: 1}, "set to zero"),
        (
            lambda x: {"x": x.view(torch.int32)},
            f"the field x (const float*) of {WHOLE} needs an array of float32, but got",
        ),
        (lambda x: {"y": x[::2]}, f"the field y (float*) of {WHOLE} is not contiguous"),
        (lambda x: {"y": x.data_ptr()}, "Wrap a raw address"),
        (lambda x: {"y": x.to("meta")}, "no memory of its own"),
        (lambda x: {"n": -1}, f"the field n (unsigned int) of {WHOLE} holds 0 to 4294967295"),
        (lambda x: {"n": x}, "is passed by value"),
        (lambda x: {"mode": 256}, f"the field mode (Mode) of {WHOLE} holds 0 to 255"),
        (lambda x: {"negate": 2}, "holds 0 to 1"),
        (lambda x: {"affine": {"scale": 1}}, f"the field affine (struct) of {WHOLE} lacks the field shifts"),
        (lambda x: {"affine": {"scale": 1e39, ...: 0}}, "the field affine.scale (float)"),
        (lambda x: {"affine": {"shifts": (1, 2**15), ...: 0}}, "the field affine.shifts[1] (short)"),
        (lambda x: {"affine": {"shifts": (1,), ...: 0}}, f"(short[2]) of {WHOLE} needs 2 items, but got 1"),
        (lambda x: {"affine": (1.0, (1, 2))}, "needs a dict of its fields"),
        (lambda x: {"affine": {"scale": 1, "shifts": ITSELF}}, "needs an integer"),
    ],
)
def test_a_wrong_field_is_named(device, change, message):
    kernel, given = axpy(), params(device)
    kernel[1, 32](given)
    with pytest.raises(ArgumentError, match=re.escape(message)):
        kernel[1, 32](given | change(given["x"]))


@on(80)
def test_only_a_field_that_the_kernel_writes_has_its_version_bumped(device):
    kernel, given = axpy(), params(device)
    before = {name: given[name]._version for name in ("x", "y", "out")}
    for launches in (1, 2):
        kernel[1, 32](given)
        assert [given[name]._version - version for name, version in before.items()] == [0, 0, launches]


@on(STANDIN)
def test_a_launch_keeps_no_reference_whether_it_is_made_or_refused(device):
    kernel, given = axpy(), params(device)
    kernel[1, 32](given)
    before = [sys.getrefcount(given[name]) for name in ("x", "out", "affine")]
    kernel[1, 32](given)
    with contextlib.suppress(ArgumentError):
        kernel[1, 32](given | {"mode": 256})  # the last field, so C has taken all the tensors
    gc.collect()
    assert [sys.getrefcount(given[name]) for name in ("x", "out", "affine")] == before


def test_a_launch_runs_where_its_fields_are_and_only_within_them():
    emulate("sm_80,sm_75")
    second = types.SimpleNamespace(put=lambda tensor: jitcache.emulator.on_device(tensor, 1))
    kernel, given = axpy(), params(second)
    raw = given | {name: pointer(given[name].data_ptr()) for name in ("x", "y", "out")}
    with spy.launches() as seen:
        for each in (given, given, raw, raw):
            kernel[1, 32](each)
    assert ([each.device for each in seen], given["out"].tolist()) == ([1] * 4, RESULT)
    with pytest.raises(ArgumentError, match=r"the field y \(float\*\) of .* is on cuda:0"):
        kernel[1, 32](given | {"y": jitcache.emulator.on_device(torch.ones(4), 0)})
    kernel[1, 32](given := params(types.SimpleNamespace(put=lambda tensor: tensor)))
    with pytest.raises(LaunchError, match="argument 1"):
        kernel[1, 32](given | {"n": 5})


def test_a_read_only_array_needs_a_const_field():
    emulate("sm_80")
    frozen = np.ones(4, "f4")
    frozen.flags.writeable = False
    given = params(types.SimpleNamespace(put=lambda tensor: tensor), x=frozen)
    axpy()[1, 32](given)
    with pytest.raises(ArgumentError, match=r"the field out .* is a read-only array"):
        axpy()[1, 32](given | {"out": frozen})


@on(80)
def test_a_graph_keeps_the_fields_of_its_capture(device):
    kernel, given = axpy(), params(device)
    kernel[1, 32](params(device))
    replay = device.capture(lambda: kernel[1, 32](given))
    given["affine"]["scale"] = 100
    assert given["out"].tolist() == [0] * 4
    replay()
    assert given["out"].tolist() == RESULT


@on(80)
def test_autotune_restores_what_a_struct_points_to(device):
    kernel, given = axpy(), params(device, negate=False)
    given["out"] = given["y"]  # out of the tuned function's arguments, so only the launch shows it

    @jitcache.autotune(space={"block": [32, 64, 128]})
    def accumulate(x, *, block):
        kernel[1, block](given)

    accumulate(given["x"])
    assert given["y"].tolist() == [4, 6, 8, 10]


@on(80)
def test_a_custom_op_with_a_struct_compiles_whole(device):
    kernel, given = axpy(), params(device)

    @jitcache.custom_op("test_structs::axpy", mutates=["out"])
    def op(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
        kernel[1, 32](given | {"out": out, "x": x, "y": y})

    torch.compile(op, backend="eager", fullgraph=True)(given["out"], given["x"], given["y"])
    assert given["out"].tolist() == RESULT
    bare = params(device)
    torch.compile(lambda p: kernel[1, 32](p | {"n": len(p["x"])}), backend="eager")(bare)
    assert bare["out"].tolist() == RESULT


VALUES = """
#include <cuda_fp16.h>
template <class T> struct Complex { T re, im; __device__ Complex(T re); __device__ T imag() const; };
template <class T, int N> struct Array { T items[N]; };
struct Bits { int low : 3; unsigned high : 11; bool flag : 1; union { float real; struct { short a, b; }; }; };
struct Tag {};
__global__ void k(dim3 d, float3 v, half2 h, Complex<double> z, Array<int2, 2> pairs, Bits bits, Tag tag) {}
"""


class Bits(ctypes.Structure):
    _fields_ = (("word", ctypes.c_uint), ("real", ctypes.c_float))


@on(STANDIN)
def test_tuples_numbers_unions_and_bit_fields_become_the_compilers_bytes(device):
    kernel, bits = jitcache.from_source(VALUES), {"low": -2, "high": 1025, "flag": True}
    right = [torch.Size([2, 3]), (1, 2.5, 3), [0.5, -1], 1 - 2j, [(1, 2), {"y": 4, "x": 3}], bits | {"real": 1.5}, {}]
    expected = [
        *(np.array(*each).tobytes() for each in (([2, 3, 1], "u4"), ([1, 2.5, 3], "f4"), ([0.5, -1], "f2"))),
        *(np.array(*each).tobytes() for each in ((1 - 2j, "c16"), ([1, 2, 3, 4], "i4"))),
        bytes(Bits(6 | 1025 << 3 | 1 << 14, 1.5)),
        b"\0",
    ]
    with spy.launches(run=False) as seen:
        kernel[1, 1](*right)
        twice(lambda: kernel[1, 1](*right[:5], *expected[5:]))
    assert [each.arguments for each in seen] == [expected] * len(seen)
    for position, value, message in [
        (0, (1, 2, 3, 4), r"\(dim3 d\) needs 1 to 3 items, but got 4"),
        (1, (1, 2), r"\(float3 v\) needs 3 items, but got 2"),
        (1, 1.0, "needs a tuple or a list of 3 items"),
        (2, (1, 1e5), r"the field y \(__half\) .* would become infinite"),
        (3, (1, 2), "needs a complex number"),
        (5, bits | {"real": 1, "b": 1}, "takes only one of real and b"),
        (5, bits | {"a": 1}, "lacks the field b"),
        (5, bits | {"real": 1, "low": 4}, "holds -4 to 3"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel[1, 1](*right[:position], value, *right[position + 1 :])


@on(80)
def test_a_modules_variable_takes_a_dict(device):
    text = """
        struct Line { float2 slope; const float* offset; };
        __constant__ Line lines[2];
        __global__ void k(float* out) { *out = lines[1].slope.y + *lines[1].offset; }"""
    module, out, offset = jitcache.module(source=text), device.put(torch.zeros(1)), device.put(torch.ones(1))
    module.write("lines", [{...: 0}, {"slope": (1, 2), "offset": offset}])
    module["k"][1, 1](out)
    assert out.item() == 3
    with pytest.raises(
        ArgumentError, match=r"the field \[1\] \(Line\) of the variable lines .* lacks the field offset"
    ):
        module.write("lines", [{...: 0}, {"slope": (1, 2)}])


def test_a_struct_whose_code_and_sizeof_disagree_takes_no_dict(emulator):
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    kernel = jitcache.from_source("""
        struct Empty {};
        struct Inner : Empty { int a[3]; size_t b; };
        struct Built { int c; __device__ Built() {} };
        struct Base { float d; alignas(16) Inner inner; Built built; unsigned short e : 8; };
        struct Other {};
        struct P : Base, Other { unsigned char f; __device__ P() {} };
        __global__ void k(P p, int* out) { *out = p.f; }""")
    with pytest.raises(ArgumentError, match="did not describe its fields"):
        kernel[1, 1]({...: 0}, None)


def replayed(tmp_path, work, warm_in):
    """Record `work`, build its manifest, and run it again with no compiler."""
    emulate("sm_80")
    jitcache.configure(record=tmp_path / "manifest.toml")
    work()
    jitcache.configure(record=None, dir=warm_in)
    for job in warmup.plan(replay.selections(str(tmp_path / "manifest.toml")), warmup.destinations(80)):
        job.fetch()
    emulate("sm_80,sm_80")  # a new host, with nothing loaded
    jitcache.configure(on_miss="error", nvrtc=tmp_path / "absent")
    before = counters.value("compiles")
    work()
    assert counters.value("compiles") == before


def launch_on_the_cpu():
    given = params(types.SimpleNamespace(put=lambda tensor: tensor))
    kernel = axpy()
    twice(lambda: kernel[1, 32](given))
    assert given["out"].tolist() == RESULT


def test_structs_and_constants_work_frozen_from_a_manifest(tmp_path):
    def work():
        launch_on_the_cpu()
        assert jitcache.module(source=AXPY, entries="axpy<float>").constant("sizeof(Params<double>)") == 48

    replayed(tmp_path, work, tmp_path / "other cache")


def test_an_entry_without_layouts_takes_bytes_and_then_learns_its_fields(tmp_path, monkeypatch):
    emulate("sm_80")
    jitcache.configure(dir=tmp_path / "cache", on_miss="compile")
    with monkeypatch.context() as patch:
        patch.setattr(probing, "_with_layouts", lambda compiled, *rest: compiled)
        axpy().compile()
    jitcache.configure(on_miss="error")
    kernel = axpy()
    twice(lambda: kernel[1, 32](bytes(48)))
    with pytest.raises(NotWarmedError, match="-Djc_layouts"):
        launch_on_the_cpu()
    jitcache.configure(on_miss="compile")
    kernel[1, 32](bytes(48))
    given = params(types.SimpleNamespace(put=lambda tensor: tensor))
    twice(lambda: kernel[1, 32](given))
    replayed(tmp_path, launch_on_the_cpu, tmp_path / "cache")


def test_the_manuals_examples_run(emulator, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text())
    chosen = [each for each in blocks if re.search(r"import jitcache|from_source\(|source=", each)]
    exec("\n".join(chosen).replace('"cuda"', '"cpu"'), names := {})
    assert len(chosen) == 4
    assert names["out"].tolist() == [1, 2, 4, 6, 8, 9, 9, 9, 0, 1, 2, 3, *range(24, 2000, 2)]


@on(STANDIN)
def test_a_std_array_and_an_empty_struct_take_their_literals(device):
    kernel = jitcache.from_source("#include <array>\nstruct Tag {}; __global__ void k(std::array<short, 2> a, Tag) {}")
    with spy.launches(run=False) as seen:
        twice(lambda: kernel[1, 1]([1, 2], {}))
    assert {tuple(each.arguments) for each in seen} == {(b"\1\0\2\0", b"\0")}
