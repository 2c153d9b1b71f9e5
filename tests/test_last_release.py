"""Both promises, against the releases themselves: their programs keep working, and what they stored keeps opening."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import numpy as np
import pytest
from support import FILL, ROOT, cli, cli_json, entry_files, finish, last_json, servers, start

import jitcache
from jitcache.aot import replay, warmup
from jitcache.artifacts.manifest import HEADER, format_kernel

FIRST, LAST = "dda678f", "e60cb55"
of_the_last_release = pytest.mark.parametrize("installed", [LAST], indirect=True)
TEMPLATE = """\
// /// kernel
// entry = "twice<T>"
// [params]
// T = ["int", "float"]
// ///
#include <cuda_fp16.h>
#include <stdint.h>
template <typename T> __global__ void twice(T* x) { x[threadIdx.x] *= int32_t{2}; }
"""

# It prints what a program can rely on. Today's output must hold all of the release's.
SURFACE = """
import inspect, json, click, jitcache, jitcache.cli
from jitcache import settings
kernel = jitcache.from_source("__global__ void k(int* x) {}")
callables = {name: getattr(jitcache, name) for name in jitcache.__all__ if name != "ops"}
callables |= {name: getattr(jitcache.ops, name).__wrapped__ for name in jitcache.ops.__all__}
callables |= {"launch": kernel.launch, "compile": kernel.compile, "install": jitcache.compat.install, "on_device": jitcache.emulator.on_device}
found = [f"counter {name}" for name in jitcache.stats()] + [f"setting {name}" for name in settings.Settings._fields]
found += [f"artifact {name}" for name in dir(kernel.compile(89)) if name[0] != "_"]
for name, each in callables.items():
    if isinstance(each, type):
        found += [f"{name} is a {base.__name__}" for base in each.__mro__]
    else:
        found += [f"{name} {index} {p.name} {p.kind} {p.default!r}" for index, p in enumerate(inspect.signature(each).parameters.values())]
(group,) = {each for each in vars(jitcache.cli).values() if isinstance(each, click.Group)}
for name in group.list_commands(None):
    found += [f"{name} {flag} {p.multiple}" for p in group.get_command(None, name).params for flag in p.opts]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def installed(request, tmp_path_factory):
    commit = getattr(request, "param", FIRST)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the git history does not reach {commit}")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(source, filter="data")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    return site


@pytest.fixture
def release(installed):
    """Run the release's Python. -S keeps the checkout out of sight."""

    def run(*arguments, status=0, **variables):
        environment = os.environ | {"PYTHONPATH": f"{installed}:{sysconfig.get_path('purelib')}"}
        environment |= {name: str(value) for name, value in variables.items()}
        finished = subprocess.run(
            [sys.executable, "-S", *map(str, arguments)], env=environment, capture_output=True, text=True
        )
        assert finished.returncode == status, finished.stderr
        return finished.stdout

    assert str(installed) in run("-c", "import jitcache; print(jitcache.__file__)")
    return run


def fields(value, path=""):
    """The path of each field in JSON. The keys of a table of names are data."""
    if isinstance(value, list):
        return {each for item in value for each in fields(item, path)}
    if not isinstance(value, dict) or path.endswith(("params", "source", "kernels")):
        return {path}
    return {each for name, item in value.items() for each in fields(item, f"{path}.{name}")}


@of_the_last_release
def test_every_function_argument_flag_and_setting_is_still_there(release):
    today = subprocess.run([sys.executable, "-c", SURFACE], capture_output=True, check=True).stdout
    released = json.loads(release("-c", SURFACE))
    assert len(released) > 200
    in_the_changelog = [
        "pointer 1 check_dtype KEYWORD_ONLY False",
        "quantized_weight 1 tensors VAR_KEYWORD <class 'inspect._empty'>",
    ]
    assert sorted(set(released) - set(json.loads(today))) == in_the_changelog


def test_every_json_field_is_still_there_and_a_manifest_with_any_released_label_builds(release, write):
    path = write("twice.cu", TEMPLATE)
    commands = [
        ("warmup", path, "--arch", "89"),
        ("list",),
        ("show", "twice"),
        ("stats",),
        ("verify",),
        ("prune", "--dry-run"),
    ]
    for command in [*commands, ("selftest", "silu_and_mul"), ("list", "--arch", "61,89,90")]:
        old, new = json.loads(release("-m", "jitcache", *command, "--json")), cli_json(*command)
        assert fields(old) <= fields(new), command
    for row in old["choices"]:
        if not (row["passed_over"] or "").startswith("needs"):
            table = {"operator": row["operator"], "variant": row["variant"], **row["settings"]}
            stored = write("m.toml", HEADER + format_kernel(table))
            assert warmup.plan(replay.selections(stored), warmup.destinations(row["target"])), row


