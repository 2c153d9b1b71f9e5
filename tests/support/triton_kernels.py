"""Triton kernels that compile with no GPU, for the processes of tests/compat/test_triton.py."""

import hashlib

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE >= 0)
    tl.store(out, VALUE)


def build(value=1, sm=89):
    source = ASTSource(fill, {"out": "*i32", "VALUE": "constexpr"}, {"VALUE": value})
    return triton.compile(source, target=GPUTarget("cuda", sm, 32))


def fingerprint(value=1, sm=89):
    """A digest of all that Triton read back."""
    kernel = build(value, sm)
    return hashlib.sha256(repr((sorted(kernel.asm.items()), kernel.metadata)).encode()).hexdigest()
