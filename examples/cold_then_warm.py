"""Run rmsnorm in two processes that share a new cache: the first compiles, the second does not."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import jitcache


def run_once(label: str) -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((16, 4096)).astype(np.float16)
    weight = random.standard_normal(4096).astype(np.float16)

    started = time.perf_counter()
    y = jitcache.get("rmsnorm")(x, weight, eps=1e-6)
    elapsed = time.perf_counter() - started

    exact = x / np.sqrt(np.mean(np.square(x, dtype=float), axis=-1, keepdims=True) + 1e-6) * weight
    np.testing.assert_allclose(y, exact, rtol=1e-3, atol=1e-7)
    print(f"{label}: right answer in {1000 * elapsed:.0f} ms, compiles: {jitcache.stats()['compiles']}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_once(sys.argv[1])
    else:
        # NumPy arrays are device memory only to the emulator. On a GPU, pass torch's or CuPy's.
        device = os.environ.get("JITCACHE_EMULATE") or "sm_120"
        print(f"rmsnorm on an emulated {device}", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "JITCACHE_DIR": cache, "JITCACHE_EMULATE": device}
            for label in ("cold", "warm"):
                subprocess.run([sys.executable, __file__, label], env=environment, check=True)
