"""`warmup` and `--check` answer for what other processes will find."""

import shutil

import pytest
from support import SCALE, cli

import jitcache
from jitcache.artifacts import misses
from jitcache.cache.directory import Directory
from jitcache.cli import main


def test_check_fails_once_the_shared_cache_is_emptied_whatever_this_node_holds(write, cache, tmp_path):
    command, local = ("warmup", write("scale.cu", SCALE), "--arch=89"), {"JITCACHE_LOCAL_DIR": tmp_path / "local"}
    cli(*command, **local)
    cli(*command, "--check", **local)
    shutil.rmtree(cache)
    cli(*command, "--check", status=1, **local)


def test_a_check_explains_the_first_misses_and_counts_the_rest():
    command = ("warmup", "rmsnorm", "silu_and_mul", "--arch=89", "--check")
    printed = cli(*command, status=1).stderr
    assert printed.count("was not warmed") == 5
    assert printed.endswith("also missing: rmsnorm (1), act_and_mul (6). --json explains each.\n")
    assert cli(*command, "--json", status=1).stdout.count("was not warmed") == 12


def test_a_warmup_that_evicts_itself_fails(write):
    command = ("warmup", write("scale.cu", SCALE), "--arch=89", "--set=Unroll=1,2,3")
    assert cli(*command, status=1, JITCACHE_MAX_SIZE="30KiB").stderr.count("Raise JITCACHE_MAX_SIZE") == 1


def test_check_reads_each_entry_a_few_times_however_many_kernels_miss(write, monkeypatch):
    path, count, reads = write("scale.cu", SCALE), 15, []
    jitcache.warmup(path, arch=89, T="int", Unroll=list(range(count)))
    for method in ("_read", "keys"):
        real = getattr(Directory, method)
        monkeypatch.setattr(Directory, method, lambda *given, real=real: reads.append(given[1:2]) or real(*given))
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "warmup",
                str(path),
                "--check",
                "--arch=90",
                "--set=T=int",
                f"--set=Unroll={str(list(range(count)))[1:-1]}",
            ]
        )
    assert reads.count((None,)) == 1  # listings of the whole directory
    assert len(reads) < 8 * count


def test_a_search_that_was_cut_short_does_not_claim_that_there_is_no_entry(write, monkeypatch):
    kernel = jitcache.get(write("scale.cu", SCALE))
    kernel.compile(89)
    monkeypatch.setattr(misses, "_SEARCH_SECONDS", 0)
    jitcache.freeze()
    with pytest.raises(jitcache.NotWarmedError, match="A partial search"):
        kernel.compile(90)
