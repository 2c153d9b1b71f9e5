import pytest

from jitcache.emulator import limits


@pytest.fixture(autouse=True)
def as_many_sms_as_an_h100(monkeypatch):
    """Plans split their work to fill the GPU, and the emulator's usual four SMs would leave most of it whole."""
    monkeypatch.setattr(limits, "MULTIPROCESSORS", 132)
