import contextlib
import shutil
import textwrap
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FILL, SCALE, cli, cli_json, files_under, pinned_nvrtc, python, together
from support.mutations import mutated

import jitcache
from jitcache.aot import replay, warmup
from jitcache.artifacts import keys, manifest
from jitcache.compiler.target import Target
from jitcache.templates.text import normalise

SERVER = f"""
    import json, os, numpy as np, jitcache
    x = np.full((2, 64), 3, np.float16 if os.environ.get("RANK") != "1" else np.float32)
    assert np.allclose(jitcache.ops.rmsnorm(x, x[0]), 3)
    out = np.zeros(4, np.int32)
    jitcache.from_source({FILL!r}, defines={{"A": 1}})[1, 4](out, 5)
    jitcache.get("scale", T="int32", Unroll=2)[1, 4](out, out, 2.0, 4)
    assert (out == 20).all()
    print(jitcache.stats()["compiles"])
"""
HANDWRITTEN = f"""\
version = 1  # by hand
[[kernel]]
operator = "rmsnorm"
dtype = ["fp16", "bf16"]
[[kernel]]
template = "my kernels/scale.cu"
Unroll = 4
options = ["-DA=1"]
[[kernel]]
source = '''
{FILL}
'''
"""


@pytest.fixture
def templates(write):
    write("my kernels/inc/a.h", b"// caf\xe9 '''\n")
    return write("my kernels/scale.cu", SCALE + '#include "inc/a.h"\n').parent


def requests(path):
    return [
        keys.request(job.kernel.source, Target(89))
        for job in warmup.plan(replay.selections(path), warmup.destinations(89))
    ]


def test_all_ranks_record_to_one_readable_file_that_warms_another_gpu(tmp_path, templates):
    path = tmp_path / "new/run.toml"
    together(4, SERVER, JITCACHE_RECORD=path, JITCACHE_EMULATE="sm_89", JITCACHE_PATH=templates)
    kernels = tomllib.loads(path.read_text())["kernel"]
    assert len(kernels) == 4
    assert {"operator": "rmsnorm", "dtype": "float32", "float32_weight": False} in kernels
    assert files_under(path.parent) == [path]

    command = ("warmup", "--manifest", path, "--arch", "RTX 5090")
    assert "6 missing" in cli(*command, "--check", status=1).stdout
    assert cli_json(*command)["compiled"] == 6
    assert "0 compiled, 6 cached" in cli(*command, "--check").stdout
    assert together(2, SERVER, JITCACHE_ON_MISS="error", JITCACHE_EMULATE="sm_120", JITCACHE_PATH=templates) == [0, 0]


@pytest.mark.parametrize("nvrtc", ["the same", "12.8", "none"])
def test_record_warm_export_import_as_another_user_and_run_frozen(users, tmp_path, templates, nvrtc):
    path, bundle = tmp_path / "run.toml", users.home / "kernels.bundle"
    python(SERVER, JITCACHE_RECORD=path, JITCACHE_EMULATE="sm_89", JITCACHE_PATH=templates)
    moved = shutil.move(templates, users.home / "app")  # so the build host has only the manifest
    assert "the manifest's copy is built" in cli("warmup", "--manifest", path, "--arch", "sm_120").stderr
    assert cli_json("export", bundle, "--arch", "sm_120")["entries"] == 4

    node = {"JITCACHE_DIR": users.folder("node", 1001, 1001) / "a cache", "JITCACHE_PATH": moved}
    if nvrtc != "the same":
        node["JITCACHE_NVRTC"] = (
            users.checkout / ".downloads" / (pinned_nvrtc(nvrtc).name if nvrtc != "none" else "none")
        )
    users.run(1001, "-m", "jitcache", "import", bundle, **node)
    for each in [node["JITCACHE_DIR"], *node["JITCACHE_DIR"].rglob("*")]:
        each.chmod(0o555)
    served = users.run(1001, "-c", textwrap.dedent(SERVER), JITCACHE_ON_MISS="error", JITCACHE_EMULATE="sm_120", **node)
    assert (served.stdout, served.stderr) == ("0\n", "")


def test_a_committed_manifest_follows_edits_to_its_templates(tmp_path, templates):
    jitcache.configure(record=tmp_path / "run.toml")
    jitcache.get(templates / "scale.cu").compile(89)
    (templates / "inc/a.h").write_text("// edited")
    jitcache.configure(record=None)
    assert requests(tmp_path / "run.toml") == [jitcache.get(templates / "scale.cu").compile(89).key[:64]]


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]) | st.sampled_from("'\"\\\n\udce9")))
def test_any_source_text_survives_the_manifest(text):
    content = manifest.HEADER + manifest.format_kernel({"source": normalise("." + text)})
    assert manifest.parse(content.encode().decode(), "")[0] == [{"source": normalise("." + text)}]


