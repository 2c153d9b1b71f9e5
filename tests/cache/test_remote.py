"""What holds for every remote: Redis, also over TLS and as a cluster, and S3."""

import json
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    SIX_VARIANTS,
    as_a_new_process,
    cli,
    cli_json,
    compiles_in_all,
    entry_files,
    finish,
    finish_uploads,
    numbered,
    origins,
    python,
    start_python,
    together,
    wait_until,
)
from support.impostors import drip, impostor
from support.proxies import times
from support.remotes import KEY, made_up, probe_often, remote, upload, use
from support.servers import PASSWORD, RedisCluster, RedisOverTls, free_port
from support.system import need

import jitcache
from jitcache import cli as commands
from jitcache.artifacts import stores
from jitcache.cache import circuit_breaker
from jitcache.cache.deadline import Deadline
from jitcache.cache.entry import KINDS, Key
from jitcache.cache.remote import backend, open_remote
from jitcache.cache.remote.lock import RemoteLock
from jitcache.cache.store import Query, Store
from jitcache.cli import prune

WARMUP = ("warmup", "rmsnorm", "--arch=89", "--set=dtype=fp16")
COMPILE = 'jitcache.from_source("__global__ void k(int* out) { *out = 1; }").compile(89)'


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(backend, "LEASE_SECONDS", 1)


@pytest.fixture(scope="module")
def lasting_cluster(tmp_path_factory):
    need("redis-server")
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as server, server.link:
        yield server


@pytest.fixture
def cluster(lasting_cluster):
    lasting_cluster.empty()
    return lasting_cluster


@pytest.fixture
def tls(tmp_path):
    need("redis-server")
    need("openssl")
    with RedisOverTls(tmp_path / "tls") as server:
        yield server


@pytest.fixture(params=["redis", "s3", "tls", "cluster"])
def server(request, monkeypatch):
    chosen = request.getfixturevalue(request.param)
    use(monkeypatch, chosen.variables | {"JITCACHE_LOCAL_DIR": "off"})
    return chosen


@pytest.fixture
def link(server, monkeypatch):
    with server.linked() as (link, variables):
        use(monkeypatch, variables)
        yield link


@pytest.fixture
def waits(monkeypatch):
    """For each request under a deadline, whether it was the test's own thread that waited."""
    noted, run = [], Deadline.run

    def note_caller(self, *arguments):
        noted.append(threading.current_thread() is threading.main_thread())
        return run(self, *arguments)

    monkeypatch.setattr(Deadline, "run", note_caller)
    return noted


def only(*names):
    """For a test that never reaches the server, or whose subject is the same for each kind of Redis."""
    return pytest.mark.parametrize("server", names, indirect=True)


def is_an_entry(data):
    return len(data) > 3000  # under TLS, only its size gives it away


def test_nodes_that_share_only_the_remote_compile_once(server, tmp_path):
    def node(rank):
        return {"JITCACHE_DIR": tmp_path / f"node-{rank}", "JITCACHE_LOCAL_DIR": tmp_path / f"local-{rank}"}

    assert compiles_in_all(together(4, SIX_VARIANTS, node)) == 6
    assert len(server.names()) == 6


@pytest.mark.parametrize(
    ("server", "number"),
    [("redis", signal.SIGSTOP), ("s3", signal.SIGSTOP), ("tls", signal.SIGKILL), ("cluster", signal.SIGKILL)],
    indirect=["server"],
)
def test_a_lease_lasts_while_its_holder_runs_and_no_longer(server, number, monkeypatch):
    monkeypatch.setattr(backend, "LEASE_SECONDS", 2)
    code = f"""
        from jitcache.cache.entry import Key
        from jitcache.cache.remote import backend, open_remote
        backend.LEASE_SECONDS = 2
        print(open_remote({server.url!r}).lock({KEY!r}).try_acquire(), flush=True)
        sys.stdin.readline()
    """
    with start_python(code) as holder:
        try:
            assert holder.stdout.readline() == "True\n"
            lock = open_remote(server.url).lock(KEY)
            for _ in range(12):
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
def test_a_frozen_rank_names_a_long_outage_and_hits_again_after_it(server, tmp_path, caplog, monkeypatch, how):
    monkeypatch.setattr(backend, "OUTAGE_SECONDS", 0.3)
    probe_often(monkeypatch)
    origins(1, 2)
    jitcache.configure(dir=tmp_path / "pod", on_miss="error")

    def hits(number):
        try:
            return numbered(number).compile(89).origin == "remote"
        except jitcache.NotWarmedError as error:
            assert "may hold it, but was not read" in str(error) and "There is no entry" not in str(error)
            return False

    for number in (1, 2) if how == "killed" else (1,):
        server.stop() if how == "killed" else server.signal(signal.SIGSTOP)
        try:
            with monkeypatch.context() as briefly:
                briefly.setattr(backend, "TIMEOUT_SECONDS", 0.5)
                assert not (hits(number) or hits(number))
        finally:
            server.start() if how == "killed" else server.signal(signal.SIGCONT)
        wait_until(lambda: remote().lock(KEY))  # the breaker has closed
        wait_until(lambda number=number: hits(number))
        assert len(caplog.messages) == number  # one for each outage


