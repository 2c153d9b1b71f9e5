import os

import pytest
from support import SCALE

import jitcache
from jitcache.templates import text


@pytest.mark.parametrize(
    "data",
    [
        SCALE.replace("\n", "\r\n").encode(),
        SCALE.replace("\n", "\r").encode(),
        SCALE.encode("utf-8-sig"),
        SCALE.encode("utf-16"),
    ],
    ids=["crlf", "cr", "bom", "utf-16"],
)
def test_each_saved_form_has_the_clean_forms_key(write, data):
    assert jitcache.get(write("a/k.cu", data)).compile(80).key == jitcache.get(write("b/k.cu", SCALE)).compile(80).key


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [("café", "latin-1"), ("缩放", "utf-8"), ("缩放", "gbk"), ("功", "big5"), ("表", "shift_jis")],
)
def test_a_comment_in_any_encoding_changes_no_code(write, comment, encoding):
    commented = SCALE.replace("Unroll = 1", f"Unroll = 1  # {comment}").replace(
        "threadIdx.x;", f"threadIdx.x;  // {comment}"
    )
    assert (
        jitcache.get(write("a/k.cu", commented.encode(encoding))).compile(80).ptx
        == jitcache.get(write("b/k.cu", SCALE)).compile(80).ptx
    )


def test_a_binary_or_huge_file_is_refused_unread(write):
    with pytest.raises(jitcache.TemplateError, match="NUL byte"):
        jitcache.get(write("k.cu", SCALE.encode("utf-16-le")))
    os.truncate(path := write("k.cu", ""), 1 << 40)
    with pytest.raises(jitcache.TemplateError, match="limit of 16 MiB"):
        jitcache.get(path)
    with pytest.raises(jitcache.TemplateError, match="limit of 16 MiB"):
        jitcache.from_source(" " * (text.MAX_SOURCE_BYTES + 1))
