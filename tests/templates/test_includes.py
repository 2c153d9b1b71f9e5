import os
import shutil
import types

import numpy as np
import pytest
from support import wait_until

import jitcache
from jitcache import CompileError, TemplateError
from jitcache.templates import includes, scan, text

USES_VALUE = "\n__global__ void k(int* out) { *out = VALUE; }"


def value_of(kernel):
    out = np.zeros(1, np.int32)
    kernel[1, 1](out)
    return out[0]


def test_nested_headers_find_their_siblings_and_their_parents(write, emulator):
    write("k/a/b.h", '#pragma once\n#include "c.h"\n#include "../top.h"\nconstexpr int VALUE = C + TOP + LIB;')
    write("k/a/c.h", '#pragma once\n#include "b.h"\nconstexpr int C = 1;')
    write("k/c.h", "#error the wrong c.h")
    write("k/top.h", "#include <lib/l.h>\nconstexpr int TOP = 20;")
    library = write("include/lib/l.h", "constexpr int LIB = 300;").parents[1]
    path = write("k/k.cu", '#include "a/b.h"\n # /* again */ include "./a/b.h"' + USES_VALUE)
    assert value_of(jitcache.get(path, include_dirs=[library])) == 321


def test_two_headers_of_one_name_stay_apart(write, emulator):
    write("k/c.h", "#define A 1")
    other = write("elsewhere/c.h", "#define VALUE (A + 10)")
    assert value_of(jitcache.get(write("k/k.cu", f'#include "c.h"\n#include "{other}"' + USES_VALUE))) == 11


def test_an_edit_to_a_nested_header_is_compiled(write, emulator):
    write("a.h", '#include "b.h"')
    path = write("k.cu", '#include "a.h"' + USES_VALUE)
    for value in (1, 2):
        write("b.h", f"#define VALUE {value}")
        assert value_of(jitcache.get(path)) == value


def test_the_compiler_sees_the_header_as_it_was_hashed(write, emulator):
    header = write("v.h", "#define VALUE 1")
    kernel = jitcache.from_source(f'#include "{header}"' + USES_VALUE)
    header.write_text("#define VALUE 2")
    assert value_of(kernel) == 1


def test_a_header_that_appears_later_is_not_read_unhashed(write, tmp_path):
    kernel = jitcache.from_source(f'#include "{tmp_path}/v.h"' + USES_VALUE)
    write("v.h", "#define VALUE 2")
    with pytest.raises(CompileError, match=r"v\.h"):
        kernel.compile(80)


def test_a_moved_tree_keeps_its_key(write, tmp_path):
    write("old/inc/v.h", "#define VALUE 1")
    write("old/k.cu", '#include "inc/v.h"' + USES_VALUE)
    first = jitcache.get(tmp_path / "old/k.cu").compile(80)
    shutil.move(tmp_path / "old", tmp_path / "new place")
    assert jitcache.get(tmp_path / "new place/k.cu").compile(80).key == first.key


def test_the_working_directory_is_not_searched(write, monkeypatch):
    monkeypatch.chdir(write("cuda_fp16.h", "#error from the working directory").parent)
    assert jitcache.from_source('#include "cuda_fp16.h"\n__global__ void k(__half*) {}').compile(80).cubin


def test_has_include_sees_users_headers(write, emulator):
    path = write("k.cu", '#if __has_include("v.h")\n#define VALUE 1\n#else\n#define VALUE 2\n#endif' + USES_VALUE)
    assert value_of(jitcache.get(path)) == 2
    write("v.h", "")
    assert value_of(jitcache.get(path)) == 1


def test_includes_in_comments_strings_and_dead_branches_do_no_harm(emulator):
    text = '/*\n#include NAME\n*/ auto s = R"(\n#include NAME\n)";\n#if 0\n#include "no.h"\n#endif\n#define VALUE 3'
    assert value_of(jitcache.from_source(text.replace("auto", "__device__ auto") + USES_VALUE)) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [("#include_next <a.h>", "not supported"), ('#inc\\\nlude "a"', "one line")],
)
def test_what_cannot_be_keyed_is_refused_with_its_place(write, line, message):
    header = write("a.h", f"\n{line}\n")
    with pytest.raises(TemplateError, match=rf"{header}:\d: .*{message}"):
        jitcache.get(write("k.cu", '#include "a.h"' + USES_VALUE))


