import contextlib
import signal
import socket
import sys
import threading
import time

import pytest
from support import SIX_VARIANTS, cli, compiles_in_all, origins, start_python, together, wait_until
from support.system import PASSWORD, free_port

import jitcache
from jitcache.cache import remote
from jitcache.cache.key import Key

KEY = Key("1" * 64, "2" * 64)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 1)
    jitcache.configure(local_dir="off")


@contextlib.contextmanager
def impostor(reply):
    """A server on loopback that answers each connection with `reply(connection)`."""
    connections = []

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connections.append(server.accept()[0])
                with contextlib.suppress(OSError):
                    reply(connections[-1])

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"redis://:{PASSWORD}@127.0.0.1:{server.getsockname()[1]}", connections
        server.shutdown(socket.SHUT_RDWR)
        for connection in connections:
            connection.close()


def drip(connection):
    connection.sendall(b"$1000\r\n")
    for _ in range(50):
        connection.sendall(b"x")
        time.sleep(0.1)


def assert_one_warning_and_no_harm(url, caplog, why):
    jitcache.configure(remote=url)
    assert origins(1, 2, 3) == ["compiled"] * 3
    (message,) = caplog.messages
    assert why in message
    assert PASSWORD[:3] not in message


def test_nodes_that_share_only_redis_compile_once(redis, tmp_path):
    def node(rank):
        return {"JITCACHE_DIR": tmp_path / f"node-{rank % 4}", "JITCACHE_LOCAL_DIR": tmp_path / f"local-{rank % 4}"}

    assert compiles_in_all(together(8, SIX_VARIANTS, node, JITCACHE_REMOTE=redis.url)) == 6
    assert [redis.client.ttl(name) > 0 for name in redis.client.keys()] == [True] * 6  # noqa: SIM118


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_lasts_while_its_holder_runs_and_no_longer(redis, number):
    code = f"""
        from jitcache.cache import remote
        remote.LEASE_SECONDS = 1
        print(remote.Remote({redis.url!r}).lock(remote.Key.parse({str(KEY)!r})).try_acquire(), flush=True)
        sys.stdin.readline()
    """
    with start_python(code) as holder:
        assert holder.stdout.readline() == "True\n"
        lock = remote.Remote(redis.url).lock(KEY)
        time.sleep(1.5)
        assert not lock.try_acquire()
        assert f"process {holder.pid} on" in lock.holder()
        holder.send_signal(number)
        assert wait_until(lock.try_acquire)
        lock.release()
        holder.kill()


def test_a_damaged_remote_entry_is_rebuilt_and_replaced(redis, tmp_path):
    jitcache.configure(remote=redis.url)
    origins(1)
    (name,) = redis.client.keys()
    redis.client.hset(name, redis.client.hkeys(name)[0], b"torn")
    for node, origin in (("a", "compiled"), ("b", "remote")):
        jitcache.configure(dir=tmp_path / node)
        assert origins(1) == [origin]


def test_a_remote_that_takes_no_writes_still_serves(redis, tmp_path, caplog):
    jitcache.configure(remote=redis.url)
    origins(1)
    redis.client.config_set("maxmemory", 1)
    jitcache.configure(dir=tmp_path / "other")
    assert origins(2, 1) == ["compiled", "remote"]
    assert len(caplog.messages) == 1


def test_a_remote_that_is_down(caplog):
    assert_one_warning_and_no_harm(f"redis://user:{PASSWORD}@127.0.0.1:{free_port()}", caplog, "cannot be reached")


def test_a_wrong_password(redis, caplog):
    assert_one_warning_and_no_harm(redis.url.replace(PASSWORD, PASSWORD + "x"), caplog, "refused the password")


@pytest.mark.parametrize(
    "reply",
    [
        lambda c: None,
        drip,
        lambda c: c.sendall(b"HTTP/1.1 400 Bad\r\n\r\n"),
        lambda c: c.sendall(b"!" + c.recv(999).replace(b"\r\n", b" ") + b"\r\n"),
    ],
    ids=["silent", "slow", "not redis", "echo"],
)
def test_a_remote_that_is_slow_or_wrong_is_asked_once(caplog, reply):
    with impostor(reply) as (url, connections):
        assert_one_warning_and_no_harm(url, caplog, "127.0.0.1")
        assert len(connections) <= 2


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{}/x@127.0.0.1:1",
        "redis://:{}#@127.0.0.1:1",
        "http://u:{}@127.0.0.1:1",
        "{}@127.0.0.1:1",
        "redis://127.0.0.1:1?password=@{}",
    ],
)
def test_a_malformed_url_is_not_shown(caplog, url):
    assert_one_warning_and_no_harm(url.format(PASSWORD), caplog, "must be redis://")


def test_a_missing_client_names_its_package(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "redis.backoff", None)
    assert_one_warning_and_no_harm("redis://127.0.0.1:1", caplog, "pip install redis")


def test_the_password_reaches_no_report(redis):
    for url in (redis.url, f"redis://127.0.0.1:{redis.port}?password={PASSWORD}"):
        finished = cli("stats", "--json", JITCACHE_REMOTE=url, JITCACHE_LOG="debug")
        assert f"redis://127.0.0.1:{redis.port}" in finished.stdout
        assert PASSWORD not in finished.stdout + finished.stderr


def test_warmup_pushes_what_it_already_has_and_fails_if_it_cannot(redis):
    command = ("warmup", "rmsnorm", "--arch=89", "--set=dtype=fp16")
    cli(*command)
    cli(*command, JITCACHE_REMOTE=redis.url)
    assert redis.client.dbsize() == 2
    assert "cannot store" in cli(*command, status=1, JITCACHE_REMOTE=f"redis://127.0.0.1:{free_port()}").stderr
