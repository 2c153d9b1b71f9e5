import errno
import os
import stat

import pytest
from support import (
    FILL,
    cli,
    cli_json,
    entry_files,
    files_under,
    fill,
    finish,
    numbered,
    origins,
    servers,
    start_python,
)
from support.system import need, tmpfs

import jitcache
from jitcache.cache import files

COMPILE = (
    "-c",
    f"import jitcache; k = jitcache.from_source({FILL!r}); print(k.compile(89).origin, k.compile(89).origin)",
)


def failing(monkeypatch, owner, name, code, times, after_doing_it=False):
    real, left = getattr(owner, name), [times]

    def flaky(*arguments, **keywords):
        if left[0] <= 0:
            return real(*arguments, **keywords)
        left[0] -= 1
        if after_doing_it:
            real(*arguments, **keywords)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, flaky)


@pytest.mark.parametrize(("times", "origin"), [(2, "shared"), (1000, "compiled")])
def test_a_stale_handle_is_retried_and_then_counted_as_a_miss(monkeypatch, times, origin):
    origins(1)
    failing(monkeypatch, files, "open_regular", errno.ESTALE, times)
    assert origins(1) == [origin]


@pytest.mark.parametrize(("code", "happened"), [(errno.EBUSY, False), (errno.ENOENT, True), (errno.ENOENT, False)])
def test_a_rename_that_fails_or_only_says_so_still_publishes(monkeypatch, cache, caplog, code, happened):
    failing(monkeypatch, os, "replace", code, 1, happened)
    origins(1)
    assert origins(1) == ["shared"]
    assert caplog.messages == []
    assert not list(cache.rglob("*.tmp"))


def test_a_quota_that_shows_only_at_fsync_publishes_nothing(monkeypatch, cache):
    failing(monkeypatch, os, "fsync", errno.EDQUOT, 1)
    assert origins(1, 1) == ["compiled", "memory"]
    assert files_under(cache) == []


def test_on_a_full_disk_it_warns_once_serves_from_memory_and_leaves_no_litter(tmp_path, caplog):
    with tmpfs(tmp_path / "disk", "size=64k") as disk:
        filler = fill(disk)
        jitcache.configure(dir=disk / "cache")
        assert origins(1, 2, 1) == ["compiled", "compiled", "memory"]
        (message,) = caplog.messages
        assert "No space left on device" in message
        finished = cli("warmup", "rmsnorm", "--arch=89", "--set=dtype=fp16", status=1, JITCACHE_DIR=disk / "cache")
        assert "cannot store kernels" in finished.stderr
        assert files_under(disk) == [filler]


def test_on_a_read_only_disk_it_warns_once_and_serves_from_memory(tmp_path, caplog):
    with tmpfs(tmp_path / "disk", "ro") as disk:
        jitcache.configure(dir=disk)
        assert origins(1, 2, 1) == ["compiled", "compiled", "memory"]
    assert len(caplog.messages) == 1


def test_a_file_in_place_of_the_directory_does_not_fail_a_compile(cache):
    cache.write_text("mine")
    assert origins(1, 1) == ["compiled", "memory"]
    assert cache.read_text() == "mine"


def test_a_named_pipe_in_place_of_an_entry_does_not_hang(cache):
    origins(1)
    (path,) = entry_files(cache)
    path.unlink()
    os.mkfifo(path)
    assert origins(1) == ["compiled"]
    assert origins(1) == ["shared"]


