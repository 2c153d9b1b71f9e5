import numpy as np
import pytest

import jitcache

TEXT = "__global__ void k(int* out) { *out = A + B; }"


@pytest.mark.parametrize(
    "keywords",
    [
        {"defines": {"B": 2, "A": 1}},
        {"defines": ["A", "B=2"]},
        {"options": "-DA=1 '-DB=1 + 1'"},
        {"defines": {"A": True, "B": 2}},
    ],
)
def test_defines_reach_the_compiler_in_each_form(emulator, keywords):
    out = np.zeros(1, np.int32)
    jitcache.from_source(TEXT, **keywords)[1, 1](out)
    assert out[0] == 3


@pytest.mark.parametrize(
    "option",
    [
        "-I/usr",
        "--include-path=/usr",
        "--pre-include=a.h",
        "-include=a.h",
        "-arch=sm_80",
        "--pch",
        "--use-pch=a",
        "-dlto",
    ],
)
def test_an_option_whose_effect_cannot_be_keyed_is_refused(option):
    with pytest.raises(jitcache.TemplateError, match="is refused"):
        jitcache.from_source(TEXT, options=[option])


def test_an_option_that_nvrtc_does_not_know_is_named():
    with pytest.raises(jitcache.CompileError, match="unrecognized option --fastest"):
        jitcache.from_source(TEXT, options=["--fastest"]).compile(80)


@pytest.mark.parametrize(("standard", "year"), [("c++11", 2014), ("c++14", 2014), ("c++20", 2020)])
def test_the_standard_can_be_chosen(standard, year):
    text = f'static_assert(__cplusplus / 100 == {year}, ""); __global__ void k(int* out) {{}}'
    assert str(jitcache.from_source(text, options=[f"-std={standard}"]).compile(80).signature) == "(int* out)"