def test_includes_that_nest_too_deeply_are_refused(write):
    for depth in range(includes.MAX_DEPTH + 1):
        write(f"{depth}.h", f'#include "{depth + 1}.h"')
    with pytest.raises(TemplateError, match="nested more than 64 deep"):
        jitcache.get(write("k.cu", '#include "0.h"' + USES_VALUE))


@pytest.mark.parametrize(
    "lines",
    [
        '#define NAME "sub/v.h"\n#include NAME',
        '#define NAME "../k/sub/v.h"\n#include NAME // why',
        '#define NAME "ROOT/k/sub/v.h"\n#include \\\n NAME',
        "#define IN(folder, file) <folder/file.h>\n#include IN(sub, v)",
        "#define Q(x) #x\n#define S(x) Q(x)\n#define JOIN(a, b) a##b\n#include S(JOIN(s, ub)/v.h)",
        '#if 0\n#define NAME "no.h"\n#else\n#define NAME OTHER\n#endif\n#define OTHER "sub/v.h"\n#include NAME',
        '#define FIRST "first.h"\n#include FIRST\n#include SECOND',
    ],
)
def test_a_header_that_a_macro_names_is_hashed_and_copied(write, tmp_path, emulator, lines):
    write("k/first.h", '#define SECOND "sub/v.h"')
    path = write("k/k.cu", lines.replace("ROOT", str(tmp_path)) + USES_VALUE)
    for value in (1, 2):
        header = write("k/sub/v.h", f"#define VALUE {value}")
        kernel = jitcache.get(path, include_dirs=[path.parent])
        header.write_text("#error read after it was hashed")
        assert value_of(kernel) == value
    unit = kernel.source.unit
    assert includes.regather(unit.files) == unit._replace(paths={}, include_dirs=(), original=None)


def test_a_macro_include_in_a_dead_branch_does_no_harm_and_shifts_no_line():
    text = "#ifdef CONFIG\n#include CONFIG\n#endif\n#define C <stdlib.h>\n#include \\\nC\nstatic_assert(__LINE__ == 7);"
    assert jitcache.from_source(text + "__global__ void k() {}").compile(80).cubin


def test_a_define_can_name_the_header(write):
    header = write("v.h", "#define VALUE 4")
    unit = jitcache.get(write("k.cu", "#include CONFIG" + USES_VALUE)).source.unit
    assert header.read_text() in includes.with_defines(unit, ['-DCONFIG="v.h"']).headers.values()


@pytest.mark.parametrize("options", [[], ["-w", "--diag-suppress=20200"]])
@pytest.mark.parametrize("start", ["", "../" * 20])
def test_a_macro_cannot_lead_the_compiler_to_a_file_that_was_not_hashed(write, tmp_path, start, options):
    kernel = jitcache.from_source(f'#define NAME "{start}{tmp_path}/v.h"\n#include NAME' + USES_VALUE, options=options)
    write("v.h", "#define VALUE 2")
    with pytest.raises(CompileError, match=r"<source>:2: a macro names .*v\.h, which was not hashed"):
        kernel.compile(80)


def test_a_macro_that_means_two_files_is_refused(write):
    for folder in "ab":
        write(f"{folder}/x.h", "#include NAME")
        write(f"{folder}/v.h", "")
    with pytest.raises(TemplateError, match=r"can name v\.h, which means another file"):
        jitcache.get(write("k.cu", '#define NAME "v.h"\n#include "a/x.h"\n#include "b/x.h"' + USES_VALUE))


def test_macros_that_expand_without_end_do_not_stall_the_gathering():
    doubling = "".join(f"#define M{n} M{n + 1} M{n + 1}\n#define M{n} x M0\n" for n in range(60))
    assert (
        jitcache.from_source(f"{doubling}#if 0\n#include M0\n#endif\n__global__ void k() {{}}").source.unit.headers
        == {}
    )


