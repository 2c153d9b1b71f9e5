import numpy as np
import pytest
import torch
from support import FILL, SCALE

import jitcache
from jitcache import TemplateError


def entry_of(text, **keywords):
    return jitcache.from_source(text, **keywords).source.entry


def test_the_first_listed_value_is_the_default():
    assert entry_of(SCALE) == "scale<float, 1>"


@pytest.mark.parametrize("dtype", ["double", "float64", "fp64", torch.float64, np.float64, np.dtype("f8")])
def test_a_dtype_picks_the_listed_type_that_holds_it(dtype):
    assert entry_of(SCALE, T=dtype) == "scale<double, 1>"


def test_a_single_number_accepts_any_value_of_its_type():
    assert entry_of(SCALE, Unroll=np.int64(7)) == "scale<float, 7>"
    for wrong in (True, 1.5, "2>; evil<"):
        with pytest.raises(TemplateError, match="Unroll takes any int"):
            entry_of(SCALE, Unroll=wrong)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"Unrol": 2}, "no parameter 'Unrol'. Did you mean 'Unroll'"),
        ({"t": "int"}, "Did you mean 'T'"),
        ({"option": "-G"}, "Did you mean 'options'"),
        ({"T": "flaot"}, "takes float, double, int. Did you mean 'float'"),
        ({"T": torch.float16}, "cannot be torch.float16"),
        ({"T": "int", "entry": "scale<float, 1>"}, "T would have no effect"),
    ],
)
def test_a_wrong_parameter_is_refused_with_the_nearest_right_one(keywords, message):
    with pytest.raises(TemplateError, match=message):
        entry_of(SCALE, **keywords)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Unroll = 1", "Unroll = ", r"TOML is not valid.*line 5"),
        ("// ///\n", "", "closing line"),
        ("entry =", "entyr =", "Did you mean 'entry'"),
        ("Unroll = 1", "unroll = 1", "capital letter"),
        ("Unroll = 1", "Unroll = 1\n// min_sm = 80", "move it above"),
        ("Unroll = 1", "Unroll = []", "list of allowed values"),
        ("// [params]", '// min_sm = "80"\n// [params]', "min_sm must be an integer"),
        ("// [params]", "// version = 2\n// [params]", "reads version 1"),
    ],
)
def test_a_broken_block_says_what_is_wrong(old, new, message):
    with pytest.raises(TemplateError, match=message):
        entry_of(SCALE.replace(old, new))


def test_a_file_with_one_kernel_needs_no_block():
    text = f"""
        // __global__ void commented();
        const char* text = "__global__ void quoted(";
        namespace a {{ namespace b {{ }} extern "C" {{ }}
        {FILL.replace("void", "void __launch_bounds__(128, (2))")} }}
    """
    assert entry_of(text) == "a::fill"


def test_several_kernels_need_an_entry():
    text = FILL + FILL.replace("fill", "pour")
    with pytest.raises(TemplateError, match=r"2 kernels \(fill, pour\).*entry="):
        entry_of(text)
    assert jitcache.from_source(text, entry="pour").compile(80).cubin


def test_min_sm_refuses_an_older_gpu():
    kernel = jitcache.from_source("// /// kernel\n// min_sm = 80\n// ///\n" + FILL)
    with pytest.raises(jitcache.UnsupportedDeviceError, match=r"needs sm_80.*sm_75"):
        kernel.compile("T4")


def test_arch_specific_asks_for_the_a_target_where_there_is_one():
    kernel = jitcache.from_source("// /// kernel\n// arch_specific = true\n// ///\n" + FILL)
    assert [str(kernel.compile(sm).target) for sm in (89, 90, 120)] == ["sm_89", "sm_90a", "sm_120a"]
