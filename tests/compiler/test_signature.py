import pytest

import jitcache
from jitcache.artifacts.artifact import Artifact, entry_of, validate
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


STRUCTS = """
#include <cuda_fp8.h>
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T values[N]; };
struct alignas(16) Padded { float a, b, c; };
struct Nested { float3 position; float mass; };
struct Labelled { float x, y; int label; };
struct Built { double x, y, z; __device__ Built(double); };
struct Greedy { template <class T> __device__ Greedy(T t) { t.missing(); } int value; };
struct Bytes { char values[16]; };
union Either { uint4 words; half halves[8]; };
"""
ELEMENTS = {
    "float32": ["float4", "float3", "Padded", "Nested", "Pack<float4, 2>"],
    "float16": ["half2", "Pack<half, 8>"],
    "bfloat16": ["nv_bfloat162"],
    "float64": ["double2", "Built"],
    "uint8": ["uchar4"],
    "int64": ["longlong2"],
    "float8_e4m3fn": ["__nv_fp8x4_e4m3"],
    "": ["Opaque", "Pair", "Labelled", "Greedy", "Bytes", "Either", "float*", "float"],
}


@pytest.mark.parametrize("standard", ["c++14", "c++17", "c++20"])
def test_the_compiler_tells_what_fills_a_struct(standard):
    expected = {name: element for element, names in ELEMENTS.items() for name in names}
    text = TEXT.replace('extern "C"', STRUCTS).replace("PARAMETERS", ", ".join(f"{name}*" for name in expected))
    signature = jitcache.from_source(text, options=f"-std={standard}").compile(90).signature
    assert dict(zip(expected, (each.element for each in signature), strict=True)) == expected


@pytest.mark.parametrize(
    ("text", "entry", "elements"),
    [
        (
            'extern "C" __global__ void k(int2* a, const float3* __restrict__ b, int* c) {}',
            "k",
            ["int32", "float32", ""],
        ),
        ("struct P { float a; }; __global__ void j(uchar4* a) {} __global__ void k(P* a) {}", "k", [""]),
        ("template <class T> __global__ void k(T* a, const T* b) {}", "k<float4>", ["float32", "float32"]),
        ("struct alignas(16) Wide { double a; }; __global__ void k(Wide* a, uint4* b) {}", "k", ["", "uint32"]),
        ("#include <cuComplex.h>\n__global__ void k(cuDoubleComplex* a, cuComplex b) {}", "k", ["float64", "float32"]),
    ],
)
def test_cudas_own_vectors_are_recognised_in_an_entry_that_stores_no_elements(text, entry, elements):
    stored = entry_of(jitcache.from_source(text, entry=entry).compile(90))
    del stored.metadata["elements"]
    validate(stored)
    assert [each.element for each in Artifact(stored, "shared").signature] == elements


def test_users_macros_do_not_disturb_the_probe():
    defines = dict.fromkeys(("T", "A", "N", "value", "type"), "float")
    assert (
        str(jitcache.from_source("__global__ void k(T* x) {}", defines=defines).compile(80).signature) == "(float* x)"
    )
