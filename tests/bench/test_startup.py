from support import ROOT, finish, python, start

import jitcache
from jitcache.compiler import discovery


def test_the_peers_are_given_the_kernel_that_jitcache_builds(write, tmp_path):
    (folder := tmp_path / "floor").mkdir()
    text = python("import startup; print(json.dumps(startup.peers_source()))", PYTHONPATH=ROOT / "bench")
    source, library = write("rmsnorm.cu", text), discovery.discover().toolchains[0].library
    finish(start(ROOT / "bench/startup_programs/floor.py", source, folder, library))
    (theirs,) = folder.iterdir()
    ours = jitcache.get(ROOT / "kernels_src/rmsnorm.cu", T="bfloat16").compile("sm_89")
    symbol = ours.ptx.partition(".entry ")[2].partition("(")[0]
    assert "rmsnorm" in symbol
    assert f".text.{symbol}".encode() in theirs.read_bytes()
