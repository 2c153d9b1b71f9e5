"""What holds for every remote."""

import signal
import subprocess
import time

import pytest
from support import (
    SIX_VARIANTS,
    cli,
    cli_json,
    compiles_in_all,
    finish,
    finish_uploads,
    numbered,
    origins,
    python,
    start_python,
    together,
    wait_until,
)
from support.impostors import drip, gate, impostor
from support.servers import PASSWORD, free_port

import jitcache
from jitcache.cache import circuit_breaker
from jitcache.cache.entry import Key
from jitcache.cache.remote import backend, open_remote

KEY = Key("1" * 64, "2" * 64)
WARMUP = ("warmup", "rmsnorm", "--arch=89", "--set=dtype=fp16")
COMPILE = 'jitcache.from_source("__global__ void k(int* out) { *out = 1; }").compile(89)'


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(backend, "LEASE_SECONDS", 1)


def at_port(server, port):
    """The server's variables, with another port."""
    return {name: value.replace(f":{server.port}", f":{port}") for name, value in server.variables.items()}


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_eight_nodes_that_share_only_the_remote_compile_once(server, tmp_path):
    def node(rank):
        return {"JITCACHE_DIR": tmp_path / f"node-{rank}", "JITCACHE_LOCAL_DIR": tmp_path / f"local-{rank}"}

    assert compiles_in_all(together(8, SIX_VARIANTS, node)) == 6
    assert len(server.names()) == 6


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_lasts_while_its_holder_runs_and_no_longer(server, number):
    code = f"""
        from jitcache.cache.entry import Key
        from jitcache.cache.remote import backend, open_remote
        backend.LEASE_SECONDS = 1
        print(open_remote({server.url!r}).lock({KEY!r}).try_acquire(), flush=True)
        sys.stdin.readline()
    """
    with start_python(code) as holder:
        try:
            assert holder.stdout.readline() == "True\n"
            lock = open_remote(server.url).lock(KEY)
            for _ in range(8):
                assert not lock.try_acquire()
                time.sleep(0.2)
            assert f"process {holder.pid} on" in lock.holder()
            holder.send_signal(number)
            assert wait_until(lock.try_acquire)
            lock.release()
        finally:
            holder.kill()
    finish_uploads()
    assert server.names() == []


def test_a_damaged_entry_is_rebuilt_and_replaced(server, tmp_path):
    origins(1)
    server.damage(*server.names())
    for node, origin in (("a", "compiled"), ("b", "remote")):
        jitcache.configure(dir=tmp_path / node)
        assert origins(1) == [origin]


def test_a_user_who_may_only_read_is_served_with_one_warning(server, tmp_path, caplog, monkeypatch):
    origins(1)
    use(monkeypatch, server.read_only())
    jitcache.configure(dir=tmp_path / "other")
    assert origins(2, 3, 1) == ["compiled", "compiled", "remote"]
    assert ["refused the request" in each for each in caplog.messages] == [True]
    assert len(server.names()) == 1


@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_a_frozen_rank_names_an_outage_and_hits_again_after_it(server, tmp_path, caplog, monkeypatch, how):
    monkeypatch.setattr(circuit_breaker, "PROBE_SECONDS", 0.1)
    origins(1, 2)
    jitcache.configure(dir=tmp_path / "pod", on_miss="error")

    def hits(number):
        try:
            return numbered(number).compile(89).origin == "remote"
        except jitcache.NotWarmedError as error:
            assert "may hold it, but was not read" in str(error) and "There is no entry" not in str(error)
            return False

    for number in (1, 2) if how == "killed" else (1,):
        server.stop() if how == "killed" else server.process.send_signal(signal.SIGSTOP)
        try:
            assert not (hits(number) or hits(number))
        finally:
            server.start() if how == "killed" else server.process.send_signal(signal.SIGCONT)
        wait_until(lambda number=number: hits(number))
        assert len(caplog.messages) == number  # one for each outage


def test_what_was_compiled_during_an_outage_is_uploaded_after_it(server, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "PROBE_SECONDS", 0.1)
    server.stop()
    try:
        assert origins(1) == ["compiled"]
    finally:
        server.start()
    wait_until(server.names)


