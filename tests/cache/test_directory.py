import errno
import os
import stat

import pytest
from chaos import fill
from support import FILL, cli, entry_files, files_under, numbered, origins
from support.system import tmpfs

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
