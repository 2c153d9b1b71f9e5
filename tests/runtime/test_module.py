import ctypes
import pickle

import numpy as np
import pytest
import torch
from support import as_a_new_process, entry_files
from support.devices import capturing, emulate, on

import jitcache
from jitcache import ArgumentError, TemplateError

COUNTING = """
    __device__ int total;
    __global__ void add(int n) { atomicAdd(&total, n); }
    extern "C" __global__ void report(int* out) { *out = total; }
    namespace inner { __global__ void clear() { total = 0; } }
    template <typename T> __global__ void convert(T* out) { *out = total; }
"""
VARIABLES = """
    #include <cuda_bf16.h>
    struct Box { int count; float scale; };
    namespace fir { __constant__ float taps[2][3]; }
    __device__ unsigned char small = 7;
    __device__ __nv_bfloat16 coarse[2];
    __constant__ Box box;
    __device__ float* where;
    __global__ void use() { *where = fir::taps[1][2] * box.scale + box.count + small + float(coarse[1]); }
"""


@pytest.fixture
def variables(emulator, lasting_cache):
    return jitcache.module(source=VARIABLES)


@on(61, 90)
def test_kernels_of_a_module_share_its_variables(device, either_launcher):
    module, out = jitcache.module(source=COUNTING), device.put(torch.zeros(1, dtype=torch.int32))
    module["inner::clear"][1, 1]()
    module["add"][1, 5](1)
    module["report"][1, 1](out)
    assert out.item() == module.read("total") == 5
    module.write("total", 40)
    jitcache.module(source=COUNTING)["add"][1, 1](2)  # the same source is the same module
    assert module.read("total") == 42


@on(89)
@pytest.mark.parametrize("first", ["get", "module", "write"])
def test_a_kernel_that_is_loaded_alone_is_refused_a_variable_that_another_writes(device, first):
    if first == "get":
        jitcache.from_source(COUNTING, entry="add")[1, 1](3)
    elif first == "module":
        jitcache.module(source=COUNTING)["add"][1, 1](3)
    else:
        jitcache.module(source=COUNTING).write("total", 3)
    for entry in ("report", "convert<int>"):
        with pytest.raises(jitcache.LaunchError, match=r"both use the variable total .* jitcache.module"):
            jitcache.from_source(COUNTING, entry=entry)[1, 1](device.put(torch.zeros(1, dtype=torch.int32)))


TABLES = """
    __constant__ int unset[2], zeros[2] = {}, primes[2] = {2, 3};
    __device__ int table[2] = {10, 20};
    __device__ const int fixed[2] = {100, 200};
    __device__ int calls, marks[2];
    __device__ __noinline__ int at(const int* values, int i) { return values[i]; }
    __device__ __noinline__ void note(int i) { marks[i] = 1; }
    template <int I> __global__ void look(int* out, int i) { *out = zeros[i] + primes[i] + table[i] + at(fixed, i); }
    __global__ void count(int* out, int i) { *out = ++calls; }
    __global__ void filter(int* out, int i) { *out = unset[i]; }
    template <int I> __global__ void logged(int* out, int i) { note(i); }
"""


@on(89)
def test_kernels_that_are_loaded_alone_may_share_tables_and_keep_a_variable_each(device):
    out = device.put(torch.zeros(1, dtype=torch.int32))
    for entry, expected in [("look<0>", 223), ("look<1>", 223), ("count", 1), ("count", 2), ("logged<0>", 2)]:
        jitcache.from_source(TABLES, entry=entry)[1, 1](out, 1)
        assert out.item() == expected
    for entry, words in [("filter", "__constant__ unset .* nothing can set"), ("logged<1>", "the variable marks ")]:
        with pytest.raises(jitcache.LaunchError, match=f"{words}.*jitcache.module"):
            jitcache.from_source(TABLES, entry=entry)[1, 1](out, 1)


def test_a_variable_of_vectors_refuses_a_dtype_that_it_would_misread(emulator):
    module = jitcache.module(source="__device__ float4 corners[2]; __global__ void k() {}")
    module.write("corners", np.ones(8, "f4"))
    with pytest.raises(ArgumentError, match="would misread an array of float64"):
        module.write("corners", np.ones(4))


def test_a_module_is_one_compile_one_load_and_one_entry(emulator, cache):
    module, out = jitcache.module(source=COUNTING, entries=["*", "convert<float>"]), np.zeros(1, "f4")
    module["add"][1, 3](1)
    module["convert< float >"][1, 1](out)
    assert out == 3
    assert (jitcache.stats()["compiles"], jitcache.stats()["loads"]) == (1, 1)
    assert [path.parts[-3] for path in entry_files(cache)] == ["jitcache-module-v1"]
    as_a_new_process()
    assert jitcache.module(source=COUNTING, entries=["convert<float>", "*"]).compile().origin == "shared"


