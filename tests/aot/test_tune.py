"""`warmup --tune`, on the emulator, whose clock counts instructions."""

import json
import os
import socket

import pytest
import torch
from hardware.tune import CONFIG, SMALL
from support import as_a_new_process, cli, entry_files, python, spy
from support.devices import Emulated

import jitcache
from jitcache import counters, ops
from jitcache.aot.models import Model
from jitcache.aot.shapes import Linear
from jitcache.aot.tune import cases, search, workloads
from jitcache.artifacts import stores, tunings
from jitcache.cache.directory import Directory
from jitcache.cache.entry import TUNING, DamagedError
from jitcache.cli import main
from jitcache.driver_api import Error
from jitcache.emulator.driver import EmulatedDriver
from jitcache.emulator.driver.state import require
from jitcache.ops import gemm, linear_layers
from jitcache.ops.framework import winners
from jitcache.ops.framework.variants import Variant
from jitcache.runtime import devices, fastpath, launcher

N = 128
COMMAND = ["warmup", "linear", "--set=dtype=float16", "--set=few_tokens=true", "--max-tokens=1"]


def two_variants():
    """The guess is on CUDA cores. It hides one on tensor cores, which plain warmup therefore never builds."""
    product, summing = ops.linear.candidates(dtype="float16", few_tokens=True)
    tiles = [each for each in product if each.params["BlockM"] == 16 and each.params["Vectorized"]]
    slow = next(each for each in tiles if not each.needs)
    fast = next(each for each in tiles if each.needs and not each.unsupported_reason(devices.host().device().caps))
    return slow, fast._replace(when=slow.when), summing


class Layer:
    """`linear` at one small shape, with candidates that a test may replace."""

    def __init__(self, monkeypatch, capsys):
        self.device, self.capsys, self.k = Emulated(75), capsys, 64
        self.slow, self.fast, summing = two_variants()
        self.product = [self.slow, self.fast]
        monkeypatch.setattr(ops.linear, "candidates", lambda **settings: [self.product, summing])
        monkeypatch.setattr(workloads, "usual_shapes", lambda dtype: [Linear(dtype, self.k, N, "16-bit")])

    def run(self, *arguments, status=0):
        self.restart()
        with pytest.raises(SystemExit, match=str(status)):
            main(list(map(str, arguments)))
        return self.capsys.readouterr()

    def tune(self, *options, status=0):
        """The report's buckets, and what went to stderr."""
        printed = self.run(*COMMAND, "--tune", "--json", *options, status=status)
        return json.loads(printed.out)["gpus"][0]["shapes"][0]["buckets"], printed.err

    def restart(self, **settings):
        as_a_new_process()
        fastpath.end_session()
        devices.state.reset()
        jitcache.configure(**{"on_miss": None, "local_dir": None} | settings)

    def call(self, tokens=1, n=N):
        """Check one call's result, and return the variant that it ran."""
        x, weight, events = self.normal(tokens), self.normal(n), []
        with launcher.hooked(events.append):
            out = ops.linear(x, weight)
        torch.testing.assert_close(out.float(), x.float() @ weight.float().T, rtol=2e-3, atol=0.05)
        return next(each for each in self.product if each.kernel is events[0].kernels[0])

    def planned(self):
        with spy.planned() as launches:
            ops.linear(self.normal(1), self.normal(N), out=self.device.put(torch.empty(1, N).half()))
        return launches

    def normal(self, rows):
        return self.device.put(torch.randn(rows, self.k).half())


@pytest.fixture
def lasting_kernels(cache, tmp_path_factory):
    """Share the whole run's kernels, but not its tuning results, which would steer other tests."""
    base = tmp_path_factory.getbasetemp()
    (kernels := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache/jitcache-v1").mkdir(
        parents=True, exist_ok=True
    )
    cache.mkdir()
    (cache / kernels.name).symlink_to(kernels)


@pytest.fixture
def layer(lasting_kernels, monkeypatch, capsys):
    return Layer(monkeypatch, capsys)