def test_the_default_directory_is_private(monkeypatch, tmp_path):
    monkeypatch.delenv("JITCACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    numbered(1).compile(89)
    assert len(entry_files(tmp_path / "xdg/jitcache")) == 1
    assert stat.S_IMODE((tmp_path / "xdg/jitcache").stat().st_mode) == 0o700


@pytest.mark.parametrize("home", [{}, {"HOME": "/"}], ids=["no account", "read-only home"])
def test_without_a_home_a_private_temporary_directory_serves(users, home):
    temporary = users.folder("tmp", mode=0o1777)
    runs = [users.run(54321, *COMPILE, TMPDIR=temporary, **home) for _ in range(2)]
    assert [run.stdout for run in runs] == ["compiled memory\n", "shared memory\n"]
    assert "Set JITCACHE_DIR" in runs[0].stderr
    assert stat.S_IMODE((temporary / "jitcache-54321").stat().st_mode) == 0o700


def test_a_temporary_directory_that_someone_else_prepared_is_not_used(monkeypatch, tmp_path):
    monkeypatch.delenv("JITCACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/none")
    monkeypatch.setattr("jitcache.cache.location._TEMPORARY", ())
    (planted := tmp_path / f"jitcache-{os.geteuid()}").mkdir()
    planted.chmod(0o777)
    assert origins(1, 1) == ["compiled", "memory"]
    assert files_under(planted) == []


def test_users_of_one_group_share_and_extend_a_cache(users):
    shared = users.folder("shared", gid=777, mode=0o775)
    options = {"umask": 0o007, "groups": [777], "JITCACHE_DIR": shared}
    assert users.run(1001, *COMPILE, **options).stdout == "compiled memory\n"
    assert users.run(1002, *COMPILE, **options).stdout == "shared memory\n"
    assert {(path.stat().st_gid, path.stat().st_mode & 0o007) for path in shared.rglob("*")} == {(777, 0)}
    assert users.run(1002, "-m", "jitcache", "warmup", "rmsnorm", "--arch=89", **options).stderr == ""
    assert "Removed 7" in users.run(1001, "-m", "jitcache", "prune", "--max-size=0", **options).stdout


def test_entries_that_another_user_keeps_private_cost_a_compile_and_one_warning(users):
    shared = users.folder("shared", mode=0o777)
    users.run(1001, *COMPILE, umask=0o077, JITCACHE_DIR=shared)
    second = users.run(1002, *COMPILE, JITCACHE_DIR=shared)
    assert second.stdout == "compiled memory\n"
    assert second.stderr.count("jitcache:") == 1


def test_under_umask_0_nothing_is_made_that_everyone_may_write(tmp_path):
    (home := tmp_path / "home").mkdir()
    code = f"""
        import numpy
        from jitcache.artifacts import stores
        from jitcache.cache.entry import Key
        from jitcache.cli import main
        os.umask(0)
        jitcache.from_source({FILL!r})[1, 1](numpy.zeros(1, "i4"), 1)
        assert stores.shared().lock(Key("1" * 64, "2" * 64)).try_acquire()
        main(["export", "{home}/bundle"])
    """
    places = {"JITCACHE_LOCAL_DIR": home / "local/tier", "JITCACHE_RECORD": home / "run/manifest.toml"}
    finish(start_python(code, JITCACHE_DIR="", XDG_CACHE_HOME=home / "xdg", JITCACHE_EMULATE=89, **places))
    assert {".entry", ".lock", ".db", ".toml", ""} <= {path.suffix for path in files_under(home)}
    assert [path for path in home.rglob("*") if path.stat().st_mode & stat.S_IWOTH] == []


@pytest.mark.parametrize(
    ("opened", "mode", "owner", "origin"),
    [
        ("cache", 0o775, 1001, "shared"),
        ("cache", 0o777, 0, "shared"),
        ("cache", 0o777, 1001, "compiled"),
        ("cache", 0o1777, 1001, "compiled"),
        ("shard", 0o777, 1001, "compiled"),
        ("entry", 0o666, 0, "compiled"),
        ("parent", 0o1777, 1001, "shared"),
        ("parent", 0o777, 1001, "compiled"),
    ],
)
def test_an_entry_that_a_stranger_could_have_written_is_built_again(cache, caplog, opened, mode, owner, origin):
    need(root=True)
    origins(1)
    (entry,) = entry_files(cache)
    os.chown(entry, owner, -1)
    {"parent": cache.parent, "cache": cache, "shard": entry.parent, "entry": entry}[opened].chmod(mode)
    assert origins(1) + origins(1) == [origin, "shared"]
    assert ("anyone may write" in caplog.text) == (origin == "compiled")


def test_open_entries_hit_behind_a_closed_directory_or_with_a_trusted_signature(cache, tmp_path):
    private, public = servers.write_keys(tmp_path)
    jitcache.configure(signing_key=private)
    origins(1)
    entry_files(cache)[0].chmod(0o666)
    prebuilt = {"JITCACHE_PREBUILT": cache, "JITCACHE_DIR": tmp_path / "other"}
    (untrusted,) = cli_json("verify", status=1, **prebuilt)["untrusted"]
    assert "anyone may write" in untrusted["problem"]
    assert cli_json("verify", JITCACHE_TRUSTED_KEYS=public, **prebuilt)["untrusted"] == []
    cache.chmod(0o700)
    assert origins(1) == ["shared"]


@pytest.mark.parametrize(("warmer", "origin"), [(0, "shared"), (1001, "shared"), (1002, "compiled")])
def test_an_empty_dir_of_kubernetes_serves_what_root_or_the_same_user_warmed(users, warmer, origin):
    volume = users.folder("volume", mode=0o777)
    users.run(warmer, *COMPILE, JITCACHE_DIR=volume)
    served = users.run(1001, *COMPILE, JITCACHE_DIR=volume)
    assert (served.stdout, bool(served.stderr)) == (f"{origin} memory\n", origin == "compiled")
