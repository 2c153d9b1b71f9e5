import pytest
from support import ROOT, finish, models, start
from support.devices import on


@on(61, 120)
def test_block_sum(device):
    assert finish(start(ROOT / "examples/block_sum.py", **device.variables)).stdout == "dot product: 28500\n"


@on(89)
def test_compiled_scale(device, tmp_path):
    finished = finish(start(ROOT / "examples/compiled_scale.py", TORCHINDUCTOR_CACHE_DIR=tmp_path, **device.variables))
    assert finished.stdout == "each element: [15.0]\n"


@on(61)
@pytest.mark.downloads
def test_generate(device):
    models.load()  # skips without the model
    finished = finish(start(ROOT / "examples/generate.py", "--tokens=2", **device.variables))
    assert finished.stdout.splitlines()[-1].startswith("The capital of France is Paris")