def test_a_frozen_process_follows_a_winner_that_only_tuning_builds(monkeypatch, capsys, cache, tmp_path):
    layer = Layer(monkeypatch, capsys)
    layer.run(*COMMAND[:-1])
    before = set(entry_files(cache))
    assert "is not tuned for tokens=1, and for 1 more bucket" in layer.tune("--check", "--max-tokens=2", status=1)[1]
    layer.restart(on_miss="error")
    assert layer.call() == layer.slow

    printed = layer.run(*COMMAND, "--tune", "--max-tokens=2").out
    assert printed.count(layer.fast.label) == 2
    assert "2 timed now, 2 with a better variant" in printed
    layer.tune("--check")
    layer.restart(on_miss="error", record=tmp_path / "run.toml")
    assert [layer.call(tokens) for tokens in (1, 2, 8)] == [layer.fast] * 3
    assert layer.call(n=N // 2) == layer.slow
    assert counters.value("compiles") == counters.value("frozen_misses") == 0

    # Without the winner's kernel a frozen process still serves, and its manifest builds that kernel again.
    (winner,) = [path for path in set(entry_files(cache)) - before if "tuning" not in str(path.relative_to(cache))]
    winner.unlink()
    layer.restart(on_miss="error", record=None)
    assert layer.call() == layer.slow
    layer.run("warmup", "--manifest", tmp_path / "run.toml")
    assert winner.exists()


def test_a_tuned_call_is_replayed_by_c_and_an_untuned_shape_is_looked_up_once(layer, monkeypatch):
    layer.tune()
    layer.restart()
    listed, keys = [], Directory.keys
    monkeypatch.setattr(Directory, "keys", lambda *given: listed.append(given[2:]) or keys(*given))
    for n in (N, N // 2):
        for tokens in (1, 2, 3):
            layer.call(tokens, n)
    assert listed.count((TUNING,)) == 2
    x, weight = layer.normal(1), layer.normal(N)
    ops.linear(x, weight)
    launches = counters.value("python_launches")
    ops.linear(x, weight)
    assert counters.value("python_launches") == launches or not fastpath.available


def test_only_what_is_missing_is_timed_unless_all_is_asked_for(layer):
    def timed(*options):
        return json.loads(layer.run(*COMMAND, "--json", *options).out)["gpus"][0]["shapes"][0]["timed"]

    assert [timed("--tune"), timed("--tune", "--max-tokens=2"), timed("--tune"), timed("--retune")] == [1, 1, 0, 1]
    assert timed("--tune", "--max-tokens=2") == 0


def spoil_the_fast_variant(layer, monkeypatch, spoil):
    launch = Variant.launch

    def spoilt(variant, grid, block, arguments):
        planned = launch(variant, grid, block, arguments)
        return spoil(planned) if variant == layer.fast and arguments else planned

    monkeypatch.setattr(Variant, "launch", spoilt)


def _skips_its_last_block(launch):
    return launch._replace(config=launch.config._replace(grid=(launch.config.grid[0] - 1, *launch.config.grid[1:])))


def _has_too_many_threads(launch):
    return launch._replace(config=launch.config._replace(block=(2048, 1, 1)))


def _reads_no_weights(launch):
    return launch._replace(arguments=(*launch.arguments[:3], None, *launch.arguments[4:]))


@pytest.mark.parametrize(
    ("spoil", "reason", "status"),
    [
        (_skips_its_last_block, "wrong", 1),
        (_has_too_many_threads, "does not fit", 0),
        (_reads_no_weights, "failing", 1),
    ],
)
def test_a_faster_variant_that_is_wrong_or_fails_never_wins(layer, monkeypatch, spoil, reason, status):
    spoil_the_fast_variant(layer, monkeypatch, spoil)
    (bucket,), errors = layer.tune(status=status)
    assert bucket["winner"] == layer.slow.label
    assert bucket["rejected"][layer.fast.label].startswith(reason)
    assert ("cannot win" in errors) == bool(status)
    assert layer.call() == layer.slow


def test_a_variant_that_is_wrong_in_a_later_bucket_loses_the_earlier_one_too(layer, monkeypatch):
    spoil_the_fast_variant(
        layer, monkeypatch, lambda launch: _skips_its_last_block(launch) if launch.arguments[0].shape[0] > 1 else launch
    )
    buckets, _ = layer.tune("--max-tokens=2", status=1)
    assert [each["winner"] for each in buckets] == [layer.slow.label] * 2


def test_a_fault_that_ends_the_context_names_the_variant_and_stores_nothing(layer, monkeypatch, cache):
    spoil_the_fast_variant(layer, monkeypatch, _reads_no_weights)
    monkeypatch.setattr(EmulatedDriver, "cuCtxSynchronize", lambda driver: require(False, Error.ILLEGAL_ADDRESS))
    assert f"a fault in linear 1 x 64 x {N}, with {layer.fast.label}" in layer.run(*COMMAND, "--tune", status=1).err
    assert not entry_files(cache / "jitcache-tuning-v1")


def test_a_variant_that_does_not_compile_is_passed_over_and_the_report_holds_no_path(layer):
    layer.product.append(layer.fast._replace(label="no such tile", params=layer.fast.params | {"BlockM": -16}))
    report = layer.run(*COMMAND, "--tune", "--json").out
    (gpu,) = json.loads(report)["gpus"]
    (bucket,) = gpu["shapes"][0]["buckets"]
    assert (bucket["winner"], bucket["rejected"]) == (layer.fast.label, {"no such tile": "does not compile"})
    assert gpu["emulated"]
    assert "/" not in report
    assert socket.gethostname() not in report.split('"')


def test_splits_are_tuned_too(layer):
    layer.product, layer.k = [layer.fast._replace(needs=())], 1024
    assert layer.planned()[0].config.grid[1] == 2
    (bucket,), _ = layer.tune()
    assert (bucket["splits"], len(bucket["microseconds"])) == (1, 2)  # a sum of the parts only adds instructions
    layer.restart()
    assert [each.config.grid[1] for each in layer.planned()] == [1]


def test_a_winner_never_takes_more_launches_than_the_guess(layer, monkeypatch):
    """The fast variant is made to split, and a clock on which it wins only then."""
    layer.k = 256
    monkeypatch.setattr(linear_layers, "_LEAST_SPLIT_K", 128)
    monkeypatch.setattr(gemm, "splits", lambda gpu, variant, *rest: 2 if variant == layer.fast else 1)
    monkeypatch.setattr(search._Entrant, "of", lambda measure: search._Entrant(measure, [next(times)] * 2))
    monkeypatch.setattr(cases.Case, "fault_of", lambda case, call: call() and None)
    monkeypatch.setattr(cases.Case, "measure", lambda case, call: (None, lambda: None))
    monkeypatch.setattr(cases.Case, "baselines", lambda case: {})
    times = iter([10.0, 1.0, 20.0])
    (bucket,), _ = layer.tune()
    assert bucket["microseconds"] == {layer.slow.label: 10, f"{layer.fast.label}, 2 splits": 1, layer.fast.label: 20}
    assert bucket["winner"] == layer.slow.label


def test_nothing_is_stored_where_no_variant_is_right(layer, monkeypatch, cache):
    monkeypatch.setattr(cases, "_MEAN_ERROR", 1e-9)
    buckets, errors = layer.tune("--max-tokens=1", status=1)
    assert not buckets
    assert "no variant of linear" in errors
    assert not entry_files(cache / "jitcache-tuning-v1")


def test_one_wrong_element_among_many_is_seen():
    expected = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    actual = expected.half()
    assert cases._difference(actual, expected) is None
    actual[7, 7] += 1
    assert cases._difference(actual, expected) == "1 of 262144 elements far off"


def test_a_result_that_another_variant_left_in_memory_is_not_seen():
    with cases._poisoned_allocations():
        assert torch.empty(64, dtype=torch.uint8).view(torch.float32).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_guess_is_kept_against_a_gain_that_may_be_noise(layer, monkeypatch):
    monkeypatch.setattr(search, "_LEAST_GAIN", 0.99)
    assert {(each["winner"], each["split_factor"]) for each in layer.tune()[0]} == {(layer.slow.label, 1)}


@pytest.mark.parametrize("change", ["removed", "edited", "another guess"])
def test_a_winner_is_ignored_and_tuned_again_once_the_variants_change(layer, change):
    layer.tune()
    other = layer.slow._replace(label="another")
    layer.product = {
        "removed": [layer.slow],
        "edited": [layer.slow, layer.fast._replace(params=layer.fast.params | {"BlockM": 64})],
        "another guess": [other, layer.slow, layer.fast],
    }[change]
    layer.restart()
    assert layer.planned()[0].kernel is layer.slow.kernel
    assert "is not tuned" in layer.tune("--check", status=1)[1]


def test_the_emulators_times_steer_no_real_gpu(layer):
    layer.tune()
    layer.restart()
    device = devices.host().device()
    assert device.name.startswith("emulated ")
    device.name = device.name.removeprefix("emulated ")
    assert layer.call() == layer.slow


@pytest.mark.parametrize(
    ("counts", "found"),
    [((1, 512), (1, 512)), ((2, 600), (4, 2048)), ((16, 8192), (4, 2048)), ((17, 512), None), ((1, 100), None)],
)
def test_a_call_takes_the_next_bucket_up_unless_that_is_far_off(counts, found):
    blank = tunings.Bucket(*[None] * len(tunings.Bucket._fields))
    buckets = [blank._replace(counts={"a": a, "b": b}) for a in (1, 4) for b in (512, 2048)]
    bucket = winners._Table(buckets).bucket_for(dict(zip("ab", counts, strict=True)))
    assert (bucket and tuple(bucket.counts.values())) == found


@pytest.mark.parametrize("damage", [{"split_factor": 1e9}, {"counts": {"tokens": "2"}}, {"winner": None}])
def test_a_bucket_that_makes_no_sense_is_damage(damage):
    bucket = tunings.Bucket({"tokens": 2}, "a", "b", 2.0, 2, "", "", 2.0, 1.0, {"b": 1.0}, {}, {})
    problem = tunings.plan_problem("linear", "n=1", "P40", 61, 30)
    stores.validate(tunings.plan_entry(problem, {}, [bucket], 0.0))
    with pytest.raises(DamagedError):
        stores.validate(tunings.plan_entry(problem, {}, [bucket._replace(**damage)], 0.0))


@pytest.mark.parametrize("shared", ["directory", "redis"])
def test_eight_ranks_tune_once_and_agree(lasting_kernels, shared, request):
    """Each rank's clock is made to favour a variant of its own, so that two that tuned would disagree."""
    remote = {"JITCACHE_REMOTE": request.getfixturevalue("redis").url} if shared == "redis" else {}
    ranks = python(
        """
        import contextlib, io, multiprocessing, pytest, test_tune
        from jitcache.aot.tune import search
        gate = multiprocessing.Barrier(8)

        def rank(number):
            out, rounded = io.StringIO(), search._rounded
            search._rounded = lambda time: rounded(1000 + time if number % 2 else 1e6 / (1 + time))
            search._IN_THE_RUNNING = 1000
            if "JITCACHE_REMOTE" in os.environ:  # each is a node of its own
                jitcache.configure(dir=f"{os.environ['TMPDIR']}/node{number}")
            layer = test_tune.Layer(pytest.MonkeyPatch(), None)
            gate.wait()
            with contextlib.redirect_stdout(out), pytest.raises(SystemExit, match="0"):
                test_tune.main([*test_tune.COMMAND, "--tune", "--json"])
            (shape,) = json.loads(out.getvalue())["gpus"][0]["shapes"]
            return jitcache.stats()["tunings"], shape["buckets"], layer.call().label

        with multiprocessing.get_context("fork").Pool(8) as pool:
            print(json.dumps(pool.map(rank, range(8), chunksize=1)))
        """,
        PYTHONPATH=f"{os.path.dirname(__file__)}:{os.path.dirname(os.path.dirname(__file__))}",
        JITCACHE_LOCAL_DIR="off",
        **remote,
    )
    assert sum(tuned for tuned, *_ in ranks) == 1
    assert all(each[1:] == ranks[0][1:] for each in ranks)
    assert ranks[0][2] == ranks[0][1][-1]["winner"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--tune"], 1, "--tune times kernels on this machine's GPU, but"),
        (["--tune", "--arch=61"], 2, "takes no --arch"),
        (["--max-tokens=8"], 2, "apply to --tune"),
        (["--tune", "--tp=2"], 2, "only --model"),
        (["--retune", "--check"], 2, "not with --retune"),
    ],
)
def test_it_says_why_it_cannot_tune_before_it_builds_anything(options, status, message, cache):
    assert message in cli("warmup", *options, status=status, CUDA_VISIBLE_DEVICES="").stderr
    assert not entry_files(cache)


def test_an_operator_with_no_choice_is_refused(layer):
    assert "nothing to tune here" in layer.run("warmup", "rmsnorm", "--tune", status=2).err


def test_each_of_a_models_layers_has_a_choice_a_right_guess_and_a_rival(lasting_cache, write):
    Emulated(61)
    device, found = devices.host().device(), {}
    model = Model(str(write("config.json", json.dumps(CONFIG | SMALL))), kv_cache_dtype=["fp8"])
    with cases.opened(device) as bench:
        for shape in model.shapes(device.sm):
            operator, dtype, (sizes,) = workloads.of(shape, device.sm, workloads.Limits(1, 20))
            case = cases.Case(bench, operator, dtype, sizes)
            decisions = search.Search(case, None, lambda: None).decisions
            assert all(len(each.eligible()) > 1 for each in decisions)
            assert case.fault_of(case.call) is None
            found[operator] = len(decisions), sorted(case.baselines())
    assert found == {
        "flash_attn_varlen_func": (1, ["copy", "flash"]),  # the only one that torch has for a CPU
        "fused_experts": (2, ["16-bit loop", "copy"]),
        "quantized_linear": (1, ["16-bit linear", "copy"]),
        "linear": (1, ["copy", "linear"]),
    }
