import pytest

import jitcache
from jitcache.compiler import cubin

TEXT = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
struct Opaque;
struct Pair { int a; double b; };
enum class Mode : unsigned char { kOn };
template <class A, class B> struct Two { using type = B; };
extern "C" __global__ void k(PARAMETERS) {}
"""


@pytest.mark.parametrize(
    ("declared", "learned"),
    [
        ("", ""),
        ("float* __restrict__ a, const __half* b", "float* a, const __half* b"),
        ("const __nv_bfloat16* const a, __half b", "const __nv_bfloat16* a, __half b"),
        (
            "size_t n, long m, unsigned short, bool b = true",
            "unsigned long long n, long long m, unsigned short, bool b",
        ),
        ("void* a, const Opaque* b, float4* c, float** d", "void* a, const struct* b, struct* c, struct* d"),
        ("Pair p, Mode m, char c", "struct[16 bytes] p, unsigned char m, char c"),
        ("Two<int, double>::type x, volatile int* y, int z[4]", "double x, int* y, int* z"),
    ],
)
def test_the_compiler_tells_each_parameters_type(declared, learned):
    artifact = jitcache.from_source(TEXT.replace("PARAMETERS", declared)).compile(90)
    assert str(artifact.signature) == f"({learned})"
    sizes = [size for _, size in cubin.kernel_info(artifact.cubin, "k").parameters]
    assert [parameter.size for parameter in artifact.signature] == sizes


def test_users_macros_do_not_disturb_the_probe():
    defines = dict.fromkeys(("T", "A", "N", "value", "type"), "float")
    assert (
        str(jitcache.from_source("__global__ void k(T* x) {}", defines=defines).compile(80).signature) == "(float* x)"
    )
