"""The binding against NVIDIA's own headers. NVRTC is the C++ compiler that checks it."""

import ctypes
import re
import sysconfig
from pathlib import Path

import pytest
from support import spy

import jitcache
from jitcache import driver_api

NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
HEADERS = [NVIDIA / "cuda_runtime/include", NVIDIA / "cu13/include"]

# What the calling convention sees of a type, as a number.
SHAPES = """
#include <cuda.h>
template <class T, bool = __is_enum(T)> struct shape { static const int value = 10 * sizeof(T) + (T(-1) < 0); };
template <class T> struct shape<T, true> { static const int value = 10 * sizeof(T) + 1; };
template <class T> struct shape<T*, false> { static const int value = 1000 + shape<T>::value; };
template <class T> struct shape<const T*, false> : shape<T*> {};
template <> struct shape<char, false> { static const int value = 10; };
template <> struct shape<void, false> { static const int value = 0; };
#define OPAQUE(T) template <> struct shape<T, false> : shape<void*> {};
OPAQUE(CUcontext) OPAQUE(CUmodule) OPAQUE(CUfunction) OPAQUE(CUstream) OPAQUE(CUevent) OPAQUE(CUgraph)
OPAQUE(CUgraphExec)
template <> struct shape<CUlaunchConfig, false> { static constexpr int value = 10 * sizeof(CUlaunchConfig); };
template <int...> struct list;
template <class> struct shapes;
template <class... A> struct shapes<CUresult(A...)> { using type = list<shape<A>::value...>; };
template <class, class> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;
constexpr bool equal(const char* a, const char* b) { return *a == *b && (!*a || equal(a + 1, b + 1)); }
#define TEXT(name) #name
#define SELECTED(name) TEXT(name)
__global__ void nothing() {}
"""


def shape(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return 1000 + 10 * (kind is ctypes.c_char_p)
    if hasattr(kind, "contents"):
        return 1000 + shape(kind._type_)
    return 10 * ctypes.sizeof(kind) + (kind in (ctypes.c_int, ctypes.c_float))


def prototype_checks(symbol, parameters):
    return [
        f'static_assert(equal(SELECTED({symbol.removesuffix("_v2")}), "{symbol}"), "{symbol}");',
        f'static_assert(same<shapes<decltype({symbol})>::type, list<{", ".join(str(shape(p)) for p in parameters)}>>, "{symbol}");',
    ]


@pytest.fixture
def compile_against(write):
    write("host/stdlib.h", "")
    host = write("host/stdint.h", "typedef unsigned uint32_t; typedef unsigned long uint64_t; typedef int int32_t;")

    def compile_against(headers, checks):
        write("host/cuda.h", (headers / "cuda.h").read_bytes())
        return jitcache.from_source("\n".join([SHAPES, *checks]), include_dirs=[host.parent]).compile("sm_90")

    return compile_against


@pytest.mark.parametrize("headers", HEADERS, ids=["cuda12", "cuda13"])
def test_symbols_prototypes_and_constants_agree_with_cuda_h(compile_against, headers):
    checks = [check for item in driver_api.PROTOTYPES.items() for check in prototype_checks(*item)]
    if "cu13" in headers.parts:  # it selects a version that the first drivers of CUDA 12 lack, with the same prototype
        checks = [check for check in checks if "SELECTED(cuEventElapsedTime)" not in check]
    for kind in vars(driver_api).values():
        if hasattr(kind, "__members__") and kind.__module__ == driver_api.__name__:
            prefix = kind.__doc__.strip("`*")
            checks += [f'static_assert({prefix}{each.name} == {each.value}, "{each.name}");' for each in kind]
    fields = [name for name, _ in driver_api.CUlaunchConfig._fields_]
    values = ["nullptr" if name in ("hStream", "attrs") else str(index) for index, name in enumerate(fields)]
    checks.append(f"constexpr CUlaunchConfig config{{{', '.join(values)}}};")
    checks += [
        f'static_assert(config.{name} == {value}, "{name}");' for name, value in zip(fields, values, strict=True)
    ]
    attribute = driver_api.CUlaunchAttribute
    checks.append(f"static_assert(sizeof(CUlaunchAttribute) == {ctypes.sizeof(attribute)});")
    checks.append(f"static_assert(sizeof(CUlaunchAttributeValue) == {attribute.value.size});")
    assert len(checks) > 100
    assert compile_against(headers, checks).cubin


@pytest.mark.parametrize(
    ("symbol", "parameters"),
    [
        ("cuMemFree", (driver_api.DevicePointer,)),
        ("cuMemFree_v2", (ctypes.c_uint,)),
        ("cuDeviceGet", (ctypes.POINTER(ctypes.c_size_t), ctypes.c_int)),
    ],
)
def test_the_check_catches_a_wrong_binding(compile_against, symbol, parameters):
    with pytest.raises(jitcache.CompileError, match=f'static assertion failed with "{symbol}"'):
        compile_against(HEADERS[0], prototype_checks(symbol, parameters))


def test_each_error_that_cuda_h_says_needs_a_restart_is_explained_so(emulator):
    described = re.findall(
        r"/\*\*((?:(?!\*/).)*)\*/\s*CUDA_ERROR_\w+ += (\d+)", (HEADERS[1] / "cuda.h").read_text(), re.S
    )
    fatal = [int(code) for comment, code in described if "relaunched" in comment]
    assert {226, 700, 721, 810} < set(fatal)
    for code in fatal:
        with (
            spy.replacing("cuLaunchKernelEx", lambda *_, code=code: code),
            pytest.raises(jitcache.LaunchError, match=r"(?i)restart"),
        ):
            jitcache.from_source("__global__ void k() {}")[1, 1]()


def test_no_function_is_newer_than_cuda_12_0():
    typedefs = (HEADERS[0] / "cudaTypedefs.h").read_text()
    for symbol in driver_api.PROTOTYPES:
        versions = sorted(map(int, re.findall(rf"\*PFN_{symbol.removesuffix('_v2')}_v(\d+)\)", typedefs)))
        assert versions[1 if symbol.endswith("_v2") else 0] <= 12000, symbol
