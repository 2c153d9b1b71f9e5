"""What the plugin does to the unedited SGLang wheel on each GPU, without starting a server."""

import re
import sys
import textwrap

from stacks.launching import environment
from support import cli, finish, start

LOAD = "import sys, torch, sglang.srt.plugins; sglang.srt.plugins.load_plugins()\n"


def run(code, gpus):
    return cli("run", "--", sys.executable, "-c", LOAD + textwrap.dedent(code), **environment(gpus))


def test_where_its_own_kernels_run_nothing_is_touched():
    code = "assert [name for name in sys.modules if 'compat.sglang.' in name] == ['jitcache.compat.sglang.plugin']"
    printed = run(code, "A100,H100,L4,RTX 5090").stderr
    assert re.search(r"nothing is swapped on .*sm_80.*sm_90.*sm_89.*sm_120", printed)


def test_without_jitcache_run_the_plugin_does_nothing():
    finish(start("-c", LOAD + "assert 'jitcache.compat.sglang' not in sys.modules", **environment("V100")))


def test_a_t4_keeps_the_kernels_that_can_be_built_for_it():
    code = """
        from sglang.kernels.jit.utils import load_jit
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
        from sglang.srt.layers.quantization import get_quantization_config
        assert "jitcache" not in ATTENTION_BACKENDS and "jitcache.compat.sglang.elementwise" not in sys.modules
        assert get_quantization_config("gptq_marlin").__module__.startswith("jitcache.")
        assert torch._C._dispatch_has_kernel_for_dispatch_key("sgl_kernel::moe_align_block_size", "BackendSelect")
    """
    swapped = re.findall(r"(?m)^  (.*), because ", run(code, "T4").stderr)
    assert swapped == ["quantised linear layers; experts; all-reduce, with NCCL's", "gated delta rule"]


def test_each_kernel_that_cannot_run_or_be_built_is_replaced_or_refused():
    code = """
        import flashinfer, jitcache, pytest
        from sglang.kernels.ops.kvcache import kvcache
        names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sgl_kernel::")]
        has = torch._C._dispatch_has_kernel_for_dispatch_key
        assert len(names) > 50
        print(*sorted(name.partition("::")[2] for name in names if not has(name, "BackendSelect")))
        x = torch.ones(2, 2, 64, device="cuda", dtype=torch.float16)
        for name, call in {
            "SGLang's op sgl_kernel::moe_sum": lambda: torch.ops.sgl_kernel.moe_sum(x, x[0]),
            "op sgl_kernel::apply_token": lambda: torch.ops.sgl_kernel.apply_token_bitmask_inplace_cuda(x, x),
            "SGLang's kernel kvcache": lambda: kvcache._jit_kvcache_module(256, 256, 0),
            "FlashInfer's kernel sampling": flashinfer.sampling.get_sampling_module,
        }.items():
            with pytest.raises(jitcache.UnsupportedDeviceError, match=name):
                call()
    """
    launch_no_kernel = (
        "dispose get_device_accessible_ptr get_graph_buffer_ipc_meta meta_size register_buffer register_graph_buffers"
        " weak_ref_tensor"
    )
    assert run(code, "V100").stdout.splitlines()[-1] == launch_no_kernel


def test_a_hook_that_sglang_drops_stops_the_server():
    code = "from sglang.srt.plugins.hook_registry import HookRegistry as R; R._apply_target = None\n" + LOAD
    process = start("-m", "jitcache", "run", "--", sys.executable, "-c", code, **environment("V100"))
    printed = process.communicate()[1]
    assert process.returncode == 1
    assert re.search(r"(?s)but NOT norms.*could not be refused.*did not apply the hook on .*load_jit", printed)
