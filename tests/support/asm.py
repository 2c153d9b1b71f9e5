"""Run one PTX instruction, through NVRTC, on a value for each thread."""

import itertools
import random

import numpy as np
import torch

import jitcache

_REGISTERS = {"h": ("unsigned short", 16), "r": ("unsigned", 32), "l": ("unsigned long long", 64)}
_PREDICATE = "{ .reg .pred p; BODY selp.u32 %0, 1, 0, p; }"


def run(device, text, registers, *operands):
    """`registers` has a constraint letter for the result, then one for each list of operand bits."""
    kinds = [_REGISTERS[letter] for letter in registers]
    inputs = ", ".join(f'"{letter}"(({kinds[i + 1][0]})in[{i} * n + t])' for i, letter in enumerate(registers[1:]))
    kernel = jitcache.from_source(f"""
        __global__ void one(long long* out, const long long* in, int n) {{
          const int t = blockIdx.x * blockDim.x + threadIdx.x;
          if (t >= n) return;
          {kinds[0][0]} result;
          asm volatile("{text}" : "={registers[0]}"(result) : {inputs});
          out[t] = result;
        }}""")
    count = len(operands[0])
    table = np.array([[int(value) % 2**64 for value in column] for column in operands], np.uint64)
    out = device.put(torch.zeros(count, dtype=torch.int64))
    kernel[-(-count // 128), 128](out, device.put(torch.from_numpy(table.view(np.int64))), count)
    return out.cpu().numpy().view(np.uint64).tolist()


def as_predicate(body):
    return _PREDICATE.replace("BODY", body)


def check(device, text, registers, reference, signed=False, choices=None):
    """Compare with a function of Python integers, on every mix of edge values and on random ones."""
    widths = [_REGISTERS[letter][1] for letter in registers]
    pools = [(choices or {}).get(index) or _edges(width) for index, width in enumerate(widths[1:])]
    rows = list(itertools.product(*pools))
    actual = run(device, text, registers, *zip(*rows, strict=True))
    for row, result in zip(rows, actual, strict=True):
        values = [to_signed(value, width) if signed else value for value, width in zip(row, widths[1:], strict=True)]
        assert result == reference(*values) % 2 ** widths[0], f"{text} of {values}"


def to_signed(value, width):
    value %= 2**width
    return value - (value >> width - 1 << width)


def _edges(width):
    generator = random.Random(width)
    top = 1 << width - 1
    return [0, 1, 7, top - 1, top, 2 * top - 1, *(generator.getrandbits(width) for _ in range(5))]
