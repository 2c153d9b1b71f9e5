import os
import shutil
import time

import pytest
from support import as_a_new_process, cli_json, entry_files, files_under, numbered, origins, pinned_nvrtc
from support.devices import emulate

import jitcache
from jitcache.artifacts.artifact import entry_of


@pytest.fixture
def prebuilt(tmp_path):
    jitcache.configure(dir=tmp_path / "image")
    origins(1)
    jitcache.configure(dir=None, prebuilt=tmp_path / "image")
    return tmp_path / "image"


def test_tiers_are_asked_in_order_and_a_hit_fills_the_nearer_ones(tmp_path, cache, redis):
    jitcache.configure(remote=redis.url, local_dir=tmp_path / "local")
    assert origins(1, 1) == ["compiled", "memory"]
    assert origins(1) == ["local"]
    shutil.rmtree(tmp_path / "local")
    assert origins(1) + origins(1) == ["shared", "local"]
    shutil.rmtree(tmp_path / "local")
    shutil.rmtree(cache)
    assert origins(1) + origins(1) == ["remote", "local"]
    assert len(entry_files(cache)) == 1


def test_a_prebuilt_directory_is_read_and_never_written(prebuilt, cache):
    before = {path: path.stat().st_mtime_ns for path in files_under(prebuilt)}
    assert origins(1, 2) == ["prebuilt", "compiled"]
    assert {path: path.stat().st_mtime_ns for path in files_under(prebuilt)} == before
    assert len(entry_files(cache)) == 1


def test_a_damaged_prebuilt_entry_is_passed_over(prebuilt):
    entry_files(prebuilt)[0].write_bytes(b"torn")
    assert origins(1) + origins(1) == ["compiled", "shared"]


def test_a_mistyped_prebuilt_directory_gets_a_warning(tmp_path, caplog):
    jitcache.configure(prebuilt=tmp_path / "imgae")
    origins(1)
    assert "imgae, which holds no cache" in caplog.text


def test_another_compilers_entry_serves_from_a_prebuilt_directory(prebuilt):
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    assert origins(1) == ["prebuilt"]


def test_in_the_shared_directory_it_serves_only_when_frozen_or_without_a_compiler(tmp_path):
    origins(1, 2)
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    assert origins(1) == ["compiled"]
    jitcache.freeze()
    assert origins(2) == ["shared"]
    jitcache.configure(nvrtc=tmp_path / "none", on_miss=None)
    assert origins(2) == ["shared"]


def test_code_that_the_driver_cannot_load_is_never_a_hit(tmp_path):
    jitcache.configure(dir=tmp_path / "image", nvrtc=pinned_nvrtc("13.0"))
    origins(1)
    jitcache.configure(dir=None, nvrtc=None, prebuilt=tmp_path / "image")
    emulate(89).driver_version = (12, 8)
    as_a_new_process()
    assert numbered(1).compile().origin == "compiled"


def test_the_memory_tier_keeps_to_its_bound_and_drops_the_least_recently_used(monkeypatch):
    size = sum(map(len, entry_of(numbered(0).compile(89)).blobs)) + 2048
    monkeypatch.setattr("jitcache.cache.store.MEMORY_BYTES", 2.5 * size)
    assert origins(1, 2, 1, 3, 1, 2) == ["compiled", "compiled", "memory", "compiled", "memory", "shared"]


def test_a_hit_in_the_local_tier_keeps_the_shared_entry_from_being_pruned(cache, tmp_path):
    jitcache.configure(local_dir=tmp_path / "local")
    origins(1, 2)
    for path in entry_files(cache):
        os.utime(path, (0, 0))
    assert origins(1) == ["local"]
    assert cli_json("prune", "--older-than", "30d")["entries"] == 1


def test_entries_from_a_clock_that_ran_ahead_do_not_push_new_ones_out(cache):
    jitcache.configure(max_size="40KiB")
    origins(*range(8))
    for path in entry_files(cache):
        os.utime(path, (time.time() + 86400,) * 2)
    origins(100, 101, 102)
    assert origins(100, 101, 102) == ["shared"] * 3


def test_a_relative_directory_stays_where_it_first_led(monkeypatch, tmp_path):
    monkeypatch.setenv("JITCACHE_DIR", "kernels")
    monkeypatch.chdir(tmp_path)
    origins(1)
    monkeypatch.chdir(tmp_path / "kernels")
    jitcache.freeze()
    assert origins(1) == ["shared"]