def test_users_kernels_hit_from_each_place_that_the_release_stored_them(
    release, write, tmp_path, cache, redis, emulator
):
    path, manifest, bundle, local = (
        write("twice.cu", TEMPLATE),
        tmp_path / "m.toml",
        tmp_path / "b.bundle",
        tmp_path / "local",
    )
    code = f"import jitcache, pickle; k = jitcache.get({str(path)!r}); k.compile(89); print(pickle.dumps(k).hex())"
    pickled = release("-c", code, JITCACHE_RECORD=manifest, JITCACHE_REMOTE=redis.url, JITCACHE_LOCAL_DIR=local)
    release("-m", "jitcache", "export", bundle)
    shutil.move(cache, stored := tmp_path / "stored")
    cli("import", bundle, JITCACHE_DIR=tmp_path / "imported")
    places = [
        ("DIR", stored),
        ("DIR", tmp_path / "imported"),
        ("PREBUILT", stored),
        ("LOCAL_DIR", local),
        ("REMOTE", redis.url),
    ]
    for number, (name, place) in enumerate(places):
        variables = {
            "JITCACHE_DIR": tmp_path / f"empty{number}",
            "JITCACHE_LOCAL_DIR": "off",
            f"JITCACHE_{name}": place,
        }
        report = cli_json("warmup", "--manifest", manifest, "--arch", "89", **variables)
        assert (report["compiled"], report["cached"]) == (0, 1), name
    jitcache.configure(dir=stored, on_miss="error")
    x = np.arange(3, dtype=np.int32)
    pickle.loads(bytes.fromhex(pickled))[1, 3](x)
    assert x.tolist() == [0, 2, 4]


def test_a_frozen_miss_names_the_upgrade_which_builds_each_successor_and_harms_nothing(release, write, emulator):
    release("-m", "jitcache", "warmup", write("twice.cu", TEMPLATE), "--set", "T=int", "--arch", "89")
    release("-m", "jitcache", "warmup", "rmsnorm", "--set", "dtype=float16", "--arch", "9.0a")
    wanted = ("--set", "dtype=float16", "--set", "head_size=64", "--set", "fp8=true", "--arch", "89")
    release("-m", "jitcache", "warmup", *wanted)
    jitcache.freeze()
    x = np.ones((2, 64), np.float16)
    with pytest.raises(jitcache.NotWarmedError, match=r"(?s)earlier release.*jitcache warmup --upgrade"):
        jitcache.ops.rmsnorm(x, x[0])
    with pytest.raises(jitcache.NotWarmedError, match="JITCACHE_RECORD"):  # this one was never warmed
        jitcache.ops.rmsnorm(x.astype("f4"), x[0].astype("f4"))
    assert (
        "--upgrade"
        in cli(
            "warmup",
            "fused_experts",
            "--set",
            "dtype=float16",
            "--set",
            "fp8=true",
            "--arch",
            "89",
            "--check",
            status=1,
        ).stderr
    )

    assert [each["target"] for each in cli_json("warmup", "--upgrade", "--arch", "H100")["artifacts"]] == ["sm_90a"] * 2
    upgraded = cli_json("warmup", "--upgrade")["artifacts"]
    assert cli_json("warmup", "--upgrade")["compiled"] == 0
    released = json.loads(release("-m", "jitcache", "list", "--json"))["operators"]
    assert len(upgraded) == cli_json("warmup", *released, *wanted, "--check")["cached"] + 2
    assert jitcache.ops.rmsnorm(x, x[0]).tolist() == x.tolist()
    # Nodes that are not yet upgraded share the cache.
    release("-m", "jitcache", "warmup", *wanted, "--check")
    assert json.loads(release("-m", "jitcache", "verify", "--json"))["damaged"] == []


def test_one_tiled_kernel_in_a_released_bundle_upgrades_to_all_that_its_manifest_needs(release, tmp_path, emulator):
    manifest, bundle = tmp_path / "m.toml", tmp_path / "b.bundle"
    code = """if True:
        import jitcache, numpy as np
        q, ends = np.ones((40, 1, 40), np.float16), np.int32([0, 40])
        jitcache.ops.flash_attn_varlen_func(q, q, q, 40, ends, 40, ends)
    """
    old = {"JITCACHE_DIR": tmp_path / "old", "JITCACHE_LOCAL_DIR": "off"}
    release("-c", code, JITCACHE_RECORD=manifest, JITCACHE_EMULATE=89, **old)
    release("-m", "jitcache", "export", bundle, **old)
    cli("import", bundle)
    check = ("warmup", "--manifest", manifest, "--arch", "89", "--check")
    assert "warmup --upgrade" in cli(*check, status=1).stderr
    assert cli_json("warmup", "--upgrade")["compiled"] == cli_json(*check)["cached"] > 1
    jitcache.freeze()
    exec(code)


