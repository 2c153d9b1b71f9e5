"""Run a few statements in each thread of one block."""

import torch

import jitcache


def per_thread(device, body, before="", threads=64, **keywords):
    """`body` sees its thread's number as `t`, and writes `out[t]`."""
    text = f"{before}\n__global__ void k(long long* out) {{ const int t = threadIdx.x; {body} }}"
    out = device.put(torch.zeros(threads, dtype=torch.int64))
    jitcache.from_source(text, entry="k", **keywords)[1, threads](out)
    return out.tolist()
