"""A kernel is never served from other headers than those that are installed."""

import base64
import hashlib
import os
import sys

import pytest
from support import as_a_new_process, cli, cli_json, pinned_nvrtc

import jitcache
from jitcache.artifacts import keys
from jitcache.compiler import headers, libraries

KERNEL = "#include <{}>\n__global__ void k(int* x) {{ *x = VALUE; }}"
# Each library's wheel, its folder of headers, and the header that the test adds.
CUTLASS = ("nvidia_cutlass", "cutlass_library/source/include", "cute/value.h")
CCCL = ("nvidia_cuda_cccl_cu12", "nvidia/cuda_cccl/include", "cuda/std/value.h")


class Wheel:
    def __init__(self, site, name, folder, header):
        self.site, self.name, self.header = site, name, site / folder / header
        self.text = KERNEL.format(header)

    def install(self, value, version=1):
        for old in self.site.glob(f"{self.name}-*"):
            (old / "RECORD").unlink()
            old.rmdir()
        self.header.parent.mkdir(parents=True, exist_ok=True)
        self.header.write_bytes(data := b"#define VALUE %d" % value)
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        (info := self.site / f"{self.name}-{version}.dist-info").mkdir()
        (info / "RECORD").write_text(f"{self.header.relative_to(self.site)},sha256={digest},{len(data)}\r\n")
        for path in (self.header, info / "RECORD"):
            os.utime(path, (1e9, 1e9))

    def patch(self, value):
        self.header.write_text(f"#define VALUE {value}")

    def run(self):
        """The value that a new process would get, and from where."""
        as_a_new_process()
        for remembered in (libraries._cutlass_in, headers.edits, headers._gather, headers._other_installs):
            remembered.cache_clear()
        artifact = jitcache.from_source(self.text).compile(89)
        return next(value for value in (111, 222) if f", {value};" in artifact.ptx), artifact.origin


@pytest.fixture
def wheel(request, tmp_path, monkeypatch):
    wheel = Wheel(tmp_path / "site", *getattr(request, "param", CUTLASS))
    wheel.install(111)
    monkeypatch.setattr(sys, "path", [str(wheel.site), *sys.path])
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))  # it has no CCCL of its own
    yield wheel
    headers._other_installs.cache_clear()


either_library = pytest.mark.parametrize("wheel", [CUTLASS, CCCL], ids=["CUTLASS", "CCCL"], indirect=True)


@either_library
def test_a_patch_compiles_again_and_undoing_it_does_not(wheel):
    assert wheel.run() == (111, "compiled")
    wheel.patch(222)
    assert [wheel.run(), wheel.run()] == [(222, "compiled"), (222, "shared")]
    wheel.patch(111)
    assert wheel.run() == (111, "shared")


@either_library
def test_a_patch_is_a_miss_when_frozen_and_in_a_prebuilt_directory(wheel, cache, tmp_path):
    wheel.run()
    wheel.patch(222)
    jitcache.freeze()
    with pytest.raises(jitcache.NotWarmedError, match=r"installed headers \((cutlass|edits to nvidia_cuda_cccl):"):
        wheel.run()
    jitcache.configure(on_miss=None, prebuilt=cache, dir=tmp_path / "node")
    assert wheel.run() == (222, "compiled")


@either_library
def test_a_compile_after_a_patch_is_not_stored_under_the_old_headers_key(wheel):
    wheel.run()
    wheel.patch(222)
    wheel.text += "\n"
    jitcache.from_source(wheel.text).compile(89)
    wheel.patch(111)
    assert wheel.run() == (111, "compiled")


@pytest.mark.parametrize("version", [1, 2], ids=["rebuilt", "upgraded"])
def test_check_finds_another_cutlass(wheel, write, version):
    warmup, variables = ("warmup", write("k.cu", wheel.text), "--arch=89"), {"PYTHONPATH": wheel.site}
    cli(*warmup, **variables)
    cli(*warmup, "--check", **variables)
    wheel.install(222, version)
    assert "installed headers (cutlass" in cli(*warmup, "--check", status=1, **variables).stderr


def test_a_frozen_node_may_have_another_nvrtc_and_needs_no_cutlass(wheel, monkeypatch):
    wheel.run()
    jitcache.configure(nvrtc=pinned_nvrtc("13.0"), on_miss="error")
    assert wheel.run() == (111, "shared")
    wheel.patch(222)
    monkeypatch.setattr(libraries, "cutlass_for", lambda unit: None)
    assert wheel.run() == (111, "shared")


@pytest.mark.parametrize("wheel", [CCCL], indirect=True)
def test_a_frozen_node_with_no_cccl_runs_what_a_patched_one_built(wheel, monkeypatch):
    wheel.patch(222)
    wheel.run()
    jitcache.freeze()
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not os.path.isdir(f"{each}/nvidia/cuda_cccl")])
    assert wheel.run() == (222, "shared")


def test_an_entry_keyed_by_the_wheels_version_hits_until_a_patch_and_warmup_renews_it(wheel, write, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(keys, "contents", lambda source, chosen: {"cutlass": "nvidia_cutlass-1.dist-info"})
        earlier_release.setattr("jitcache.compiler.headers.SUPPLIED_VERSION", 1)
        wheel.run()
    jitcache.freeze()
    assert wheel.run() == (111, "shared")
    wheel.patch(222)
    with pytest.raises(jitcache.NotWarmedError):
        wheel.run()
    wheel.patch(111)
    manifest = write("m.toml", f"version = 1\n[[kernel]]\nsource = '''\n{wheel.text}'''")
    variables = {"PYTHONPATH": wheel.site, "JITCACHE_NVRTC": pinned_nvrtc("12.8")}
    assert [cli_json("warmup", "--manifest", manifest, "--arch=89", **variables)["compiled"] for _ in range(2)] == [
        1,
        0,
    ]
