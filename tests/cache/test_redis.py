import contextlib
import subprocess

import pytest
from support import cli, cli_json, origins, wait_until
from support.servers import PASSWORD, Redis, Server, free_port
from support.system import need

import jitcache


@pytest.fixture(autouse=True)
def no_local_tier():
    need("redis-server")
    jitcache.configure(local_dir="off")


def test_entries_do_not_expire_nor_do_the_first_releases_once_they_are_used(redis, tmp_path):
    jitcache.configure(remote=redis.url)
    origins(1)
    (name,) = redis.names()
    assert redis.client.ttl(name) == -1
    redis.client.expire(name, 1000)
    jitcache.configure(dir=tmp_path / "reader", remote=redis.read_only()["JITCACHE_REMOTE"])
    assert origins(1) == ["remote"]
    jitcache.configure(dir=tmp_path / "writer", remote=redis.url)
    assert (origins(1), redis.client.ttl(name)) == (["remote"], -1)


def test_a_full_server_still_serves(redis, tmp_path, caplog):
    jitcache.configure(remote=redis.url)
    origins(1)
    redis.client.config_set("maxmemory", 1)
    jitcache.configure(dir=tmp_path / "other")
    assert origins(2, 1) == ["compiled", "remote"]
    assert len(caplog.messages) == 1


def test_a_password_in_the_query_is_used_and_not_shown(redis):
    finished = cli("stats", JITCACHE_REMOTE=f"redis://127.0.0.1:{redis.port}?password={PASSWORD}")
    assert "reachable" in finished.stdout and PASSWORD not in finished.stdout


def test_a_cluster_serves_from_all_its_nodes(tmp_path, caplog):
    with contextlib.ExitStack() as stack:
        buses = [free_port(), free_port()]
        options = [("--cluster-enabled", "yes", "--cluster-port", str(bus)) for bus in buses]
        nodes = [stack.enter_context(Redis(tmp_path / f"redis{n}", *options[n])) for n in range(2)]
        for half, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192 * half, 8192 * half + 8191)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        wait_until(lambda: all(b"state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
        for folder, origin in (("a", "compiled"), ("b", "remote")):
            jitcache.configure(remote=nodes[0].url, dir=tmp_path / folder)
            assert origins(*range(12)) == [origin] * 12
        assert all(node.names() for node in nodes)
        assert not caplog.messages


def test_a_sentinel_is_recognised(tmp_path, write):
    port = free_port()
    configuration = write("sentinel.conf", f"port {port}\nbind 127.0.0.1\n")
    with Server(tmp_path, port, ["/usr/bin/env", "redis-server", str(configuration), "--sentinel"], None):
        assert (
            "Redis Sentinel" in cli_json("stats", JITCACHE_REMOTE=f"redis://127.0.0.1:{port}")["tiers"][-1]["problem"]
        )


def test_tls_names_a_certificate_that_is_not_accepted_and_works_with_its_authority(tmp_path, caplog):
    need("openssl")
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    subject = ["-subj", "/CN=cache", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *subject], check=True, capture_output=True)
    files = ["--tls-cert-file", str(certificate), "--tls-key-file", str(key), "--tls-auth-clients", "no"]
    with Redis(tmp_path / "redis", "--tls-port", str(port), *files) as redis:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
        for remote in (url, f"{url}?ssl_ca_certs={certificate}"):
            jitcache.configure(remote=remote, dir=tmp_path / str(len(remote)))
            origins(1)
        assert ["certificate is not accepted (self-signed" in each for each in caplog.messages] == [True]
        assert len(redis.names()) == 1