@pytest.mark.parametrize(
    ("opening", "is_host_only"),
    [
        ("#ifndef __CUDACC_RTC__", True),
        ("# if !defined(__CUDACC_RTC__) && (A || B)", True),
        ("#if defined __CUDACC_RTC__ || A\n#if B\n#endif\n#elif C", True),
        ("#ifdef __CUDACC_RTC__\n#else", True),
        ("#if A\n#elif (!defined(__CUDACC_RTC__))", True),
        ("#ifndef __CUDACC_RTC__\n#else", False),
        ("#if !defined(__CUDACC_RTC__) || A", False),
        ("#if !(!defined(__CUDACC_RTC__) && A)", False),
        ("#if defined(__CUDACC_RTC__) && A\n#else", False),
        ("#ifndef __CUDACC_RTC__\n#endif\n#if A", False),
        ("#undef __CUDACC_RTC__\n#ifndef __CUDACC_RTC__", False),
    ],
)
def test_only_an_include_that_nvrtc_cannot_reach_is_passed_over(write, opening, is_host_only):
    write("host.h", "")
    unit = jitcache.get(write("k.cu", f'{opening}\n#include "host.h"\n#endif' + USES_VALUE)).source.unit
    assert (unit.headers == {}) == is_host_only
    assert includes.regather(unit.files).files == unit.files


def test_what_is_guarded_cannot_fail_the_gathering_or_count_as_a_kernel(write, emulator):
    write("binary.h", b"\0")
    host = '#include "binary.h"\n#include_next <a.h>\n#include NAME\n#include <vector>\n__global__ void other() {}'
    kernel = jitcache.get(write("k.cu", f"#ifndef __CUDACC_RTC__\n{host}\n#endif\n#define VALUE 5" + USES_VALUE))
    assert not kernel.source.unit.uses_toolkit
    assert value_of(kernel) == 5


def test_a_repeat_neither_reads_nor_scans_unchanged_headers_but_sees_each_change(write, monkeypatch):
    monkeypatch.setattr(text, "SETTLE_NS", -(10**12))
    far = write("far/v.h", "#define VALUE 1")
    path = write("k.cu", '#include "v.h"' + USES_VALUE)

    def headers():
        return list(jitcache.get(path, include_dirs=[far.parent]).source.unit.headers.values())

    headers()
    scans = scan.references.cache_info().misses
    with monkeypatch.context() as patch:
        patch.setattr(text, "open", None, raising=False)
        assert headers() == ["#define VALUE 1"]
    assert scan.references.cache_info().misses == scans

    before = far.stat()
    far.write_text("#define VALUE 2")
    # As `cp -p` leaves it: only the time of the inode's change tells.
    wait_until(lambda: os.utime(far, ns=(0, before.st_mtime_ns)) or far.stat().st_ctime_ns != before.st_ctime_ns)
    assert headers() == ["#define VALUE 2"]
    near = write("v.h", "#define VALUE 3")
    assert headers() == ["#define VALUE 3"]
    near.unlink()
    assert headers() == ["#define VALUE 2"]


def test_an_edit_within_one_tick_of_the_file_systems_clock_is_seen(write, monkeypatch):
    path = write("v.h", "1")
    unchanged, stat = path.stat(), os.stat
    monkeypatch.setattr(os, "stat", lambda name, **more: unchanged if name == str(path) else stat(name, **more))
    monkeypatch.setattr(text, "time", types.SimpleNamespace(time_ns=lambda: unchanged.st_ctime_ns + 10**9))
    assert text.read(str(path)) == "1"
    path.write_text("2")
    assert text.read(str(path)) == "2"


def test_a_manifests_copy_is_held_to_the_limit_on_headers():
    largest = " " * text.MAX_SOURCE_BYTES
    with pytest.raises(TemplateError, match="limit of 64 MiB"):
        includes.regather({f"src/{number}.h": largest for number in range(6)})
