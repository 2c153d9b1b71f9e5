import re

import pytest
from support import FILL, SCALE, files_under

import jitcache
from jitcache import CompileError
from jitcache.compiler import choice, nvrtc, signature
from jitcache.compiler.target import Target


def test_an_error_shows_the_users_own_file_line_and_text(write):
    header = write("my dir/bad.h", "#pragma once\n\n__device__ int f() { return nothing; }\n")
    path = write("my dir/k.cu", '#include "bad.h"\n__global__ void k() { also_nothing(); }')
    with pytest.raises(CompileError) as caught:
        jitcache.get(path).compile("L4")
    for part in (f"{header}:3: error", "return nothing;", f"{path}:2: error", "also_nothing();", "k for sm_89"):
        assert part in str(caught.value)
    assert "jc_" not in str(caught.value)


def test_warnings_do_not_crowd_an_error_out():
    warnings = "".join(f"#define AGAIN {number}\n" for number in range(100))
    with pytest.raises(CompileError, match='<source>:101: error: identifier "oops"') as caught:
        jitcache.from_source(warnings + "__global__ void k() { oops; }").compile(80)
    assert len(str(caught.value).splitlines()) == 4


def test_an_error_is_raised_each_time_and_nothing_is_published(cache):
    kernel = jitcache.from_source("__global__ void k() { oops }")
    for _ in range(2):
        with pytest.raises(CompileError, match="<source>:1: error"):
            kernel.compile(80)
    assert files_under(cache) == []
    assert (jitcache.stats()["compiles"], jitcache.stats()["compile_errors"]) == (0, 2)


@pytest.mark.parametrize(
    ("text", "entry", "message"),
    [
        (FILL, "fil", "Did you mean 'fill'"),
        (SCALE, "scale", "If it is a template, give its arguments"),
        (SCALE, "scale<float>", "Check its template arguments"),
        (FILL + "__device__ void helper() {}", "helper", "Kernels in the source: fill"),
    ],
)
def test_a_wrong_entry_is_explained_without_the_probes_noise(text, entry, message):
    with pytest.raises(CompileError, match=message) as caught:
        jitcache.from_source(text, entry=entry).compile(80)
    assert "jc_" not in str(caught.value)


def test_source_text_in_an_error_cannot_drive_the_terminal():
    with pytest.raises(CompileError) as caught:
        jitcache.from_source("__global__ void k() { oops /* \x1b[2J */ }").compile(80)
    assert "\x1b" not in str(caught.value)


def test_line_info_does_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path).encode() not in jitcache.from_source(FILL, options=["-lineinfo"]).compile(80).cubin


@pytest.mark.parametrize(("wrong", "hint"), [("fil", "Did you mean 'fill'"), ("scale", "give its arguments")])
def test_among_many_entries_the_wrong_one_is_named(wrong, hint):
    source = jitcache.from_source(SCALE + FILL).source
    entries = ["fill", "scale<int, 1>", wrong, "scale<float, 2>"]
    expressions = [each for entry in entries for each in (entry, signature.expression(entry))]
    with pytest.raises(CompileError, match=rf"(?s)The entry '{wrong}' does not.*{hint}"):
        nvrtc.compile_program(source, choice.choose(Target(89), None, ""), "it", signature.PRELUDE, expressions)


@pytest.mark.parametrize("option", ["-lineinfo", "-G"])
def test_line_info_names_the_real_files_and_lines(write, option):
    header = write("my dir/h.cuh", "\n\n__device__ __noinline__ int f(int x) { return x * x; }")
    path = write("my dir/k.cu", '#define H "h.cuh"\n#include H\n\n\n__global__ void k(int* o) { *o = f(*o); }')
    artifact = jitcache.get(path, options=[option]).compile(80)
    numbers = {name: number for number, name in re.findall(r'\.file\s+(\d+) "(.*)"', artifact.ptx)}
    assert set(re.findall(r"\.loc\s+(\d+) (\d+)", artifact.ptx)) == {
        (numbers[str(path)], "5"),
        (numbers[str(header)], "3"),
    }
    assert str(path.parent).encode() in artifact.cubin


def test_without_line_info_no_path_reaches_the_cubin(write, tmp_path):
    write("h.cuh", "__device__ void f(int x) { assert(x); }")
    artifact = jitcache.get(write("k.cu", '#include "h.cuh"\n__global__ void k(int x) { f(x); }')).compile(80)
    assert b"h.cuh" in artifact.cubin
    assert str(tmp_path).encode() not in artifact.cubin


def test_a_warning_about_the_users_code_is_given_once(write, caplog):
    header = write("h.cuh", "\n__device__ int f(int x) { if (x) return 1; }")
    kernel = jitcache.get(write("k.cu", '#include "h.cuh"\n__global__ void k(int* o) { *o = f(*o); }'))
    kernel.compile(80)
    kernel.compile(89)
    (message,) = caplog.messages
    assert message.startswith(f"{header}:2: warning #940-D: missing return statement")


def test_warnings_that_are_not_the_users_doing_are_not_given(caplog):
    includes = "#include <stdint.h>\n#include <math.h>\n#include <cuda/std/cstdint>\n#define N <limits.h>\n#include N\n"
    with caplog.at_level("INFO", "jitcache"):
        jitcache.from_source(includes + "__global__ void k(float* o) { *o = -INFINITY; }").compile(61)
    assert "warning #" in caplog.text
    assert {record.levelname for record in caplog.records} == {"INFO"}