def test_a_frozen_rank_waits_out_a_short_outage(link, tmp_path):
    origins(1)
    jitcache.configure(dir=tmp_path / "pod", on_miss="error")
    as_a_new_process()
    link.is_up = False
    with ThreadPoolExecutor() as pool:
        compiled = pool.submit(numbered(1).compile, 89)
        wait_until(lambda: jitcache.stats()["read_errors"])
        time.sleep(0.5)
        link.is_up = True
        assert compiled.result().origin == "remote"
    assert (jitcache.stats()["outages"], jitcache.stats()["frozen_misses"]) == (1, 0)


def test_one_stalled_request_is_repeated(link, monkeypatch, caplog):
    upload(remote(), [entry := made_up(1)])
    monkeypatch.setattr("jitcache.cache.remote.requests._REPEAT", 0.04)
    link.loses = times(1, True)
    assert remote().get(entry.key, True) == entry.pack()
    assert not caplog.messages


@only("redis", "s3")
def test_a_slow_remote_is_waited_for_once_and_still_serves_a_frozen_rank(link, waits, monkeypatch, caplog):
    origins(0)
    probe_often(monkeypatch)
    monkeypatch.setattr(backend, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(backend.Clients, "drop", lambda self: None)  # Redis's greeting would be slow too
    link.delay = 0.4
    waits.clear()
    numbered(1).compile(89)
    assert 1 <= sum(waits) <= 3
    waits.clear()
    wait_until(lambda: len(waits) >= 2)  # probes, which get their answer
    assert numbered(2).compile(89).origin == "compiled"
    assert not any(waits)
    assert len(caplog.messages) == 1
    key = Key.parse(numbered(0).compile(89).key)
    assert remote().patient().get(key, True)
    link.delay = 0
    wait_until(lambda: remote().lock(KEY))


@only("redis", "s3")
def test_a_transfer_that_makes_progress_is_not_cut_off(link, monkeypatch):
    upload(remote(), [entry := made_up(1, padding=300_000)])
    monkeypatch.setattr(backend, "TIMEOUT_SECONDS", 1.5)
    link.bytes_per_second = 150_000
    assert remote().get(entry.key, True) == entry.pack()


@only("redis", "s3")
def test_nor_is_an_upload(link, monkeypatch):
    monkeypatch.setattr(backend, "TIMEOUT_SECONDS", 1)
    link.bytes_per_second = 150_000
    upload(remote(), [made_up(1, padding=300_000)])
    assert jitcache.stats()["write_errors"] == 0


def test_threads_share_one_client(server, monkeypatch):
    made, connect = [], type(remote()._backend)._connect
    monkeypatch.setattr(type(remote()._backend), "_connect", lambda *given: made.append(1) or connect(*given))
    tier, barrier = open_remote(server.url).patient(), threading.Barrier(16)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda _: (barrier.wait(), tier.get(KEY, True))[1], range(16))) == [None] * 16
    assert made == [1]


@only("redis")
def test_a_time_when_no_thread_can_start_leaves_no_trace(link, monkeypatch):
    def refuse(thread):
        if thread.name.startswith("jitcache"):
            raise RuntimeError("can't start new thread")
        start(thread)

    probe_often(monkeypatch)
    upload(remote(), [entry := made_up(1)])
    store, start = stores.current(), threading.Thread.start
    with monkeypatch.context() as starved:
        starved.setattr(threading.Thread, "start", refuse)
        assert store.read(remote(), entry.key) == entry
        link.is_up = False
        assert store.read(remote(), entry.key) is None
        link.is_up = True
    wait_until(lambda: store.read(remote(), entry.key))


