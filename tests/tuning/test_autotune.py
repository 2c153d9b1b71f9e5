import logging
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import as_a_new_process, cli, cli_json, entry_files, python, together
from support.devices import capturing, emulate, on

import jitcache
from jitcache import ArgumentError

# Each candidate adds one to every element. The time that it wastes is its distance from BEST.
KERNEL = """\
// /// kernel
// entry = "bump<Choice>"
// [params]
// Choice = 0
// ///
constexpr int BEST = 2;
template <int Choice> __global__ void bump(float* x) {
  static_assert(Choice != 13, "unlucky");
  volatile float* mine = x + blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = 0; i < 100 * (Choice - BEST) * (Choice - BEST); ++i) *mine = *mine;
  *mine = *mine + 1;
}
"""
PROGRAM = """
import json, os, jitcache, numpy as np
calls = []

@jitcache.autotune(space={"Choice": [0, 1, 2, 3]}, key=lambda x: x.shape, restore=["x"])
def bump(x, *, Choice):
    calls.append(Choice)
    jitcache.get(os.environ["KERNEL"], Choice=Choice)[1, len(x)](x)

bump(x := np.zeros(32, "f4"))
assert (x == 1).all()
print(json.dumps({"winner": calls[-1], "calls": len(calls), **jitcache.stats()}))
"""


@pytest.fixture
def path(write):
    return write("bump.cu", KERNEL)


