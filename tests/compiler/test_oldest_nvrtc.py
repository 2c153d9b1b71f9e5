"""NVRTC 12.1, which torch 2.4 pins. `make versions` compiles every variant with it."""

import numpy as np
import pytest
from support import ROOT, pinned_nvrtc
from support.devices import emulate

import jitcache

KERNELS = ROOT / "kernels_src"


@pytest.fixture(autouse=True)
def oldest_nvrtc(cache):
    jitcache.configure(nvrtc=pinned_nvrtc("12.1"))


def test_an_operator_runs_on_pascal():
    emulate(61)
    x, weight = np.array([[3, 4, 0, 0]], np.float32), np.full(4, 5, np.float32)
    np.testing.assert_allclose(jitcache.get("rmsnorm")(x, weight, 0.0), [[6, 8, 0, 0]], rtol=1e-6)


def test_fp8_experts_compile_for_ada_though_it_lacks_their_mma():
    artifacts = jitcache.warmup("fused_experts", arch="L4", dtype="bfloat16", fp8=True)
    assert {"release 12.1," in each.ptx for each in artifacts} == {True}


def test_the_supplied_headers_compile_beside_its_own_and_the_cccl_extra():
    folders = [KERNELS / "std", KERNELS / "supplied/c", KERNELS / "supplied/cxx"]
    names = [path.relative_to(folder) for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [name for name in names if name.parts[0] != "jitcache"] + ["cuda_bf16.h", "cooperative_groups.h", "mma.h"]
    text = "".join(f"#include <{name}>\n" for name in names)
    text += "__global__ void k(uint* x) { cudaGridDependencySynchronize(); *x = std::min(*x, 3u); }"
    assert "griddepcontrol.wait" in jitcache.from_source(text, entry="k").compile(90).ptx


def test_has_include_finds_the_users_headers_and_the_toolkits(emulator, write):
    text = """
        __global__ void k(int* out) {
        #if __has_include("present.h") && __has_include(<cuda_fp16.h>)
          *out += 1;
        #endif
        #if __has_include("absent.h") || __has_include( <absent.h> )
          *out += 2;
        #endif
        }"""
    write("present.h", "")
    jitcache.get(write("k.cu", text))[1, 1](out := np.zeros(1, np.int32))
    assert out[0] == 1