def test_source_text_with_headers_and_an_entry_is_recorded_whole(tmp_path, templates):
    jitcache.configure(record=tmp_path / "run.toml")
    kernel = jitcache.from_source(
        SCALE + "#include <inc/a.h>", include_dirs=[templates], entry="scale<int, Unroll>", Unroll=3
    )
    key = kernel.compile(89).key
    shutil.rmtree(templates)
    assert requests(tmp_path / "run.toml") == [key[:64]]


def test_recording_keeps_a_persons_edits_and_spares_a_file_that_is_no_manifest(write, templates, caplog):
    edited, other = write("run.toml", HANDWRITTEN.rstrip()), write("notes.txt", "my notes")
    for path in (edited, other):
        jitcache.configure(record=path)
        jitcache.from_source(FILL, options="-G").compile(89)
    assert edited.read_text().startswith(HANDWRITTEN.rstrip())
    assert len(requests(edited)) == 9
    assert other.read_text() == "my notes"
    assert "cannot record" in caplog.text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("by hand", "café").encode("latin-1"),
        lambda text: text.replace("by hand", "手写").encode("gbk"),
    ],
    ids=["crlf", "bom", "utf-16", "latin-1", "gbk"],
)
def test_a_manifest_acts_the_same_however_it_was_saved(write, templates, save):
    assert requests(write("saved.toml", save(HANDWRITTEN))) == requests(write("clean.toml", HANDWRITTEN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1", "", "no `version` line"),
        ("[[kernel]]\nsource", "[[kernels]]\nsource", "Did you mean 'kernel'"),
        ("operator =", "operater =", "kernel 1: .*Did you mean 'operator'"),
        ('"rmsnorm"', '"rmsnrom"', "kernel 1: .*Did you mean 'rmsnorm'"),
        ("Unroll", "Unrol", "kernel 2: .*Did you mean 'Unroll'"),
        ("scale.cu", "gone.cu", "kernel 2: .*gone.cu is not there"),
        ('["-DA=1"]', '"-DA=1', "not valid TOML.*line 8"),
    ],
)
def test_a_mistake_in_a_manifest_is_located(write, templates, old, new, message):
    with pytest.raises(jitcache.ArgumentError, match=message):
        replay.selections(write("run.toml", HANDWRITTEN.replace(old, new)))


PIECES = st.sampled_from(
    [
        b'"',
        b"[",
        b"]",
        b"{}",
        b"= 1\n",
        b"\n",
        b"\0",
        b"\xff",
        b"'''",
        b"[[copy]]\n",
        b'\ncopy = "x"\n',
        b"\nT = [[]]\n",
        b"\nentry = 1\n",
        b'\ninclude_dirs = ["\\u0000"]\n',
        b"\ndtype = {}\n",
        b"\ndefines = []\n",
        b"\nUnroll = 1979-05-27\n",
        b"\nT = []\n",
    ]
)


@settings(max_examples=500)
@given(st.data())
def test_no_mutation_of_a_manifest_gives_a_crash(write, templates, data):
    lines = HANDWRITTEN.encode().splitlines(keepends=True)
    lines.insert(data.draw(st.integers(0, len(lines))), data.draw(PIECES))
    content = data.draw(st.just(b"".join(lines)) | mutated(HANDWRITTEN.encode(), PIECES | st.binary(max_size=3)))
    with contextlib.suppress(jitcache.ArgumentError):
        assert all(len(request) == 64 for request in requests(write("run.toml", content)))


@pytest.mark.parametrize("subject", ['template = "my kernels/scale.cu"', 'copy = "a"', f"source = '''\n{SCALE}'''"])
def test_kernels_of_one_template_share_one_reading_of_it(write, templates, subject):
    tables = "".join(f'[[kernel]]\n{subject}\nT = "int"\nUnroll = {number}\n' for number in range(5))
    path = write("run.toml", manifest.HEADER + tables + manifest.format_copy("a", {"scale.cu": SCALE}))
    jobs = warmup.plan(replay.selections(path), warmup.destinations(89))
    assert len(jobs) == 5
    assert len({id(job.kernel.source.unit) for job in jobs}) == 1


def test_an_unknown_label_builds_every_variant_in_a_manifest_and_is_refused_when_typed(write, caplog):
    table = 'version = 1\n[[kernel]]\noperator = "silu_and_mul"\ndtype = "float16"\n'
    every = requests(write("every.toml", table))
    assert len(requests(write("known.toml", table + 'variant = "single elements"'))) == 1 < len(every)
    assert caplog.text == ""
    assert requests(write("unknown.toml", table + 'variant = "7 rows"')) == every
    assert "no variant '7 rows'" in caplog.text
    with pytest.raises(jitcache.ArgumentError, match=r"no variant '7 rows'\. It has: 16-byte accesses"):
        jitcache.warmup("silu_and_mul", variant="7 rows", arch=89)
