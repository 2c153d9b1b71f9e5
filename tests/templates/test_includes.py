import shutil

import numpy as np
import pytest

import jitcache
from jitcache import CompileError, TemplateError
from jitcache.templates import includes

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