@pytest.mark.parametrize("child", [False, True], ids=["main", "multiprocessing"])
def test_a_slow_upload_holds_up_the_exit_but_not_the_caller(server, child):
    code = f"""
        import multiprocessing
        def work(): print({COMPILE}.origin, flush=True)
        multiprocessing.get_context("fork").Process(target=work).start() if {child} else work()
    """
    with gate(server.port, b"JITCACHE") as (port, opened), start_python(code, **at_port(server, port)) as process:
        assert process.stdout.readline() == "compiled\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        assert ["lock" in name for name in server.names()] == [True]  # other nodes go on waiting
        opened.set()
        finish(process)
    assert ["lock" in name for name in server.names()] == [False]


def test_an_upload_that_never_ends_does_not_keep_the_process(server):
    code = f"from jitcache.cache.remote import tier; tier.EXIT_SECONDS = 0.2; {COMPILE}; print(1)"
    with gate(server.port, b"JITCACHE") as (port, _):
        assert python(code, **at_port(server, port)) == 1
        assert all("lock" in name for name in server.names())


def test_a_forked_child_reaches_the_remote_that_its_parent_has_used(server, tmp_path):
    code = f"""
        {COMPILE}
        sys.stdout.flush()
        if os.fork() == 0:
            import time; time.sleep(0.5)
            jitcache.configure(dir={str(tmp_path / "child")!r})
            print(json.dumps({COMPILE}.origin), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code) == "remote"


@pytest.mark.parametrize(
    "reply",
    [
        None,
        lambda c: None,
        drip,
        lambda c: c.sendall(b"HTTP/1.1 400 Bad\r\ncontent-length: 0\r\n\r\n"),
        lambda c: c.sendall(b"!" + c.recv(999).replace(b"\r\n", b" ") + b"\r\n"),
    ],
    ids=["down", "silent", "slow", "something else", "echo"],
)
def test_a_remote_that_is_down_slow_or_wrong_costs_one_wait_and_one_warning(server, caplog, monkeypatch, reply):
    monkeypatch.setattr(backend, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(circuit_breaker, "PROBE_SECONDS", 60)
    with impostor(reply) as (port, connections):
        use(monkeypatch, at_port(server, port if reply else free_port()))
        assert origins(1, 2, 3) == ["compiled"] * 3
        assert len(connections) <= 3
    (message,) = caplog.messages
    assert PASSWORD[:3] not in message
    assert reply or "cannot be reached" in message or "did not answer" in message


def test_no_secret_reaches_a_log_or_a_report(server):
    wrong = {name: value.replace(PASSWORD, PASSWORD + "x") for name, value in server.variables.items()}
    for finished in (cli("stats", "--json", **wrong), cli(*WARMUP, status=1, JITCACHE_LOG="debug", **wrong)):
        said = finished.stdout + finished.stderr
        assert "refused the password" in said or "SignatureDoesNotMatch" in said
        assert PASSWORD not in said


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{}/x@127.0.0.1:1",
        "redis://:{}#@127.0.0.1:1",
        "http://u:{}@127.0.0.1:1",
        "{}@127.0.0.1:1",
        "redis://127.0.0.1:1?password=@{}",
        "s3://key:{}@bucket",
        "s3://bucket?secret={}",
    ],
)
def test_a_malformed_url_is_not_shown(caplog, url):
    jitcache.configure(remote=url.format(PASSWORD))
    assert origins(1, 2) == ["compiled"] * 2
    (message,) = caplog.messages
    assert "it must be " in message and PASSWORD[:3] not in message


def test_a_missing_client_names_its_package(server):
    code = f"sys.modules['redis'] = sys.modules['botocore'] = None; {COMPILE}"
    assert f"pip install {'botocore' if 's3:' in server.url else 'redis'}" in finish(start_python(code)).stderr


def test_warmup_pushes_what_it_already_has_and_check_wants_that(server):
    cli(*WARMUP, JITCACHE_REMOTE="")
    assert "other nodes would not find it" in cli(*WARMUP, "--check", status=1).stderr
    assert "cannot store" in cli(*WARMUP, status=1, **server.read_only()).stderr
    assert cli_json(*WARMUP)["compiled"] == 0
    assert len(server.names()) == 2
    cli(*WARMUP, "--check")


def test_a_frozen_miss_finds_the_nearest_entry_in_the_remote(server, tmp_path):
    origins(1)
    jitcache.configure(dir=tmp_path / "pod", on_miss="error")
    with pytest.raises(jitcache.NotWarmedError, match="it has sm_89, not sm_90"):
        numbered(1).compile(90)
