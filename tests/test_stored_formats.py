"""Files in each format version. Never make them again: if a test here fails, users' files have stopped opening."""

import numpy as np
import pytest
from support import ROOT, cli, cli_json

import jitcache


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_bundle_serves_its_stored_template_and_manifest(stored, emulator):
    cli("import", stored / "cache.bundle")
    assert cli_json("verify") == {"checked": 1, "damaged": []}
    assert cli_json("warmup", "--check", "--manifest", stored / "manifest.toml", "--arch", "89")["cached"] == 1
    jitcache.freeze()
    x = np.arange(3, dtype=np.int32)
    jitcache.get(stored / "twice.cu", defines={"A": 1})[1, 3](x)
    assert x.tolist() == [0, 2, 4]