@pytest.fixture
def tuned(path):
    """Makes the function as a new process would, and gives the list of the candidates that it is called with."""

    def make(choices=(0, 2, 3), blocks=(32,), **options):
        calls = []

        @jitcache.autotune({"Choice": choices, "block": blocks}, **{"restore": "x", **options})
        def bump(x, *, Choice, block):
            calls.append(Choice)
            jitcache.get(path, Choice=Choice)[-(-len(x) // block), block](x)
            return Choice

        return bump, calls

    return make


def summary(result):
    return result["winner"], result["tunings"]


@on(61, 90)
def test_the_fastest_wins_and_the_call_has_its_effect_once(device, tuned, cache):
    jitcache.configure(dir=cache)
    (bump, calls), x = tuned(), device.put(torch.zeros(64))
    assert bump(x) == 2
    calls.clear()
    assert (bump(x), calls, x.tolist()) == (2, [2], [2] * 64)
    assert jitcache.stats()["tunings"] == 1


@pytest.mark.parametrize("shared", ["directory", "redis"])
def test_eight_ranks_tune_once_and_agree(path, shared, request, tmp_path):
    remote = {"JITCACHE_REMOTE": request.getfixturevalue("redis").url} if shared == "redis" else {}

    def own(rank):
        return {"JITCACHE_DIR": tmp_path / f"node{rank}", "JITCACHE_LOCAL_DIR": "off"} if remote else {}

    results = together(8, PROGRAM, own, KERNEL=path, JITCACHE_EMULATE=89, **remote)
    assert sorted(map(summary, results)) == [(2, 0)] * 7 + [(2, 1)]
    assert sorted(each["calls"] for each in results)[:7] == [1] * 7
    assert sum(each["compiles"] for each in results) == 4


def test_a_result_survives_export_and_import_and_serves_a_frozen_process(path, tmp_path):
    python(PROGRAM, KERNEL=path, JITCACHE_EMULATE=89)
    (listed,) = [each for each in cli_json("list")["entries"] if each["kind"] == "tuning"]
    assert listed["entry"] == "bump(Choice=2) at (32,)"
    cli("export", tmp_path / "b.bundle", "--arch", "89")
    cli("import", tmp_path / "b.bundle", JITCACHE_DIR=tmp_path / "other")
    result = python(
        PROGRAM, KERNEL=path, JITCACHE_EMULATE=89, JITCACHE_DIR=tmp_path / "other", JITCACHE_ON_MISS="error"
    )
    assert (*summary(result), result["calls"]) == (2, 0, 1)


def test_an_edit_to_the_kernel_tunes_again_and_the_old_result_stays(emulator, tuned, path):
    x = np.zeros(32, "f4")
    for best, tunings in ((2, 1), (3, 1), (2, 0)):
        path.write_text(KERNEL.replace("BEST = 2", f"BEST = {best}"))
        as_a_new_process()
        assert (tuned()[0](x), jitcache.stats()["tunings"]) == (best, tunings)
    assert (x == 3).all()


def test_an_edit_is_noticed_within_a_process_too(emulator, tuned, path):
    (bump, _), x = tuned(), np.zeros(32, "f4")
    bump(x)
    path.write_text(KERNEL.replace("BEST = 2", "BEST = 0"))
    assert [bump(x) for _ in range(2)][-1] == 0
    assert (x == 3).all()


def test_another_gpu_model_of_the_same_sm_tunes_again(path):
    tunings = [python(PROGRAM, KERNEL=path, JITCACHE_EMULATE=gpu)["tunings"] for gpu in ("L4", "RTX 4090", "L4")]
    assert tunings == [1, 1, 0]


def test_only_the_key_and_the_space_tell_calls_apart(emulator, tuned):
    for choices, size, tunings in (((0, 2), 32, 1), ((0, 2), 96, 1), ((0, 2), 128, 2), ((0, 3), 128, 3)):
        tuned(choices, key=lambda x: [len(x) > 100])[0](np.zeros(size, "f4"))
        assert jitcache.stats()["tunings"] == tunings


def test_a_frozen_process_takes_the_first_warmed_candidate_and_says_so(emulator, tuned, path, cache, caplog):
    jitcache.warmup(path, Choice=[3, 2])
    jitcache.freeze()
    (bump, calls), x = tuned((0, 3, 2)), np.zeros(32, "f4")
    assert [bump(x), bump(x), calls, x[0]] == [3, 3, [0, 3, 3], 2]
    assert ["frozen, so it runs with Choice=3" in each.message for each in caplog.records] == [True]
    assert not entry_files(cache / "jitcache-tuning-v1")
    jitcache.freeze("compile")
    assert bump(x) == 2


def test_a_capture_never_tunes_and_records_one_call(emulator, tuned):
    (bump, calls), x = tuned(), np.zeros(32, "f4")
    with capturing() as graph:
        bump(x)
    graph.replay()
    assert (calls, x[0], jitcache.stats()["tunings"]) == ([0], 1, 0)
    assert bump(x) == 2
    with capturing():
        assert tuned()[0](x) == 2  # from the cache


def test_candidates_that_do_not_compile_or_fit_are_passed_over(emulator, tuned, caplog):
    caplog.set_level(logging.INFO, "jitcache")
    x = np.zeros(32, "f4")
    assert tuned((13, 1, 2), (2048, 32))[0](x) == 2
    assert (x == 1).all()
    assert caplog.text.count("passed over") == 4
    with pytest.raises(jitcache.CompileError, match=r"(?s)none of the 2 candidates.*unlucky"):
        tuned((13,), (32, 64))[0](x)


def test_a_fault_is_not_passed_over_and_names_the_candidate(tuned):
    emulate("sm_89")
    with pytest.raises(jitcache.LaunchError) as caught:
        tuned((2,), (32, 64))[0](np.zeros(32, "f4"))
    assert "Choice=2, block=64" in caught.value.__notes__[0]


def test_the_functions_own_error_leaves_its_arrays_as_they_were_and_the_lock_free(emulator, path):
    @jitcache.autotune({"Choice": [0, 2]}, restore="x")
    def bump(x, fail, *, Choice):
        jitcache.get(path, Choice=Choice)[1, 32](x)
        if fail and Choice:
            raise KeyError("mine")

    x = np.zeros(32, "f4")
    with pytest.raises(KeyError):
        bump(x, True)
    assert not x.any()
    bump(x, False)
    assert (x[0], jitcache.stats()["lock_waits"]) == (1, 0)


def test_a_function_of_operators_is_tuned_too(emulator):
    @jitcache.autotune({"times": [3, 1, 2]})
    def normalize(x, *, times):
        return [jitcache.ops.rmsnorm(x, x[0]) for _ in range(times)]

    assert len(normalize(torch.ones(2, 64))) == 1


def test_a_damaged_result_is_tuned_again(emulator, tuned, cache):
    tuned()[0](np.zeros(32, "f4"))
    (stored,) = entry_files(cache / "jitcache-tuning-v1")
    stored.write_bytes(stored.read_bytes().replace(b'"winner": 1', b'"winner": 0'))
    as_a_new_process()
    assert (tuned()[0](np.zeros(32, "f4")), jitcache.stats()["tunings"]) == (2, 1)


def test_progress_shows_on_a_terminal_only(path, tmp_path):
    def run(name, stderr):
        variables = {"KERNEL": str(path), "JITCACHE_EMULATE": name, "TERM": "xterm"}
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=stderr, check=True)

    assert run("L4", subprocess.PIPE).stderr == b""
    ours, theirs = pty.openpty()
    run("L40S", theirs)
    assert b"tuning bump" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("space", "options", "keywords", "words"),
    [
        ({}, {}, {}, "space must map"),
        ({"block": 32}, {}, {}, "must be a list of values"),
        ({"blok": [1]}, {}, {}, "Did you mean 'block'"),
        ({"block": [object()]}, {}, {}, "other ranks could not recognise"),
        ({"block": [1]}, {"restore": ["y"]}, {}, "restore names 'y'"),
        ({"block": [1]}, {"key": ["x"]}, {}, "key must be a function"),
        ({"block": [1]}, {"key": lambda x: x}, {}, "holds a ndarray"),
        ({"block": [1]}, {}, {"block": 2}, "must leave that out"),
    ],
)
def test_a_mistake_is_named(emulator, space, options, keywords, words):
    with pytest.raises(ArgumentError, match=words):
        jitcache.autotune(space, **options)(lambda x, block: None)(np.zeros(2), **keywords)
