import os
import random
import time

import pytest
from support import cli, cli_json, entry_files, files_under, numbered, origins, together

import jitcache
from jitcache.cache import eviction
from jitcache.cache.directory import Directory
from jitcache.cache.entry import Key

DAY = 86400


def age(cache, number, days):
    (path,) = cache.rglob(f"{numbered(number).compile(89).key}.entry")
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def total(cache):
    return sum(path.stat().st_size for path in files_under(cache))


def test_the_bound_holds_after_every_publish_and_scans_stay_rare(cache, monkeypatch):
    scans, real = [], eviction.take_inventory
    monkeypatch.setattr(eviction, "take_inventory", lambda shards: scans.append(1) or real(shards))
    directory, generator = Directory(str(cache), 500_000), random.Random(0)
    for _ in range(400):
        directory.put(Key(generator.randbytes(32).hex(), "0" * 64), bytes(generator.randrange(1000, 9000)))
        assert total(cache) <= 500_000
    assert total(cache) > 350_000
    assert len(scans) < 80


def test_the_least_recently_used_go_first_and_a_hit_is_a_use(cache):
    origins(1, 2, 3)
    size = age(cache, 1, 3).stat().st_size
    age(cache, 2, 2), age(cache, 3, 1)
    jitcache.configure(max_size=int(3.8 * size))
    assert origins(1, 4) == ["shared", "compiled"]
    assert jitcache.stats()["evictions"] == 1
    assert origins(1, 3, 4, 2) == ["shared"] * 3 + ["compiled"]


def test_the_bound_holds_among_ranks_and_after_the_ledger_is_lost(cache):
    code = """
        for n in range(12): jitcache.from_source(f"__global__ void k(int* o) {{ *o = {os.getpid()} * {n + 1}; }}").compile(89)
        print(0)
    """
    together(4, code, JITCACHE_MAX_SIZE="100kB")
    assert total(cache) <= 100_000
    (cache / "jitcache-v1/usage").unlink()
    jitcache.configure(max_size="30kB")
    origins(1)
    assert total(cache) <= 30_000


def test_prune_by_age_and_by_size_with_a_dry_run_first(cache):
    origins(1, 2, 3)
    old, middle, new = age(cache, 1, 40), age(cache, 2, 20), age(cache, 3, 0)
    assert cli_json("prune", "--older-than", "30 days", "--dry-run")["removed"] == [old.stem]
    assert len(entry_files(cache)) == 3
    assert "Removed 1 entry" in cli("prune", "--older-than=30d").stdout
    assert cli_json("prune", "--max-size", new.stat().st_size + 100)["removed"] == [middle.stem]
    assert entry_files(cache) == [new]


@pytest.mark.parametrize("option", ["--max-size=lots", "--max-size=-1", "--older-than=30", "--older-than=1,5d"])
def test_prune_refuses_what_it_might_misread(cache, option):
    origins(1)
    assert option.partition("=")[0] in cli("prune", option, status=2).stderr
    assert len(entry_files(cache)) == 1


def test_prune_sweeps_litter_but_not_a_lock_that_is_held(cache):
    origins(1)
    (entry,) = entry_files(cache)
    entry.with_suffix(".lock").touch()
    entry.with_suffix(".entry.0123456789abcdef.tmp").touch()
    held = Directory(str(cache), 1).lock(Key("1" * 64, "2" * 64))
    assert held.try_acquire()
    assert cli_json("prune")["litter"] == 2
    assert os.path.exists(held.path)
    held.release()


def test_in_a_home_directory_only_jitcaches_own_files_are_touched(cache, write):
    origins(1)
    (entry,) = entry_files(cache)
    shard = entry.parent.relative_to(cache.parent)
    mine = [
        write(name, "mine")
        for name in ("cache/notes.tmp", "cache/poetry.lock", f"cache/ab/{entry.name}", f"{shard}/x.entry")
    ]
    mine.append(write(f"elsewhere/{entry.name}", "mine"))
    (entry.parents[1] / ("00" if entry.parent.name != "00" else "01")).symlink_to(mine[-1].parent)
    assert cli_json("verify", "--repair") == {"checked": 1, "damaged": []}
    assert cli_json("stats")["entries"] == 1
    cli("prune", "--max-size=0")
    assert not entry.exists()
    assert [path.read_text() for path in mine] == ["mine"] * 5


def test_a_process_with_no_setting_keeps_to_the_bound_that_the_directory_stores(cache, monkeypatch):
    monkeypatch.setattr(eviction, "DEFAULT_BOUND", 10_000)
    jitcache.configure(max_size="40kB")
    origins(0)
    jitcache.configure(max_size=None)
    origins(*range(1, 12))
    assert 25_000 < total(cache) <= 40_000


def test_only_the_setting_changes_the_stored_bound(write):
    warmup = ("warmup", write("k.cu", "__global__ void k() {}"), "--arch=89")
    for command, setting, bound in (
        (warmup, "", 2 << 30),
        (warmup, "20GiB", 20 << 30),
        (("stats",), "1GiB", 20 << 30),
        (("prune", "--max-size=1GiB"), "", 20 << 30),
        (("prune",), "1GiB", 1 << 30),
    ):
        cli(*command, JITCACHE_MAX_SIZE=setting)
        assert cli_json("stats")["max_bytes"] == bound, command


@pytest.mark.parametrize("stored", [None, "lots", "-1"])
def test_a_directory_over_the_default_with_no_usable_bound_keeps_its_size(cache, monkeypatch, stored):
    origins(*range(12))
    size, bound = sum(path.stat().st_size for path in entry_files(cache)), cache / "jitcache-v1/max-size"
    bound.write_text(stored) if stored else bound.unlink()
    monkeypatch.setattr(eviction, "DEFAULT_BOUND", 10_000)
    origins(*range(12, 20))
    assert 0.75 * size < total(cache) < 1.15 * size  # entries this small are rounded up by much
