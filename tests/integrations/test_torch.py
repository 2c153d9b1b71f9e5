import pytest
import torch
from support import SCALE, python
from support.devices import on
from support.launchers import python_launches
from support.numerics import normal
from support.samples import SAMPLES
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import jitcache

rmsnorm = jitcache.ops.rmsnorm


@pytest.fixture(autouse=True)
def lenient(device):
    """torch copies and allocates tensors here, which a strict emulator would take for the host's."""
    if hasattr(device, "machine"):
        device.machine.strict = False
    torch.compiler.reset()


def calls_of(function):
    """The custom ops that a function's graph holds, with their real arguments."""
    calls = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "jitcache":
                calls.append((op, arguments))
            return op(*arguments, **keywords or {})

    def backend(graph, inputs):
        def run(*arguments):
            with Watch():
                return graph(*arguments)

        return run

    torch.compile(function, backend=backend, fullgraph=True)()
    return calls


@on(89)
@pytest.mark.parametrize("name", jitcache.ops.__all__)
def test_each_operator_passes_opcheck(device, name):
    operator, (arguments, keywords) = jitcache.get(name), SAMPLES[name](device)
    ((op, given),) = calls_of(lambda: operator(*arguments, **keywords))
    given = [each.nan_to_num() if isinstance(each, torch.Tensor) else each for each in given]
    assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


@on(89)
@pytest.mark.parametrize("name", jitcache.ops.__all__)
def test_each_operator_compiles_whole_and_matches_eager(device, name):
    def call(arguments, keywords):
        return jitcache.get(name)(*arguments, **keywords), arguments

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True)
    torch.testing.assert_close(compiled(*SAMPLES[name](device)), call(*SAMPLES[name](device)), rtol=0, atol=0)


TRACERS = {
    "make_fx": lambda function, *tensors: make_fx(function)(*tensors),
    "make_fx before dispatch": lambda function, *tensors: make_fx(function, pre_dispatch=True)(*tensors),
    "torch.jit.trace": lambda function, *tensors: torch.jit.trace(function, tensors, check_trace=False),
}


@on(89)
@pytest.mark.parametrize("name", jitcache.ops.__all__)
@pytest.mark.filterwarnings("ignore")  # torch.jit.trace has many of its own
def test_each_operator_is_in_a_tracers_graph(device, name):
    def sample(factor):
        (first, *others), keywords = SAMPLES[name](device)
        tensors = [device.put(first * factor), *(each for each in others if torch.is_tensor(each))]
        return tensors, others, keywords

    _, others, keywords = sample(1)

    def call(first, *tensors):
        given = iter(tensors)
        result = jitcache.get(name)(
            first, *(next(given) if torch.is_tensor(each) else each for each in others), **keywords
        )
        return tuple(each for each in tree_leaves([result, first, tensors]) if torch.is_tensor(each))

    expected = call(*sample(2)[0])  # C now knows the plan
    for trace in TRACERS.values():
        torch.testing.assert_close(trace(call, *sample(1)[0])(*sample(2)[0]), expected, rtol=0, atol=0)


@on(89)
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_a_tracer_refuses_a_bare_launch_and_records_it_in_a_custom_op(device, either_launcher, tracer):
    kernel, x = jitcache.from_source(SCALE), device.put(normal(64))

    def twice(x: torch.Tensor) -> torch.Tensor:
        kernel[1, 64](out := torch.empty_like(x), x, 2.0, 64)
        return out

    twice(x)
    with pytest.raises(jitcache.LaunchError, match=r"cannot see a kernel's launch.*custom_op"):
        TRACERS[tracer](twice, x)
    op = jitcache.custom_op("test::twice")(twice)
    assert torch.equal(TRACERS[tracer](lambda x: op(x), x)(x + 1), 2 * (x + 1))


class Layer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.norm = torch.nn.Parameter(weight), jitcache.get("rmsnorm")

    def forward(self, x):
        return self.norm(x, self.weight)


@on(89)
@pytest.mark.parametrize("compiled", [False, True])
def test_forward_works_on_parameters_and_backward_says_why_it_cannot(device, compiled):
    layer, x = Layer(device.put(normal(64))), device.put(normal(3, 64))
    with torch.no_grad():
        expected = [layer(x) for _ in range(3)][-1]
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert torch.equal(y, expected)
    with pytest.raises(jitcache.JitCacheError, match="jitcache::rmsnorm is for inference, and has no gradient"):
        (y + layer.weight).sum().backward()


@on(89)
def test_an_eager_call_skips_the_dispatcher(device):
    x = device.put(normal(3, 64))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rmsnorm(x, x[0].clone())
    assert not [event.name for event in profile.events() if "jitcache" in event.name]


@on(89)
def test_a_model_can_be_exported_and_run_on_meta_tensors(device):
    layer, x = Layer(device.put(normal(64))), device.put(normal(3, 64))
    with torch.no_grad():
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == x.shape