def test_each_device_has_its_own_variables():
    emulate("sm_80,sm_80")
    module = jitcache.module(source=COUNTING)
    module.write("total", 1, device=0)
    module.write("total", 2, device="cuda:1")
    assert [module.read("total", device=each) for each in (0, 1)] == [1, 2]


def test_a_block_lists_entries_and_parameters_fill_them(emulator, write):
    block = '// /// kernel\n// entries = ["add", "convert<T>"]\n// [params]\n// T = ["float", "double"]\n// ///\n'
    module, out = jitcache.module(write("counting.cu", block + COUNTING), T="float64"), np.zeros(1)
    module["add"][1, 2](4)
    pickle.loads(pickle.dumps(module))["convert<T>"][1, 1](out)
    assert out == 8
    assert module["convert"].compile().key == module.compile().key
    assert module.read("total", device=torch.zeros(1).device) == 8


def test_a_kernel_that_a_macro_names_is_found(emulator):
    source = "#define MAKE(n) __global__ void set_##n(int* out) { *out = n; }\nMAKE(1) MAKE(2)"
    module, out = jitcache.module(source=source), np.zeros(1, "i4")
    module["set_2"][1, 1](out)
    assert out == 2
    with pytest.raises(TemplateError, match="It has: set_1, set_2"):
        module["set_3"][1, 1](out)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: jitcache.module(source=COUNTING)["ad"], TemplateError, "Did you mean 'add'"),
        (lambda: jitcache.module(source=COUNTING)["clear"][1, 1](), TemplateError, "Did you mean 'inner::clear'"),
        (lambda: jitcache.module(source=COUNTING)["convert<int>"], TemplateError, "a template with its arguments"),
        (lambda: jitcache.module(source=COUNTING)[1, 32], ArgumentError, "with a kernel's name"),
        (lambda: jitcache.module(source=COUNTING, entries=["nope"]).compile(), jitcache.CompileError, "nope"),
        (lambda: jitcache.module(source=COUNTING, entries=[]), ArgumentError, "list of kernels' names"),
        (lambda: jitcache.module(source=COUNTING, entry="add"), TemplateError, "entries"),
        (lambda: jitcache.module(COUNTING), ArgumentError, "source=text"),
        (lambda: jitcache.module("rmsnorm"), TemplateError, "built-in operator"),
        (lambda: jitcache.from_source(COUNTING), TemplateError, "jitcache.module gives them all"),
    ],
)
def test_a_mistake_is_named(emulator, lasting_cache, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


class Box(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("scale", ctypes.c_float))


@on(89)
def test_each_kind_of_variable_is_written_and_read(device):
    module, out = jitcache.module(source=VARIABLES), device.put(torch.zeros(1))
    assert module.read("small") == 7
    module.write("fir::taps", device.put(torch.arange(6.0).view(2, 3)))
    module.write("coarse", [0, 0.5])
    module.write("box", Box(100, 2.0))
    module.write("where", jitcache.pointer(out))
    module["use"][1, 1]()
    assert out.item() == 5 * 2 + 100 + 7 + 0.5
    taps = module.read("fir::taps")
    assert (taps.dtype, taps.tolist()) == (np.float32, [[0, 1, 2], [3, 4, 5]])
    assert module.read("coarse").tolist() == [0, 0.5]
    assert module.read("box").tobytes() == bytes(Box(100, 2.0))
    assert module.read("where") == out.data_ptr()


def test_a_host_array_in_another_order_is_written_by_index(variables):
    variables.write("fir::taps", np.asfortranarray(np.arange(6, dtype="f4").reshape(2, 3)))
    assert variables.read("fir::taps").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("taps", 0, "Did you mean 'fir::taps'"),
        ("fir::taps", np.ones((2, 3)), "needs an array of float32, but got one of float64"),
        ("fir::taps", np.ones(7, "f4"), "has 24 bytes, but got 7 elements"),
        ("fir::taps", np.ones((3, 2), "f4"), r"has the shape \(2, 3\), but got \(3, 2\)"),
        ("fir::taps", [1, 2], r"has the shape \(2, 3\)"),
        ("fir::taps", [1, 2, 3, 4, 5, "6"], "needs a number"),
        ("small", 256, "holds 0 to 255"),
        ("small", 1.5, "needs an integer"),
        ("box", bytes(4), "has 8 bytes"),
        ("where", np.ones(2, "f4"), "jitcache.pointer"),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(variables, name, value, words):
    with pytest.raises(ArgumentError, match=words):
        variables.write(name, value)
    assert variables.read("small") == 7
    assert not variables.read("fir::taps").any()


def test_a_capture_records_a_write_from_the_device_and_refuses_host_copies(variables):
    taps = torch.ones(6)
    variables.read("small")
    with capturing() as graph:
        variables.write("fir::taps", taps)
        for copy in (lambda: variables.write("small", 1), lambda: variables.read("small")):
            with pytest.raises(jitcache.LaunchError, match="The capture is intact"):
                copy()
    taps *= 3
    graph.replay()
    assert (variables.read("fir::taps") == 3).all()