def test_all_that_was_built_during_an_outage_is_uploaded_after_it(server, link, monkeypatch, caplog):
    probe_often(monkeypatch)
    link.is_up, count = False, 300 if server.url.startswith("redis:") else 20
    for entry in map(made_up, range(count)):
        remote().put(entry.key, entry.pack())
    finish_uploads()
    assert (jitcache.stats()["write_errors"], len(caplog.messages)) == (count, 1)
    link.is_up = True
    wait_until(lambda: len(server.names()) == count)


@only("redis", "tls", "cluster")
def test_a_full_server_still_serves_and_gets_its_uploads_later(server, tmp_path, monkeypatch, caplog):
    probe_often(monkeypatch)
    origins(1)
    server.refuse_writes(True)
    try:
        jitcache.configure(dir=tmp_path / "other")
        assert origins(2, 1) == ["compiled", "remote"]
        assert ["it is full" in each for each in caplog.messages] == [True]
    finally:
        server.refuse_writes(False)
    wait_until(lambda: sum("lock" not in name for name in server.names()) == 2)


def test_a_hit_fills_the_farther_tiers_that_lack_it_unless_it_is_frozen(server, tmp_path):
    jitcache.configure(local_dir=tmp_path / "local", remote="")
    origins(1)
    jitcache.configure(remote=None, dir=tmp_path / "new", on_miss="error")
    assert (origins(1), server.names(), entry_files(tmp_path / "new")) == (["local"], [], [])
    jitcache.freeze("compile")
    assert (origins(1), len(server.names()), len(entry_files(tmp_path / "new"))) == (["local"], 1, 1)
    server.damage(*server.names())  # which shows that an entry that is there is not sent again
    key = Key.parse(numbered(1).compile(89).key)
    assert (origins(1), remote().get(key, False)) == (["local"], b"torn")


def test_ranks_that_wait_poll_only_the_lease_and_less_and_less_often(link, monkeypatch):
    """Two ranks of one node wait, one for the lease and one for that rank's lock file."""
    monkeypatch.setattr(backend, "LEASE_SECONDS", 600)  # so that the holder is silent
    monkeypatch.setattr(RemoteLock, "poll_seconds", 0.4)
    entry, holder = made_up(1), remote()
    query = Query((entry.key.request,), entry.key.toolchain, bool, entry.key.kind)
    lock = holder.lock(entry.key)
    assert lock.try_acquire()

    def wait():
        store = Store([stores.shared(), open_remote(os.environ["JITCACHE_REMOTE"])], bool)
        return store.find_or_build(query, entry.key, "it", 60, pytest.fail).entry

    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(wait) for _ in range(2)]
        wait_until(lambda: jitcache.stats()["lock_waits"] == 2)
        link.sent.clear()
        wait_until(lambda: len(link.sent) >= 12)
        sent = link.sent[8:12]
        holder.put(entry.key, entry.pack())
        lock.release()
        assert [each.result() for each in waiters] == [entry] * 2
    assert sent[-1] - sent[0] > 0.6


def test_the_commands_go_through_the_remote_a_page_at_a_time(server, tmp_path, monkeypatch, capsys):
    def run(*words, status=0):
        with pytest.raises(SystemExit) as caught:
            commands.main([*map(str, words), "--remote"])
        assert caught.value.code == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    monkeypatch.setattr(backend, "PAGE", 4)
    entries = list(map(made_up, range(10, 30)))
    upload(remote(), entries)
    kernel = numbered(1).compile(90).key
    finish_uploads()
    jitcache.configure(dir=tmp_path / "empty")

    assert sorted(each["key"] for each in run("list", "--json")["entries"]) == sorted(
        [kernel, *(str(e.key) for e in entries)]
    )
    assert kernel[:12] in (listing := run("list")) and "21 entries in" in listing
    stats = run("stats", "--json")
    assert (stats["entries"], stats["kinds"], stats["targets"]) == (
        21,
        {"kernel": 1, "tuning": 20},
        {"sm_89": 20, "sm_90": 1},
    )
    assert stats["bytes"] > sum(len(entry.pack()) for entry in entries)
    assert "21 entries" in run("stats")
    assert run("export", tmp_path / "bundle", "--arch=L4", "--json")["entries"] == 20
    assert not entry_files(tmp_path / "empty")
    assert cli_json("import", tmp_path / "bundle", JITCACHE_REMOTE="")["entries"] == 20

    whole = run("prune", "--older-than=1d", "--json")
    assert (whole["removed"], whole["entries"]) == ([], 21)
    assert run("prune", "--max-size=0", "--dry-run", "--json")["removed"] and len(server.names()) == 21
    report = run("prune", "--max-size", whole["bytes"] - 1000, "--json")
    assert 1 <= len(report["removed"]) <= 5 and len(server.names()) == 21 - len(report["removed"]) == report["entries"]
    assert "leaving 0 (0 B)" in run("prune", "--max-size=0") and not server.names()


