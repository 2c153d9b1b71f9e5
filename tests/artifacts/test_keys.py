import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FILL, SCALE

import jitcache
from jitcache.artifacts import keys
from jitcache.cache.entry import digest
from jitcache.compiler import discovery, headers
from jitcache.compiler.target import Target

# A tiny alphabet, so that inputs often differ only in where one field ends and the next begins.
WORDS = st.text("ab ", max_size=2)
INPUTS = st.tuples(
    st.tuples(st.sampled_from(["k.cu", "j.cu"]), WORDS),
    st.dictionaries(WORDS, WORDS, max_size=2),
    WORDS,
    st.lists(WORDS, max_size=3),
    st.builds(Target, st.sampled_from([90, 100]), st.sampled_from(["", "a"])),
)


def request(main, included, entry, options, target):
    return keys.request_of({main[0]: main[1], **included}, entry, options, target)


@settings(max_examples=500)
@given(INPUTS, INPUTS, st.sets(st.integers(0, 4), min_size=1, max_size=2))
def test_requests_have_one_key_only_if_every_input_is_the_same(first, other, changed):
    second = tuple(other[index] if index in changed else first[index] for index in range(5))
    assert (request(*first) == request(*second)) == (first == second)


def test_fields_cannot_run_together():
    assert (
        len(
            {
                digest(fields)
                for fields in ([("a", "bc")], [("ab", "c")], [("a", "b"), ("", "c")], [("a", "bc"), ("", "")])
            }
        )
        == 4
    )


def test_each_thing_that_a_caller_can_change_reaches_the_key(write):
    def key(text=SCALE, header="", target=89, **keywords):
        write("a.h", header)
        return jitcache.get(write("k.cu", f'{text}#include "a.h"'), **keywords).compile(target).key

    changes = [{}, {"text": SCALE + "\n"}, {"header": " "}, {"target": 86}, {"T": "int"}, {"Unroll": 2}]
    changes += [
        {"options": ["--use_fast_math"]},
        {"defines": {"A": 1}},
        {"defines": {"A": 2}},
        {"entry": "scale<double, 1>"},
    ]
    assert len({key(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("text", "matter"),
    [
        (FILL, False),
        ("#include <stdint.h>\nuint8_t f();" + FILL, False),
        ("#include <cuda_fp16.h>\n" + FILL, True),
        ("half f();" + FILL, True),
    ],
)
def test_the_toolkits_headers_matter_only_to_a_source_that_includes_them(monkeypatch, text, matter):
    source, (first, second, *_) = jitcache.from_source(text).source, discovery.discover().toolchains
    before = keys.toolchain(source, first)
    assert keys.toolchain(source, second) != before
    monkeypatch.setattr(headers, "of", lambda toolchain: headers.Headers((), "upgraded", "upgraded"))
    assert (keys.toolchain(source, first) != before) == matter


@pytest.mark.parametrize("start", ["#include <stdlib.h>\n", "uint f();"])
def test_new_supplied_headers_compile_again(monkeypatch, start):
    kernel = jitcache.from_source(start + FILL)
    assert [kernel.compile(89).origin for _ in range(2)] == ["compiled", "memory"]
    monkeypatch.setattr(headers, "SUPPLIED_VERSION", 0)
    assert kernel.compile(89).origin == "compiled"


def test_with_line_info_a_moved_tree_compiles_again_unless_frozen(write, tmp_path):
    for folder, on_miss, named in (("a", "compile", "a"), ("b", "error", "a"), ('c"\u00e9', "compile", "c?")):
        path = write(f"{folder}/k.cu", FILL)
        jitcache.configure(on_miss=on_miss)
        assert f"{tmp_path}/{named}" in jitcache.get(path, options="-lineinfo").compile(89).ptx
