"""What a library of kernels needs: templates in a package, caches of its own, and every kind in every command."""

import numpy as np
import pytest
from support import FILL, SCALE, as_a_new_process, cli, cli_json, entry_files, numbered, python

import jitcache

PAIR = """
__device__ int total;
__global__ void add(int n) { total += n; }
__global__ void report(int* out) { *out = total; }
"""


@pytest.fixture
def package(write, tmp_path, monkeypatch):
    write("site/mylib/__init__.py", "raise ImportError('finding a template must not import its package')")
    write("site/mylib/kernels/scale.cu", SCALE)
    write("site/mylib/kernels/more/pair.cu", PAIR)
    write("site/mylib/kernels/helpers.cu", "__device__ int twice(int x) { return 2 * x; }")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    return tmp_path / "site/mylib"


def test_a_template_in_a_package_has_the_key_of_its_file(package):
    by_package, by_path = jitcache.get("mylib:kernels/scale.cu"), jitcache.get(package / "kernels/scale.cu")
    assert by_package.compile(89).key == by_path.compile(89).key


@pytest.mark.parametrize(("name", "words"), [("mylob:scale.cu", "mylob"), ("mylib:scale.cu", "mylib/scale.cu")])
def test_a_missing_package_or_file_is_named(package, name, words):
    with pytest.raises(jitcache.TemplateError, match=words):
        jitcache.get(name)


def test_a_directory_is_warmed_as_its_files_will_be_used(package, emulator):
    warmed = cli("warmup", "mylib:kernels", "--arch", "89")
    assert "passed over" in warmed.stderr and "helpers.cu" in warmed.stderr
    jitcache.freeze()
    assert jitcache.get("mylib:kernels/scale.cu", T="int").compile().origin == "shared"
    assert jitcache.module("mylib:kernels/more/pair.cu").compile().origin == "shared"


def test_kernels_modules_and_lists_of_entries_are_warmed_and_loaded(emulator, write):
    path = write("pair.cu", PAIR)
    built = jitcache.warmup(jitcache.from_source(FILL), jitcache.module(path)) + jitcache.warmup(
        path, entry=["add", "report"]
    )
    assert len({each.key for each in built}) == jitcache.stats()["loads"] == 4
    jitcache.freeze()
    jitcache.module(path)["add"][1, 1](1)
    jitcache.get(path, entry="add").attributes()
    assert jitcache.stats()["loads"] == 4


def test_two_libraries_prebuilt_caches_and_the_users_all_serve(tmp_path, cache):
    for number in range(3):
        jitcache.configure(dir=tmp_path / str(number))
        numbered(number).compile(89)
    jitcache.configure(dir=cache, on_miss="error")
    jitcache.add_prebuilt(tmp_path / "0")
    jitcache.configure(prebuilt=tmp_path / "1")
    jitcache.add_prebuilt(str(tmp_path / "2"))
    assert [numbered(number).compile(89).origin for number in range(3)] == ["prebuilt"] * 3


def test_a_recorded_module_is_replayed_after_its_package_has_moved(package, tmp_path):
    program = """
        module = jitcache.module("mylib:kernels/more/pair.cu")
        module["add"][1, 1](3)
        print(int(module.read("total")))
    """
    manifest = tmp_path / "kernels.toml"
    python(program, JITCACHE_EMULATE=61, JITCACHE_RECORD=manifest)
    moved = {"PYTHONPATH": package.parent.rename(tmp_path / "moved")}
    cli("warmup", "--manifest", manifest, "--arch", "90", "--check", status=1, **moved)
    assert "copy" not in cli("warmup", "--manifest", manifest, "--arch", "90", **moved).stderr
    assert python(program, JITCACHE_EMULATE=90, JITCACHE_ON_MISS="error", **moved) == 3


def test_a_frozen_miss_of_a_module_says_how_the_nearest_differs(write):
    path = write("pair.cu", PAIR)
    jitcache.module(path).compile(89)
    jitcache.freeze()
    with pytest.raises(jitcache.NotWarmedError, match=r"(?s)the module pair.*sm_89"):
        jitcache.module(path).compile(90)


@pytest.fixture
def every_kind(emulator, write):
    module = jitcache.module(write("pair.cu", PAIR))
    module.compile()

    @jitcache.autotune({"block": [1, 2]})
    def fill(out, *, block):
        jitcache.from_source(FILL)[2 // block, block](out, 1)

    fill(np.zeros(2, "i4"))
    as_a_new_process()


def kinds(**variables):
    return sorted(each["kind"] for each in cli_json("list", **variables)["entries"])


def test_every_kind_is_listed_shown_counted_and_exported(every_kind, tmp_path):
    assert kinds() == ["kernel", "module", "tuning"]
    assert cli_json("stats")["kinds"] == {"kernel": 1, "module": 1, "tuning": 1}
    shown = cli("show", "pair", "--source").stdout
    assert all(part in shown for part in ("add", "report", "int* out", "total", "total += n"))
    (tuning,) = [each for each in cli_json("list")["entries"] if each["kind"] == "tuning"]
    assert "block=2" in cli("show", tuning["key"][:12], "--ptx", "--source").stdout
    cli("export", tmp_path / "all.bundle")
    cli("import", tmp_path / "all.bundle", JITCACHE_DIR=tmp_path / "other")
    assert kinds(JITCACHE_DIR=tmp_path / "other") == kinds()


def test_every_kind_is_verified_and_pruned(every_kind, cache):
    assert cli_json("verify") == {"checked": 3, "damaged": []}
    for kind in ("module", "tuning"):
        (path,) = entry_files(cache / f"jitcache-{kind}-v1")
        whole = path.read_bytes()
        path.write_bytes(whole[:-1])
        assert len(cli_json("verify", "--repair")["damaged"]) == 1
        assert not path.exists()
        path.write_bytes(whole)
    cli("prune", "--older-than", "0")
    assert entry_files(cache) == []
