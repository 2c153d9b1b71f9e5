"""Users' kernels that the last release warmed still hit, whatever they include."""

import json

import pytest
from support import as_a_new_process, cli_json
from test_last_release import LAST, installed, release  # noqa: F401

import jitcache

HOST = "#ifndef __CUDACC_RTC__\n{}\n#endif"
OWN = "typedef unsigned long long ulong; struct uint {}; namespace std { template <class> struct numeric_limits; }"
CASES = {
    "plain": "",
    "stdint": "#include <stdint.h>\nuint8_t zero() { return 0; }",
    "math": "#include <math.h>\n#include <cmath>\nfloat big() { return std::sqrt(INFINITY); }",
    "runtime": f"#include <cuda_runtime.h>\n{OWN}",
    "fp16": "#include <cuda_fp16.h>",
    "dead": "#if 0\n#include <type_traits>\n#include <stdlib.h>\n#endif",
    "folders": "#include <lib.h>\n#include <type_traits>\nstatic_assert(std::mine == LIB);",
    "guarded_missing": HOST.format("#include <iostream>"),
    "guarded_found": HOST.format('#include <cstdio>\n#include "host.h"'),
    "lines": "#include <lib.h>",
}
WARM = """
import json, sys, jitcache
for path, keywords in json.loads(sys.argv[1]):
    jitcache.get(path, **keywords).compile(89)
    jitcache.from_source(open(path).read(), **keywords).compile(89)
"""


@pytest.fixture
def calls(write):
    write("include/lib.h", "#define LIB 3")
    write("include/host.h", "#include <vector>")
    folder = write("include/type_traits", "namespace std { constexpr int mine = 3; }").parent
    return [
        (
            str(write(f"{name}.cu", f"{text}\n__global__ void {name}(int* x) {{ *x = 1; }}")),
            {"include_dirs": [str(folder)] * (name != "dead"), "options": ["-lineinfo"] * (name == "lines")},
        )
        for name, text in CASES.items()
    ]


def run(calls):
    as_a_new_process()
    for path, keywords in calls:
        jitcache.get(path, **keywords).compile(89)
        with open(path) as file:
            jitcache.from_source(file.read(), **keywords).compile(89)
    return jitcache.stats()["compiles"]


def test_they_hit_and_their_manifest_replays(release, calls, tmp_path, write):  # noqa: F811
    manifest = tmp_path / "manifest.toml"
    release("-c", WARM, json.dumps(calls), JITCACHE_RECORD=manifest)
    assert run(calls) == 0
    jitcache.configure(on_miss="error")
    assert run(calls) == 0
    jitcache.configure(nvrtc=tmp_path / "no compiler")
    assert run(calls) == 0

    # Moved away, the manifest finds no template and builds its copies.
    for number, path in enumerate((manifest, write("elsewhere/manifest.toml", manifest.read_text()))):
        replay = ("warmup", "--manifest", path, "--arch", "89")
        assert cli_json(*replay)["compiled"] == 0
        fresh = {"JITCACHE_DIR": tmp_path / f"fresh{number}", "JITCACHE_LOCAL_DIR": "off"}
        assert cli_json(*replay, **fresh)["compiled"] == 2 * len(calls)
        jitcache.configure(dir=fresh["JITCACHE_DIR"], local_dir="off", on_miss="compile", nvrtc=None)
        assert run(calls) == 0
        assert json.loads(release("-m", "jitcache", "verify", "--json", **fresh))["damaged"] == []


def test_an_edit_after_get_does_not_select_the_released_entry_of_the_edited_text(release, write):  # noqa: F811
    write("host.h", "")
    text = HOST.format('#include "host.h"') + '\n#include "v.h"\n__global__ void k(int* x) { *x = VALUE; }'
    path = write("k.cu", text)
    write("v.h", "#define VALUE 111")
    kernel = jitcache.get(path)
    write("v.h", "#define VALUE 222")
    release("-m", "jitcache", "warmup", path, "--arch", "89")
    assert ", 111;" in kernel.compile(89).ptx


def test_a_kernel_that_only_mentions_cutlass_hits_beside_the_wheel(release, write):  # noqa: F811
    path = write("k.cu", "#if 0\n#include <cute/tensor.hpp>\n#endif\n__global__ void k() {}")
    release("-m", "jitcache", "warmup", path, "--arch", "89")
    jitcache.freeze()
    assert jitcache.get(path).compile(89).origin == "shared"


@pytest.mark.parametrize("installed", [LAST], indirect=True)
def test_kernels_that_were_built_with_the_first_supplied_headers_hit(release, write):  # noqa: F811
    texts = {"undeclared": "uint top() { return INT_MAX; }", "included": "#include <limits>"}
    calls = [(str(write(f"{name}.cu", f"{text}\n__global__ void k() {{}}")), {}) for name, text in texts.items()]
    release("-c", WARM, json.dumps(calls))
    assert run(calls) == 0