@only("redis", "s3")
def test_prune_takes_the_oldest_first(server):
    upload(remote(), [old := made_up(1)])
    time.sleep(4.2)  # Redis rounds each age by up to a second, and prune allows one more for that
    upload(remote(), [new := made_up(2)])
    size = sum(each.size for each in remote().inventory(KINDS))
    for flags in (["--dry-run"], []):  # the first must not count as a use
        (removed,) = cli_json("prune", "--remote", "--max-size", size - 1, *flags)["removed"]
        assert removed.startswith(old.key.request)
    assert list(remote().scan(KINDS)) == [new.key]


@pytest.mark.parametrize("drift", [-1, 0, 1])
def test_prune_takes_no_more_than_the_excess_when_ages_are_a_second_off(drift):
    inventory = iter([backend.Stored(KEY, 100, 50 + drift)] * 10)
    assert len(list(prune._oldest(inventory, Counter({50: 1000}), max_size=750, cutoff=0))) == 3


@only("redis")
def test_an_export_fails_if_the_remote_is_lost_halfway(link, tmp_path, monkeypatch, capsys):
    upload(remote(), list(map(made_up, range(3))))
    monkeypatch.setattr(backend, "OUTAGE_SECONDS", 0)
    link.loses = lambda data: b"HGET" in data and setattr(link, "is_up", False)
    with pytest.raises(SystemExit, match="1"):
        commands.main(["export", str(tmp_path / "bundle"), "--remote"])
    assert "error: cannot read the cache at redis://" in capsys.readouterr().err
    assert not (tmp_path / "bundle").exists()


def test_the_commands_say_that_they_need_a_remote():
    assert "--remote needs JITCACHE_REMOTE" in cli("prune", "--remote", status=2).stderr


@pytest.mark.parametrize(
    ("server", "child"), [("redis", False), ("s3", True), ("tls", False), ("cluster", True)], indirect=["server"]
)
def test_a_slow_upload_holds_up_the_exit_but_not_the_caller(server, link, child):
    code = f"""
        import multiprocessing
        def work(): print({COMPILE}.origin, flush=True)
        multiprocessing.get_context("fork").Process(target=work).start() if {child} else work()
    """
    link.holds = is_an_entry
    with start_python(code) as process:
        assert process.stdout.readline() == "compiled\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        assert ["lock" in name for name in server.names()] == [True]  # other nodes go on waiting
        link.mend()
        finish(process)
    assert ["lock" in name for name in server.names()] == [False]


def test_an_upload_that_never_ends_does_not_keep_the_process(server, link):
    link.loses = is_an_entry
    assert python(f"from jitcache.cache.remote import uploads; uploads.EXIT_SECONDS = 0.2; {COMPILE}; print(1)") == 1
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
@only("redis", "s3")
def test_a_remote_that_is_down_slow_or_wrong_costs_one_wait_and_one_warning(server, waits, caplog, monkeypatch, reply):
    monkeypatch.setattr(backend, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(circuit_breaker, "PROBE_SECONDS", 60)
    with impostor(reply) as (port, _):
        use(monkeypatch, server.at_port(port if reply else free_port()))
        assert [numbered(number).compile(89).origin for number in range(3)] == ["compiled"] * 3
    finish_uploads()
    assert sum(waits) == 1
    (message,) = caplog.messages
    assert PASSWORD[:3] not in message
    assert reply or "cannot be reached" in message or "did not answer" in message


def test_no_secret_reaches_a_log_or_a_report(server):
    wrong = {name: value.replace(PASSWORD, PASSWORD + "x") for name, value in server.variables.items()}
    warmup = f"from jitcache import cli; from jitcache.cache.remote import backend; backend.OUTAGE_SECONDS = 0; cli.main({WARMUP})"
    for finished in (cli("stats", "--json", **wrong), finish(start_python(warmup, JITCACHE_LOG="debug", **wrong), 1)):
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


@only("redis", "s3")
def test_a_missing_client_names_its_package(server):
    code = f"sys.modules['redis'] = sys.modules['botocore'] = None; {COMPILE}"
    assert f"pip install {'botocore' if 's3:' in server.url else 'redis'}" in finish(start_python(code)).stderr


@only("redis", "s3")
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
