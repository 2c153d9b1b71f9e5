"""On every known SM and at real sizes, what an operator chooses compiles, fits, and is what warmup builds."""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch
from support import cli, cli_json, pinned_nvrtc, spy
from support.devices import emulate
from support.samples import BlankFactory

import jitcache
from jitcache import ops
from jitcache.aot import selecting, warmup
from jitcache.artifacts.artifact import metadata_of
from jitcache.compiler import gpus, toolchain
from jitcache.compiler.gpus import F16_MMA, DeviceCaps
from jitcache.ops.framework.variants import Variant, select
from jitcache.ops.registry import BUILTINS
from jitcache.runtime import devices

KNOWN_SMS = sorted(sm for sm in toolchain.listed_sms((12, 9)) | toolchain.listed_sms((13, 5)) if sm >= 60)
MAIN_SMS = (60, 61, 70, 75, 80, 89, 90, 100, 120)  # each of the others compiles the same source as one of these
DTYPE = torch.bfloat16


def sweep(sm):
    for tokens, offset in itertools.product((1, 16, 300), (0, 1)) if sm in MAIN_SMS else [(300, 0)]:
        for name, builtin in BUILTINS.items():
            if offset and name == "gated_delta_rule":  # one kernel takes any inputs, and the state must be aligned
                continue
            yield from ((name, builtin.sample(BlankFactory(DTYPE, offset), tokens, *sizes)) for sizes in builtin.real)
    for tokens in (1, 2, 9, 17, 64, 1024) if sm in MAIN_SMS else ():  # the largest documented layer, in each tile
        yield "quantized_linear", BUILTINS["quantized_linear"].sample(BlankFactory(DTYPE), tokens, 1024, 262_144, "FP8")


@pytest.mark.parametrize("sm", KNOWN_SMS)
def test_each_choice_compiles_fits_and_is_warmed(sm, lasting_cache):
    if sm not in toolchain.listed_sms((12, 9)) | toolchain.listed_sms((13, 0)):
        jitcache.configure(nvrtc=pinned_nvrtc("13.5"))
    emulate(sm)
    with spy.planned() as planned:
        for name, sample in sweep(sm):
            sample.outputs(jitcache.get(name))

    device = devices.host().device()
    warmed = {job.kernel for job in warmup.plan(warmup.selections([], {"dtype": DTYPE}), [device.destination])}
    chosen = {launch.kernel for launch in planned}
    assert chosen <= warmed
    if sm == 60:  # it has fast float16 arithmetic and sm_61 has not, so their GEMV and decode are different code
        assert any(launch.kernel.source.name == "attention_decode" for launch in planned)
        assert any("GemmConfig<1," in launch.kernel.source.entry.replace(" ", "") for launch in planned)
    with device.entered() as context:
        for launch in planned:
            function = launch.kernel.load(context, 0)
            function.check(launch.config)
            assert function.artifact.target.sm == sm
            static = metadata_of(function.artifact).resources["shared_bytes"]
            assert static + launch.config.shared_bytes <= gpus.shared_memory_limit(sm)


def test_a_warmup_for_the_oldest_gpu_builds_even_the_helpers_of_variants_that_it_lacks(lasting_cache):
    jobs = warmup.plan(warmup.selections([], {"dtype": DTYPE}), warmup.destinations(60))
    one_of_each = {job.kernel.source.name: job for job in jobs}
    assert "scale_inputs" in one_of_each
    assert all(job.fetch().cubin for job in one_of_each.values())


@pytest.mark.parametrize("name", ops.__all__)
def test_every_list_of_candidates_ends_in_a_variant_that_needs_nothing(name):
    operator = jitcache.get(name)
    for settings in operator.combinations({}):
        for candidates in operator.candidates(**settings):
            assert (candidates[-1].when, candidates[-1].unsupported_reason(DeviceCaps.of(60))) == ((), None)


def test_on_an_l4_the_hopper_variant_is_passed_over_with_its_reason_and_refused_outright(lasting_cache):
    def verdicts(gpu):
        rows = [
            row
            for row in cli_json("list", "--arch", gpu)["choices"]
            if row["settings"].get("fp8") and "up to 16 tokens" in row["when"]
        ]
        return {row["variant"].partition(",")[0]: row["passed_over"] for row in rows}

    assert verdicts("L4").items() > {("Hopper's deep pipeline", "needs sm_90"), ("FP8 tensor cores", None)}
    assert verdicts("H100")["Hopper's deep pipeline"] is None
    assert re.search("passed over +grouped_gemm +Hopper's deep pipeline", cli("list", "--arch", "L4").stdout)
    assert len(jitcache.warmup("fused_experts", arch="H100", variant="hopper", dtype=DTYPE, fp8=True)) == 2
    with pytest.raises(
        jitcache.UnsupportedDeviceError, match=r"Hopper's deep pipeline.*needs sm_90, so it cannot run on sm_89"
    ):
        jitcache.warmup("fused_experts", arch="L4", variant="hopper")


TENSOR_CORES = Variant("tensor cores", "rmsnorm", {"Vectorized": True}, needs=(F16_MMA,))
CUDA_CORES = Variant("CUDA cores", "rmsnorm", {"Vectorized": False})


def built(arch, **settings):
    operator = SimpleNamespace(combinations=lambda given: [{}], candidates=lambda: [[TENSOR_CORES, CUDA_CORES]])
    selection = selecting.of_operator(operator, settings)
    kernels = [job.kernel for job in warmup.plan([selection], warmup.destinations(arch))]
    return [each for each in (TENSOR_CORES, CUDA_CORES) if each.kernel in kernels]


def test_a_turing_gpu_without_tensor_cores_selects_cuda_cores_and_a_warmup_serves_both_kinds():
    emulate("T4, GTX 1660 Ti")
    chosen = [select([TENSOR_CORES, CUDA_CORES], device.caps, set()) for device in devices.host().devices]
    assert chosen == built("75") == built("T4") == [TENSOR_CORES, CUDA_CORES]
    assert built("70") == [TENSOR_CORES]


def test_part_of_a_label_builds_those_of_its_variants_that_can_run():
    assert built("80", variant="Cores") == [TENSOR_CORES, CUDA_CORES]
    assert built("61", variant="cores") == built("80", variant="cudacores") == [CUDA_CORES]
