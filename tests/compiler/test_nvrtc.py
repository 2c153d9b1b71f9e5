import pytest
from support import FILL, SCALE, files_under

import jitcache
from jitcache import CompileError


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
