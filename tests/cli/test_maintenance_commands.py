import os

import pytest
from click.testing import CliRunner
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import cli, cli_json, entry_files, numbered, origins
from support.mutations import mutated

import jitcache
from jitcache.artifacts.artifact import entry_of
from jitcache.cache import bundle
from jitcache.cli import main


@pytest.fixture
def exported(tmp_path):
    origins(1, 2)
    cli("export", tmp_path / "a bundle")
    return tmp_path / "a bundle"


def test_stats_counts_what_is_stored(cache):
    origins(1, 2)
    report = cli_json("stats", JITCACHE_MAX_SIZE="2 GiB")
    assert (report["entries"], report["max_bytes"], report["targets"]) == (2, 2 << 30, {"sm_89": 2})
    assert report["bytes"] == sum(path.stat().st_size for path in entry_files(cache))
    assert f"{cache}  2 entries" in cli("stats").stdout


def test_commands_that_only_look_create_nothing(cache):
    for command in ("stats", "list", "verify", "prune"):
        cli(command)
    assert not cache.exists()


def test_verify_finds_damage_and_repair_removes_only_that(cache):
    origins(1, 2)
    spoiled, sound = entry_files(cache)
    os.truncate(spoiled, 100)
    assert "2 entries checked, 1 damaged" in cli("verify", status=1).stdout
    assert cli_json("verify", "--repair")["damaged"][0]["key"] == spoiled.stem
    assert entry_files(cache) == [sound]


def test_verify_reports_but_never_repairs_a_prebuilt_directory(cache, tmp_path):
    origins(1)
    os.truncate(entry_files(cache)[0], 100)
    cli("verify", "--repair", status=1, JITCACHE_DIR=tmp_path / "other", JITCACHE_PREBUILT=cache)
    assert len(entry_files(cache)) == 1


def test_an_import_serves_and_can_be_repeated(exported, tmp_path):
    for _ in range(2):
        assert "Imported 2 entries" in cli("import", exported, JITCACHE_DIR=tmp_path / "new").stdout
    jitcache.configure(dir=tmp_path / "new")
    assert origins(1, 2) == ["shared"] * 2


def test_export_replaces_a_bundle_but_no_other_file_and_not_with_nothing(exported, write, tmp_path):
    before = exported.read_bytes()
    cli("export", exported)
    assert "nothing to export" in cli("export", exported, status=1, JITCACHE_DIR=tmp_path / "empty").stderr
    assert exported.read_bytes() == before
    assert "left alone" in cli("export", notes := write("notes", "mine"), status=2).stderr
    assert notes.read_text() == "mine"


@settings(max_examples=150)
@given(st.data())
def test_no_mutation_of_a_bundle_is_imported_in_any_part(exported, write, tmp_path, data):
    content = data.draw(mutated(exported.read_bytes()))
    assume(content != exported.read_bytes())
    result = CliRunner().invoke(
        main, ["import", str(write("mutant", content))], env={"JITCACHE_DIR": str(tmp_path / "new")}
    )
    assert (result.exit_code, result.stderr[:20]) == (1, "error: cannot import")
    assert not (tmp_path / "new").exists()


def test_a_cubin_filed_under_another_kernels_key_is_refused(tmp_path):
    right, other = (entry_of(numbered(1).compile(sm)) for sm in (89, 120))
    for forged in (other._replace(key=right.key), right._replace(blobs=(other.blobs[0], *right.blobs[1:]))):
        bundle.write(str(tmp_path / "forged"), [forged.pack()])
        assert "is not that of its" in cli("import", tmp_path / "forged", status=1).stderr


def test_a_bundle_past_a_limit_is_refused_quickly(exported, tmp_path):
    assert "Raise JITCACHE_MAX_SIZE" in cli("import", exported, status=1, JITCACHE_MAX_SIZE="2KB").stderr
    os.truncate(exported, bundle.MAX_BYTES + 1)
    assert "limit of 64 GiB" in cli("import", exported, status=1).stderr
    exported.unlink()
