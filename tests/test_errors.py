import pickle

import pytest

import jitcache

ERRORS = [getattr(jitcache, name) for name in jitcache.__all__ if name.endswith("Error")]


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_sent_to_another_rank_keeps_its_type_its_text_and_its_rank(kind, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    sent = pickle.dumps(kind("it failed"))
    monkeypatch.setenv("RANK", "0")
    received = pickle.loads(sent)
    assert type(received) is kind
    assert isinstance(received, jitcache.JitCacheError)
    assert str(received) == "[rank 3] it failed"


def test_an_argument_error_is_caught_as_either_builtin():
    assert issubclass(jitcache.ArgumentError, TypeError)
    assert issubclass(jitcache.ArgumentError, ValueError)
