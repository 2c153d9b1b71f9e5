"""argv: the template, and the cache directory."""

import sys

import jitcache

jitcache.configure(dir=sys.argv[2])
print(len(jitcache.get(sys.argv[1], T="bfloat16").compile("sm_89").cubin))