@on(89)
def test_one_exported_decode_serves_both_split_and_unsplit_lengths(device):
    class Decode(torch.nn.Module):
        def forward(self, q, k, q_ends, k_ends):
            return jitcache.ops.flash_attn_varlen_func(q, k, k, 1, q_ends, k.shape[0], k_ends)

    def sample(keys):
        q, k = (device.put(normal(tokens, 1, 64, dtype=torch.float16)) for tokens in (1, keys))
        return q, k, *(device.put(torch.tensor([0, end], dtype=torch.int32)) for end in (1, keys))

    dynamic = None, {0: torch.export.Dim("keys", max=1 << 20)}, None, None
    exported = torch.export.export(Decode(), sample(40), dynamic_shapes=dynamic).module()
    for keys in (40, 300):
        assert torch.equal(exported(*sample(keys)), Decode()(*sample(keys)))


@on(89)
@pytest.mark.parametrize("early", ["op = jitcache.get('rmsnorm'); import torch", "import torch; op = None"])
def test_the_very_first_call_can_be_inside_the_compiled_function(device, early):
    code = f"""
        assert "torch" not in sys.modules
        {early}
        x = torch.full((2, 8), 3.0, device="cuda" if torch.cuda.is_available() else "cpu")
        f = torch.compile(lambda x: (jitcache.ops.rmsnorm if op is None else op)(x, x[0]), fullgraph=True, backend="eager")
        print(round(f(x).mean().item(), 4))
    """
    assert python(code, **device.variables) == 3


@on(89)
def test_custom_op_makes_a_users_kernel_traceable(device):
    kernel = jitcache.from_source(SCALE)
    for _ in range(2):  # defining it again replaces it

        @jitcache.custom_op("test::scale", mutates=["out"])
        def scale(out: torch.Tensor, x: torch.Tensor, factor: float = 2.0):
            kernel[1, 64](out, x, factor, x.numel())

    def twice(x):
        scale(out := torch.empty_like(x), x)
        return out

    x = device.put(normal(64))
    assert torch.equal(torch.compile(twice, fullgraph=True, backend="aot_eager")(x), 2 * x)
    assert set(torch.library.opcheck(scale, (x.clone(), x, 3.0)).values()) == {"SUCCESS"}
    with pytest.raises(jitcache.JitCacheError, match="test::scale is for inference"):
        twice(x.requires_grad_()).sum().backward()


@on(89)
def test_custom_op_refuses_what_torch_compile_would_get_wrong(device):
    def annotated(out: torch.Tensor) -> None: ...

    for name, mutates, function, message in [
        ("scale", ["out"], annotated, "mylib::scale"),
        ("test::a", [], annotated, "would drop it"),
        ("test::b", ["output"], annotated, "output"),
        ("test::c", ["out"], lambda out: None, "annotation"),
    ]:
        with pytest.raises(jitcache.ArgumentError, match=message):
            jitcache.custom_op(name, mutates=mutates)(function)


@on(89)
@pytest.mark.parametrize("name", [name for name in jitcache.ops.__all__ if "topk" not in name])  # routers take only one
def test_one_meta_tensor_among_real_ones_is_refused(device, name):
    arguments, keywords = SAMPLES[name](device)
    positions = [position for position, each in enumerate(arguments) if torch.is_tensor(each)]
    if len(positions) == 1:
        keywords = {"out": jitcache.get(name)(*arguments)}
    for position in positions:
        mixed = [each.to("meta") if index == position else each for index, each in enumerate(arguments)]
        with pytest.raises(jitcache.ArgumentError, match="is a meta tensor"):
            jitcache.get(name)(*mixed, **keywords)


@on(89)
@pytest.mark.parametrize(
    ("change", "message"), [({"eps": None}, "eps must be a number, not None"), ({"out": [1]}, "out must be a torch")]
)
def test_a_wrong_type_beside_a_parameter_gets_our_error(device, change, message):
    x, weight = device.put(normal(3, 64)), torch.nn.Parameter(device.put(normal(64)))
    with pytest.raises(jitcache.ArgumentError, match=f"rmsnorm: {message}"):
        rmsnorm(x, weight, **change)


@on(89)
def test_overwriting_what_autograd_saved_is_torchs_error_from_either_launcher(device):
    x, weight, factor = device.put(normal(3, 64)), device.put(normal(64)), device.put(normal(64)).requires_grad_()
    for _ in range(2):
        saved = device.put(normal(3, 64))
        overwritten, only_read = (factor * saved).sum(), (factor * weight).sum()
        jitcache.ops.fused_add_rmsnorm(x, saved, weight)
        only_read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()
    assert python_launches() == 1
    with torch.inference_mode():  # such tensors have no version
        assert torch.equal(rmsnorm(x, weight), rmsnorm(x, weight))


@on(89)
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("inside", [False, True], ids=["made outside", "made inside"])
def test_a_bare_launch_under_torch_compile_is_a_graph_break(device, inside):
    made, graphs = jitcache.from_source(SCALE), []

    def function(x):
        y = x + 1
        (jitcache.from_source(SCALE) if inside else made)[1, 8](y, y, 2.0, 8)
        return y + 1

    compiled = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for value in range(3):
        assert compiled(device.put(torch.full((8,), float(value)))).tolist() == [2 * value + 3] * 8
    assert len(graphs) == 2
