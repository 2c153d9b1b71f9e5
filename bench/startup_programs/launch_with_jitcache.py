"""Prints the milliseconds from after the import through one launch. argv: a kernel's file, and the cache directory."""

import sys
import time

import jitcache

started = time.perf_counter()
jitcache.configure(dir=sys.argv[2])
jitcache.get(sys.argv[1])[1, 32](jitcache.pointer(0x7000), 2.0)
print(1000 * (time.perf_counter() - started))
