import pytest
from support import cli_json, numbered, origins, python
from support.servers import PASSWORD

import jitcache
from jitcache.cache.entry import Key

COMPILE = 'print(json.dumps(jitcache.from_source("__global__ void k(int* out) { *out = 1; }").compile(89).origin))'

pytestmark = pytest.mark.parametrize("server", ["s3"], indirect=True)


def test_the_layout(server):
    origins(1)
    request, toolchain, _ = Key.parse(numbered(1).compile(89).key)
    assert server.names() == [f"team/cache/jitcache-v1/{request}/{toolchain}.entry"]


@pytest.mark.parametrize("prefix", ["", "/", "/équipe a/100%/"])
def test_any_prefix_is_written_and_listed(server, tmp_path, prefix):
    jitcache.configure(remote=f"s3://kernels{prefix}")
    origins(1)
    jitcache.configure(dir=tmp_path / "pod", on_miss="error", nvrtc=tmp_path)  # so that any toolchain's will do
    assert origins(1) == ["remote"]


def test_a_missing_bucket_is_named(server, caplog):
    jitcache.configure(remote="s3://kernel")
    assert origins(1) == ["compiled"]
    assert ["NoSuchBucket" in each for each in caplog.messages] == [True]


def test_keys_may_come_from_a_profile(server, write, tmp_path, monkeypatch):
    origins(1)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    keys = write("credentials", f"[team]\naws_access_key_id = builder\naws_secret_access_key = {PASSWORD}\n")
    variables = {"AWS_PROFILE": "team", "AWS_SHARED_CREDENTIALS_FILE": keys, "JITCACHE_DIR": tmp_path / "pod"}
    assert python(COMPILE, **variables) == "remote"


def test_prune_removes_the_lease_of_a_killed_holder(server):
    python(f"""
        from jitcache.cache.entry import Key
        from jitcache.cache.remote import open_remote
        print(int(open_remote({server.url!r}).lock(Key("1" * 64, "2" * 64)).try_acquire()))
    """)
    assert (len(server.names()), cli_json("prune")["litter"], server.names()) == (1, 1, [])
