"""Our functions under the signatures that other releases of a library give them."""

import pytest
import torch

import jitcache
from jitcache.compat import signatures


def norm(out, input, eps=1e-6, pdl=False):
    return out, input, eps, pdl


def fitted(theirs):
    return signatures.fit(norm, signatures.of_function(theirs))


@pytest.mark.parametrize("theirs", [norm, lambda out, input: 0, lambda *arguments, **keywords: 0, dict])
def test_a_signature_that_agrees_or_is_hidden_costs_no_wrapper(theirs):
    assert fitted(theirs) is norm


def test_their_order_their_defaults_and_their_name_for_the_output_hold():
    call = fitted(lambda input, result=None, pdl=False, eps=1e-5: 0)
    assert call("x") == (None, "x", 1e-5, False)
    assert call("x", "y", True, 0.5) == call("x", eps=0.5, result="y", pdl=True) == ("y", "x", 0.5, True)


def test_an_argument_that_only_they_have_is_accepted_at_its_default_and_otherwise_refused_by_name():
    call = fitted(lambda out, input, group=0, eps=1e-6, sinks=None: 0)
    assert call("y", "x", 0, 0.5, sinks=None) == ("y", "x", 0.5, False)
    for name, value in {"group": 2, "sinks": torch.zeros(2)}.items():
        with pytest.raises(jitcache.ArgumentError, match=f"norm does not implement {name}"):
            call("y", "x", **{name: value})


def test_a_fitted_function_compiles_into_one_graph():
    call = fitted(lambda result, input, group=0, eps=1e-5: 0)
    compiled = torch.compile(lambda x: x * call(x, x, group=0)[2], fullgraph=True, backend="eager")
    assert compiled(torch.ones(())).item() == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("theirs", "message"),
    [(lambda out, input, scale: 0, "it now takes scale$"), (lambda out, x: 0, "it now takes x, and has no input$")],
)
def test_a_signature_that_cannot_be_followed_says_what_changed(theirs, message):
    with pytest.raises(signatures.DriftError, match=message):
        fitted(theirs)
