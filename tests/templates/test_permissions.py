"""No file that holds a source's text is more readable than the source."""

import os
import stat

import pytest
from support import FILL, as_a_new_process, cli, entry_files, finish_uploads
from support.system import need

import jitcache
from jitcache.artifacts import recording
from jitcache.templates import finder
from jitcache.templates.template import Template

TEXT = '#include "own.h"\n' + FILL


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.fixture
def header(write):
    (path := write("own.h", "// confidential")).chmod(0o600)
    return path


def access(path):
    return stat.S_IMODE(path.stat().st_mode), path.stat().st_gid


@pytest.mark.parametrize(
    ("main", "included", "expected"),
    [
        ((0o644, 0), (0o644, 777), (0o644, 0)),
        ((0o644, 0), (0o600, 0), (0o600, 0)),
        ((0o600, 0), (0o644, 0), (0o600, 0)),
        ((0o644, 0), (0o660, 777), (0o640, 777)),
        ((0o640, 778), (0o640, 777), (0o600, 0)),
    ],
)
def test_an_entry_is_for_those_who_may_read_all_its_files(write, header, cache, main, included, expected):
    need(root=True)
    for path, (mode, group) in ((template := write("k.cu", TEXT), main), (header, included)):
        os.chown(path, -1, group)
        path.chmod(mode)
    jitcache.get(template).compile(89)
    assert list(map(access, entry_files(cache))) == [expected]


def test_a_header_that_only_a_define_names_counts_too(write, header, cache):
    jitcache.get(write("k.cu", "#include OWN\n" + FILL), defines={"OWN": '"own.h"'}).compile(89)
    assert access(entry_files(cache)[0])[0] == 0o600


def test_it_stays_private_through_a_bundle_and_a_remote(write, header, tmp_path, redis):
    kernel = jitcache.get(write("k.cu", TEXT))
    jitcache.configure(remote=redis.url, local_dir="off")
    kernel.compile(89)
    finish_uploads()
    cli("export", tmp_path / "bundle")
    cli("import", tmp_path / "bundle", JITCACHE_DIR=tmp_path / "imported")
    as_a_new_process()
    jitcache.configure(dir=tmp_path / "node")
    assert kernel.compile(89).origin == "remote"
    assert [access(path)[0] for path in (tmp_path / "bundle", *entry_files(tmp_path))] == [0o600] * 4


def test_a_manifest_names_a_private_template_and_copies_it_only_if_it_is_as_private(write, header, tmp_path):
    source = jitcache.get(write("k.cu", TEXT)).source
    for mode in (0o644, 0o600):
        (manifest := write(f"{mode}.toml", "")).chmod(mode)
        recording.note_source(str(manifest), source)
        assert (access(manifest)[0], "confidential" in manifest.read_text()) == (mode, mode == 0o600)
        cli("warmup", "--manifest", manifest, "--arch=89")


def test_a_manifest_that_needs_the_copy_becomes_private_and_so_does_what_it_builds(header, tmp_path, cache):
    manifest = tmp_path / "run.toml"
    recording.note_source(str(manifest), jitcache.from_source(TEXT, include_dirs=[tmp_path]).source)
    cli("warmup", "--manifest", manifest, "--arch=89")
    assert [access(path)[0] for path in (manifest, *entry_files(cache))] == [0o600] * 2


def test_the_built_in_sources_are_public_under_any_umask(write, header, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "builtin_dir", lambda: str(tmp_path))
    assert Template.from_file(str(write("k.cu", TEXT))).unit.readers is None


def test_a_team_shares_and_refreshes_the_entries_of_its_own_sources(users):
    shared, template = users.folder("shared", gid=777, mode=0o770), users.home / "k.cu"
    template.write_text(FILL)
    os.chown(template, 1001, 777)
    template.chmod(0o660)
    code = f"import jitcache; print(jitcache.get('{template}').compile(89).origin)"
    options = {"umask": 0o007, "groups": [777], "JITCACHE_DIR": shared}
    assert [users.run(uid, "-c", code, **options).stdout for uid in (1001, 1002)] == ["compiled\n", "shared\n"]
    assert access(entry_files(shared)[0]) == (0o660, 777)
