import startup
from support import finish, start

import jitcache
from jitcache.compiler import discovery


def test_the_peers_are_given_the_kernel_that_jitcache_builds(write, tmp_path):
    (folder := tmp_path / "floor").mkdir()
    source, library = write("rmsnorm.cu", startup.peers_source()), discovery.discover().toolchains[0].library
    finish(start(startup.PROGRAMS / "floor.py", source, folder, library))
    (theirs,) = folder.iterdir()
    ours = jitcache.get(startup.TEMPLATE, T="bfloat16").compile("sm_89")
    symbol = ours.ptx.partition(".entry ")[2].partition("(")[0]
    assert "rmsnorm" in symbol
    assert f".text.{symbol}".encode() in theirs.read_bytes()
