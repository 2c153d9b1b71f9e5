import codecs
import os

import pytest
from support import python, together

import jitcache
from jitcache.aot import replay, warmup
from jitcache.artifacts import manifest, recording
from jitcache.templates import text

START = 'version = 1\n[[kernel]]\noperator = "first"  # café\n'


def note(path, *names):
    for name in names:
        recording.note_operator(str(path), str(name), {})


def names_in(path):
    return [table.get("operator") for table in manifest.read(str(path)).kernels]


def as_another_rank(path, name):
    with path.open("a") as file:
        file.write(manifest.format_kernel({"operator": name}))


def sources_in(path):
    return [job.kernel.source for job in warmup.plan(replay.selections(path), warmup.destinations(89))]


@pytest.fixture
def parsed(monkeypatch):
    """The length of each text that is parsed."""
    lengths, parse = [], manifest.parse
    monkeypatch.setattr(manifest, "parse", lambda content, where: lengths.append(len(content)) or parse(content, where))
    return lengths


def test_a_kernel_costs_the_same_however_many_came_before_from_any_rank(write, parsed):
    path, costs = write("run.toml", START), []
    for number in range(100, 300):
        if number == 200:
            path.write_text("# an edit\n" + path.read_text())
        parsed.clear()
        as_another_rank(path, f"theirs{number}")
        note(path, f"theirs{number}", f"ours{number}")
        costs.append(sum(parsed))
    assert len({*costs[1:100], *costs[101:]}) == 1
    assert len(names_in(path)) == len(set(names_in(path))) == 401


def test_ranks_that_record_at_once_write_each_kernel_once(write):
    path = write("run.toml", START)
    code = f"""
        import random
        from jitcache.artifacts import recording
        for number in random.sample(range(60), 60):
            recording.note_operator({str(path)!r}, str(number), {{}})
        print(0)
    """
    together(3, code)
    assert sorted(names_in(path)) == sorted(["first", *map(str, range(60))])


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda old: old.replace("first", "a longer name"), ["a longer name", "ours", "first"]),
        (lambda old: old.replace("first", "First"), ["First", "ours", "first"]),
        (lambda old: old.replace("first", "f") + '\n[[kernel]]\noperator = "x"', ["f", "ours", "x", "first"]),
        (lambda old: old + 'dtype = "float16"\n', ["first", "ours"]),
        (lambda old: old.replace("first", "x" * (len(old) - len(START) + 5)), ["x" * 35, "ours", "first"]),
        (lambda old: "", ["first"]),
    ],
    ids=["longer", "as long", "shorter and appended", "last table", "longer by one table", "emptied"],
)
def test_an_edit_in_a_run_is_noticed(write, edit, expected):
    note(path := write("run.toml", START), "ours")
    path.write_text(edit(path.read_text()))
    os.utime(path, (0, 0))  # file times are coarser than this test is quick
    note(path, "first")
    assert names_in(path) == expected


def test_kernels_wait_while_the_manifest_is_half_edited(write, parsed, caplog):
    note(path := write("run.toml", START + "[[kern"), *range(20))
    assert len(parsed) == 1
    assert caplog.text.count("not valid TOML") == 1
    path.write_text(START)
    note(path, "last")
    assert names_in(path) == ["first", *map(str, range(20)), "last"]


def test_kernels_that_still_wait_are_written_at_exit(write):
    path = write("run.toml", "[[kern")
    code = f"""
        from jitcache.artifacts import recording
        recording.note_operator({str(path)!r}, "late", {{}})
        print(open({str(path)!r}, "w").write("version = 1"))
    """
    python(code)
    assert names_in(path) == ["late"]


@pytest.mark.parametrize("content", [START, START.rstrip(), START.replace("\n", "\r\n"), START.replace("\n", "\r"), ""])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [(b"", "utf-8"), (b"", "latin-1"), (codecs.BOM_UTF8, "utf-8")],
)
def test_recording_adds_to_a_manifest_with_any_line_ends_and_comments(write, caplog, content, bom, encoding):
    saved = bom + content.replace("first", "rmsnorm").encode(encoding)
    path = write("run.toml", saved)
    template = write("k.cu", "// 缩放 \N{ROCKET}\n#include <a.h>\n__global__ void k() {}\n")
    write("include/a.h", b"// caf\xe9\n")
    source = jitcache.get(template, include_dirs=[path.parent / "include"]).source
    for _ in range(2):
        recording.recorded.clear()
        recording.state.recorders.clear()
        recording.note_source(str(path), source)
    assert caplog.text == ""
    assert path.read_bytes().startswith(saved)
    assert len(names_in(path)) == 1 + bool(content)
    if "\r\n" in content:
        assert path.read_bytes().count("\n".encode(encoding)) == path.read_bytes().count("\r\n".encode(encoding))
    template.unlink()
    assert sources_in(path)[-1].unit.files == source.unit.files


@pytest.mark.parametrize(
    "saved", [b'version = 1\nkernel = [{operator = "a"}]\n', START.rstrip().encode("utf-16")[:-1], b"\0\1\2"]
)
def test_a_file_that_an_addition_would_spoil_is_left_alone(write, caplog, saved):
    note(path := write("run.toml", saved), "ours")
    assert path.read_bytes() == saved
    assert "cannot record" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_utf16_manifest_is_read_and_its_new_kernels_wait_until_it_is_saved_as_utf8(write, caplog, encoding):
    note(path := write("run.toml", saved := f"\ufeff{START}".encode(encoding)), "ours")
    assert path.read_bytes() == saved
    assert names_in(path) == ["first"]
    assert "it is UTF-16, and kernels are added only to UTF-8" in caplog.text
    path.write_text(START)
    note(path, "last")
    assert names_in(path) == ["first", "ours", "last"]


def test_tomlkit_is_imported_only_to_add_a_kernel(tmp_path):
    code = 'jitcache.from_source("__global__ void k() {}").compile(89); print(json.dumps("tomlkit" in sys.modules))'
    assert [python(code, JITCACHE_RECORD=tmp_path / "run.toml") for _ in range(2)] == [True, False]


def test_a_copy_keeps_its_files_in_order_and_their_lines_readable():
    files = {"main.cu": "// caf\udce9\n", "src/a\\b.h": "\n#define A '\\n'\n", "src/c.h": "'''\n"}
    content = manifest.format_copy("id", files)
    assert list(manifest.parse(manifest.HEADER + content, "").copies["id"].items()) == list(files.items())
    assert "\n#define A '\\n'\n" in content


def test_a_manifest_may_be_larger_than_any_source(write):
    large = "x" * text.MAX_SOURCE_BYTES
    path = write("run.toml", manifest.HEADER + manifest.format_copy("large", {"a.h": large + "\n"}))
    note(path, "ours")
    assert names_in(path) == ["ours"]


def test_at_its_limit_a_manifest_takes_kernels_without_their_copies_and_stays_readable(write, monkeypatch, caplog):
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    path, code = write("run.toml", ""), "__global__ void k() {}  // " + "x" * 1000
    recording.note_source(str(path), jitcache.from_source(code).source)
    recording.note_source(str(path), jitcache.get(write("k.cu", code)).source)
    assert [source.unit.filename for source in sources_in(path)] == ["k.cu"]
    assert "over the limit" in caplog.text
    assert "more copies" in caplog.text