def test_kernels_that_are_only_in_redis_are_upgraded_too(release, redis, tmp_path):
    wanted = ("warmup", "silu_and_mul", "--set", "dtype=bfloat16", "--arch", "89")
    release(
        "-m", "jitcache", *wanted, JITCACHE_REMOTE=redis.url, JITCACHE_DIR=tmp_path / "old", JITCACHE_LOCAL_DIR="off"
    )

    def node(name):
        return {"JITCACHE_REMOTE": redis.url, "JITCACHE_DIR": tmp_path / name, "JITCACHE_LOCAL_DIR": "off"}

    assert "warmup --upgrade" in cli(*wanted, "--check", status=1, **node("before")).stderr
    assert cli_json("warmup", "--upgrade", **node("builder"))["compiled"] == 2
    cli(*wanted, "--check", **node("after"))


def test_the_releases_repair_and_prune_leave_the_new_kinds_alone(release, emulator, cache, tmp_path):
    jitcache.configure(local_dir=tmp_path / "local")
    module = jitcache.module(source="__global__ void a() {}\n__global__ void b() {}")
    jitcache.autotune({"name": ["a", "b"]})(lambda name: module[name][1, 1]())()
    before = entry_files(cache)
    assert len(before) == 2
    local = {"JITCACHE_LOCAL_DIR": tmp_path / "local"}
    assert json.loads(release("-m", "jitcache", "verify", "--repair", "--json", **local))["damaged"] == []
    release("-m", "jitcache", "prune", "--max-size", "1KiB", **local)
    assert entry_files(cache) == before
    assert cli_json("verify", **local) == {"checked": 4, "damaged": []}


def test_the_release_hits_verifies_and_exports_signed_entries(release, write, tmp_path):
    private, public = servers.write_keys(tmp_path)
    command = ("warmup", write("k.cu", FILL), "--arch", "89")
    cli(*command, JITCACHE_SIGNING_KEY=private)
    for arguments in ((*command, "--check"), ("verify",), ("export", tmp_path / "b.bundle")):
        release("-m", "jitcache", *arguments)
    cli("import", tmp_path / "b.bundle", JITCACHE_TRUSTED_KEYS=public, JITCACHE_DIR=tmp_path / "node")


EVERY_KIND = """
import json, jitcache, numpy as np
module = jitcache.module(source="__device__ int step; __global__ void add(int2* x) { x->y += step; }")
module.write("step", 3)

@jitcache.autotune({"name": ["add"], "block": [1]}, restore=["x"])
def add(x, *, name, block):
    module[name][1, block](x)

add(x := np.zeros(2, np.int32))
print(json.dumps([x.tolist(), jitcache.stats()["compiles"], jitcache.stats()["tunings"], jitcache.stats()["remote_hits"]]))
"""


@of_the_last_release
def test_signed_modules_and_tunings_in_the_last_releases_bucket_serve_a_frozen_node(release, s3, write, tmp_path):
    (private, public), program = servers.write_keys(tmp_path), write("program.py", EVERY_KIND)
    shared = s3.variables | {"JITCACHE_EMULATE": 89, "JITCACHE_LOCAL_DIR": "off"}
    stored = release(program, **shared, JITCACHE_SIGNING_KEY=private, JITCACHE_DIR=tmp_path / "builder")
    assert json.loads(stored) == [[0, 3], 1, 1, 0]
    served = finish(start(program, **shared, JITCACHE_TRUSTED_KEYS=public, JITCACHE_ON_MISS="error"))
    assert (last_json(served), served.stderr) == ([[0, 3], 0, 0, 2], "")


@of_the_last_release
def test_a_triton_kernel_that_the_last_release_stored_serves_a_frozen_node(release, write):
    code = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r}); import triton_kernels as k; print(k.fingerprint())"
    program, manager = write("program.py", code), {"TRITON_CACHE_MANAGER": "jitcache.compat.triton:CacheManager"}
    stored = release(program, **manager)
    assert finish(start(program, **manager, JITCACHE_ON_MISS="error")).stdout == stored
