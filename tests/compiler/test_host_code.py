"""The error for a file with host code says what to guard, and following it is enough."""

import re
import shlex
from pathlib import Path

import pytest
from support import cli

import jitcache
from jitcache import CompileError

KERNEL = "__global__ void k(float* x) { *x = 1; }\n"
EXTENSION = """\
#include <cuda_runtime.h>
#include <torch/extension.h>
#include <iostream>
#define BIND(name) \\
  void name(torch::Tensor x) { start(x.data_ptr<float>()); }
namespace ops {
constexpr int twice(int n) { return 2 * n; }
__global__ void k(float* x) { *x = twice(1); }  // k<<<1, 1>>>(x)
template <class T>
void start(T* x) {
  k<<<1, 1>>>(x);
}
struct Point { float x; };
void again(float* x) { start(x); }
}  // namespace ops
BIND(run)
__device__ float unused(ops::Point p) { return p.x; }
PYBIND11_MODULE(ops, m) {
  m.def("run", &run);
}
"""


def to_guard(path, **keywords):
    with pytest.raises(CompileError) as caught:
        jitcache.get(path, **keywords).compile(80)
    advice = str(caught.value).partition("between `#ifndef __CUDACC_RTC__` and `#endif`:")[2]
    found = re.findall(r"(?m)^ +(.+?):(\d+)(?:-(\d+))?: ", advice)
    return [(Path(file), int(first), int(last or first)) for file, first, last in found]


def guard(spans):
    for path, first, last in reversed(spans):
        lines = path.read_text().splitlines()
        lines[first - 1 : last] = ["#ifndef __CUDACC_RTC__", *lines[first - 1 : last], "#endif"]
        path.write_text("\n".join(lines))


def test_one_error_lists_all_the_host_code_of_a_torch_extension(write):
    path = write("k.cu", EXTENSION)
    spans = to_guard(path)
    assert [span[1:] for span in spans] == [(3, 3), (9, 12), (14, 14), (16, 16), (18, 20)]
    guard(spans)
    assert jitcache.get(path).compile(80).cubin


@pytest.mark.parametrize(
    "host",
    [
        "void start() { k<<<1, 1>>>(0); }",
        "int main() { exit(0); }",
        "__host__ int size() { return 1; }",
        'extern "C" { void make(void** p) { cudaMalloc(p, 4); } }',
        "#include <vector>",
        "#include <memory.h>",
        "#include <cublas_v2.h>",
    ],
)
def test_each_kind_of_host_code_is_found(write, host):
    path = write("k.cu", KERNEL + host)
    assert to_guard(path) == [(path, 2, 2)]


def test_what_used_guarded_code_is_named_next_even_in_another_file(write):
    header = write("timer.h", "#include <sys/time.h>\nstruct Timer {\n  timeval started;\n};")
    path = write("k.cu", f'#include "timer.h"\n{KERNEL}void measure(Timer* timer) {{}}')
    for expected in ([(header, 1, 1)], [(path, 3, 3), (header, 4, 6)]):
        assert to_guard(path) == expected
        guard(expected)
    assert jitcache.get(path).compile(80).cubin


def test_the_error_gives_the_command_that_does_it_all(write):
    path = write("my kernels/k.cu", EXTENSION)
    with pytest.raises(CompileError) as caught:
        jitcache.get(path, defines={"WIDTH": 3}).compile(80)
    cli(*shlex.split(str(caught.value).rpartition(": jitcache ")[2]))
    assert jitcache.get(path).compile(80).cubin


def test_torchs_own_headers_are_advised_against(write):
    folder = write("include/torch/extension.h", "#include <ostream>").parents[1]
    with pytest.raises(CompileError, match=f"Drop {folder} from include_dirs"):
        jitcache.from_source(f"#include <torch/extension.h>\n{KERNEL}", include_dirs=[folder]).compile(80)


def test_a_specialisation_that_a_kernel_can_reach_is_not_listed(write):
    path = write("k.cu", """\
        template <class T> struct Wide {};
        template <> struct Wide<c10::qint8> { at::Tensor sum; };
        template <class T> __global__ void k() { Wide<T> wide; }
        void start(at::Tensor) { k<float><<<1, 1>>>(); }""")  # fmt: skip
    assert to_guard(path, entry="k<float>") == [(path, 4, 4)]


def test_a_function_of_another_file_is_said_not_to_be_linked():
    text = "__device__ float elsewhere(float);\n__global__ void k(float* x) { *x = elsewhere(*x); }"
    with pytest.raises(CompileError, match=r"elsewhere.* is declared but not defined. Nothing is linked"):
        jitcache.from_source(text).compile(80)


def test_a_mistake_in_device_code_is_not_blamed_on_host_code(write):
    assert to_guard(write("k.cu", "float helper() { return oops; }\n" + KERNEL)) == []
    guarded = "#ifndef __CUDACC_RTC__\nint main() {}\n#endif\n__global__ void k() { oops; }"
    assert to_guard(write("k.cu", guarded)) == []


def test_torchs_types_in_an_entry_are_explained():
    with pytest.raises(CompileError, match="supplies only some of torch"):
        jitcache.from_source("template <class T> __global__ void k(T*) {}", entry="k<c10::qint8>").compile(80)


def test_the_systems_headers_are_advised_against():
    kernel = jitcache.from_source("#include <stdlib.h>\n" + KERNEL, include_dirs=["/usr/include"])
    with pytest.raises(CompileError, match="Drop /usr/include from include_dirs"):
        kernel.compile(80)


def test_each_of_nvccs_options_is_named_at_once():
    options = "-O3 --use_fast_math -Xcompiler -fPIC --expt-relaxed-constexpr"
    with pytest.raises(CompileError) as caught:
        jitcache.from_source(KERNEL, options=options).compile(80)
    assert re.findall(r"Drop (\S+),", str(caught.value)) == ["-O3", "-Xcompiler", "-fPIC", "--expt-relaxed-constexpr"]
