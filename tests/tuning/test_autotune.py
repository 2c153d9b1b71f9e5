import contextlib
import functools
import gc
import logging
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import as_a_new_process, cli, cli_json, entry_files, python, spy, together
from support.devices import capturing, emulate, on

import jitcache
from jitcache import ArgumentError
from jitcache.cache.store import Store
from jitcache.driver_api import Error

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

@jitcache.autotune(space={"Choice": [0, 1, 2, 3]}, key=lambda x: x.shape)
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

        @jitcache.autotune({"Choice": choices, "block": blocks}, **options)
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


def test_arrays_that_are_all_in_a_struct_choose_the_device(path):
    emulate("sm_89,sm_75")

    @jitcache.autotune({"Choice": [0, 2]})
    def bump(params, *, Choice):
        jitcache.get(path, Choice=Choice)[1, 32](params["x"])

    bump({"x": jitcache.emulator.on_device(np.zeros(32, "f4"), 1)})
    assert [each["target"] for each in cli_json("list")["entries"] if each["kind"] == "tuning"] == ["sm_75"]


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
    @jitcache.autotune({"Choice": [0, 2]})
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


STEPS = """
    __device__ float total;
    __global__ void add(float* y, const float* x, int step) { for (int i = 0; i < 8; ++i) y[i * step] += x[i]; }
    __global__ void copy(float* y, const float* x, int step) { for (int i = 0; i < 8; ++i) y[i * step] = x[i] + 1; }
    __global__ void swap(float* y, float* x, int step) { float first = *y; *y = x[1]; x[1] = 2 * first; }
    __global__ void tally(float* y, const float* x, int step) { *y = total += *x; }
"""
HOMES = ("argument", "nested", "global", "temporary", "table")
# Where an array lives, the start of a view of it, and that view's stride.
VIEWS = st.tuples(st.sampled_from([*HOMES, "global", "global"]), st.sampled_from([0, 4, 8]), st.sampled_from([1, 2]))
ACTIONS = st.sampled_from(["add", "copy", "swap", "tally", "operator", "torch"])


@on(89)
def test_a_tuned_call_has_the_effects_of_one_untuned_call(device, cache):
    module, keys = jitcache.module(source=STEPS), iter(range(10**6))
    weight = device.put(torch.ones(8))
    jitcache.configure(dir=cache)

    def effects(steps, offsets, decorate):
        """The arguments and the global are views of one allocation, and may overlap."""
        memory = device.put(torch.arange(72.0))
        first, second, shared = (memory[each : each + 24] for each in offsets)
        module.write("total", 0)

        @functools.cache
        def table():
            module["copy"][1, 1](made := device.put(torch.zeros(24)), weight, 3)
            return made

        def function(argument, nested, *, fits):
            homes = dict(
                zip(HOMES, (argument, nested["x"][0], shared, device.put(torch.ones(24)), table()), strict=True)
            )
            for action, (home, start, step), (source, other_start, _) in steps:
                y, x = homes[home][start : start + 8 * step : step], homes[source][other_start : other_start + 8]
                if action == "operator":
                    jitcache.ops.fused_add_rmsnorm(homes[home][start : start + 8], device.put(torch.ones(8)), weight)
                elif action == "torch":
                    argument.mul_(2)
                else:
                    module[action][1, 1](jitcache.pointer(y), x, step)
            module["copy"][1, 1 if fits else 2048](device.put(torch.zeros(8)), weight, 1)
            return homes["temporary"]

        result = decorate(function)(first, {"x": [second]})
        return memory.tolist(), result.tolist(), table().tolist(), module.read("total").item()

    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.lists(st.tuples(ACTIONS, VIEWS, VIEWS), min_size=3, max_size=5), st.tuples(*[st.integers(0, 12)] * 3))
    def check(steps, offsets):
        offsets, key = [4 * each for each in offsets], next(keys)
        expected = effects(steps, offsets, lambda function: functools.partial(function, fits=True))
        for _ in ("timed", "stored"):
            assert effects(steps, offsets, jitcache.autotune({"fits": [0, 1, 2]}, key=lambda: key)) == expected
        assert jitcache.stats()["tunings"] == key + 1

    check()


def test_a_tuned_function_inside_another_has_its_effect_once(emulator, tuned):
    (inner, _), x = tuned(), np.zeros(32, "f4")
    assert jitcache.autotune({"unused": [0, 1]})(lambda unused: inner(x))() == 2
    assert (x == 1).all()


