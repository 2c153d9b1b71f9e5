"""argv: unused, and the cache directory."""

import os
import sys

os.environ["TRITON_CACHE_DIR"] = sys.argv[2]

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def rmsnorm(out, x, weight, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    offset = tl.program_id(0) * width + column
    values = tl.load(x + offset, column < width, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(out + offset, values * scale * tl.load(weight + column, column < width), column < width)


types = {"out": "*bf16", "x": "*bf16", "weight": "*bf16", "width": "i32", "eps": "fp32", "BLOCK": "constexpr"}
compiled = triton.compile(ASTSource(rmsnorm, types, {"BLOCK": 4096}), target=GPUTarget("cuda", 89, 32))
print(len(compiled.asm["cubin"]))