def test_arrays_are_kept_on_the_host_when_the_device_is_full(emulator, tuned):
    x = np.zeros(32, "f4")
    with spy.replacing("cuMemAlloc_v2", lambda *_: Error.OUT_OF_MEMORY):
        assert tuned()[0](x) == 2
    assert (x == 1).all()


def test_a_name_in_restore_that_the_call_lacks_is_refused(emulator):
    function = jitcache.autotune({"block": [1]}, restore="x")(lambda block, **arrays: None)
    function(x=np.zeros(1))
    with pytest.raises(ArgumentError, match="restore names 'x'"):
        function(y=np.zeros(2))


@pytest.mark.parametrize("how", ["an empty grid", "an early return", "an operator"])
def test_a_call_with_no_rows_keeps_no_result_and_is_not_searched_again(emulator, path, cache, how):
    calls = []

    def bump(x, *, Choice):
        calls.append(Choice)
        if how == "an operator":
            jitcache.ops.rmsnorm(x, np.ones(32, "f4"))
        if len(x) or how == "an empty grid":
            jitcache.get(path, Choice=Choice)[len(x), 32](x)
        return Choice

    decorate, none = jitcache.autotune({"Choice": [0, 2]}, key=lambda x: x.shape[1]), np.zeros((0, 32), "f4")
    tuned = decorate(bump)
    tuned(none)
    calls.clear()
    tuned(none)
    assert (calls, entry_files(cache / "jitcache-tuning-v1")) == ([0], [])
    assert tuned(np.zeros((1, 32), "f4")) == 2
    assert (decorate(bump)(none), jitcache.stats()["tunings"]) == (2, 1)  # nor does it contradict a stored result


def test_a_kernel_that_only_the_first_call_launches_does_not_void_a_stored_result(emulator, path):
    def first_call_of_a_process():
        as_a_new_process()

        @functools.cache
        def table():
            jitcache.get(path, Choice=1)[1, 32](made := np.zeros(32, "f4"))
            return made

        @jitcache.autotune({"Choice": [0, 2]})
        def bump(x, *, Choice):
            table()
            jitcache.get(path, Choice=Choice)[1, 32](x)
            return Choice

        return bump(x := np.zeros(32, "f4")), x[0], table()[0], jitcache.stats()["tunings"]

    assert [first_call_of_a_process() for _ in range(2)] == [(2, 1, 1, 1), (2, 1, 1, 0)]


def test_a_search_leaves_nothing_for_the_collector_to_free_during_a_capture(emulator, tuned):
    gc.collect()
    gc.disable()
    try:
        tuned((2,), (2048, 32))[0](x := np.zeros(32, "f4"))
        with capturing() as graph:
            gc.collect()
            tuned((2,), (2048, 32))[0](x)
    finally:
        gc.enable()
    graph.replay()
    assert (x == 2).all()
    assert emulator.placements.on(0) == []


def test_a_rank_that_is_stopped_while_it_tunes_costs_the_others_one_timeout(path, write):
    """One for each candidate would be more than a test may take."""
    program = """if True:
        import os, signal, jitcache, numpy as np

        @jitcache.autotune({"n": range(1000)})
        def bump(x, *, n):
            if "STOP" in os.environ:
                print(flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
            if n:
                raise jitcache.UnsupportedDeviceError("it is passed over")
            jitcache.get(os.environ["KERNEL"])[1, 32](x)

        bump(np.zeros(32, "f4"))
        print(jitcache.stats()["lock_timeouts"])
    """
    command = [sys.executable, write("rank.py", program)]
    variables = os.environ | {"KERNEL": str(path), "JITCACHE_EMULATE": "89", "JITCACHE_LOCK_TIMEOUT": "1"}
    with subprocess.Popen(command, env=variables | {"STOP": "1"}, stdout=subprocess.PIPE) as stopped:
        try:
            stopped.stdout.readline()
            assert subprocess.run(command, env=variables, stdout=subprocess.PIPE).stdout == b"1\n"
        finally:
            stopped.kill()


def test_the_ranks_that_wait_hear_of_each_candidate(emulator, tuned, monkeypatch):
    (bump, calls), single_flight, heard = tuned(), Store.single_flight, []

    @contextlib.contextmanager
    def listening(*arguments):
        with single_flight(*arguments) as report:
            yield lambda: (heard.append(calls[-1]), report())

    monkeypatch.setattr(Store, "single_flight", listening)
    bump(np.zeros(32, "f4"))
    assert heard == [0, 2, 3]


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
