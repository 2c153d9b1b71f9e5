"""SGLang's gated delta rule on ours. Its convolution, its gated norm and speculative decoding stay in Triton."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

from jitcache.compat.layers import delta_rule
from jitcache.compat.sglang.hooks import Hooks
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover


def install(part: Part, takeover: Takeover) -> None:
    Hooks(part, takeover).around("sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend.__init__", _initialise)


def _initialise(theirs: Callable[..., None], backend: Any, model_runner: Any) -> None:
    theirs(backend, model_runner)
    pool, dispatcher = model_runner.req_to_token_pool.mamba_pool, backend.kernel_dispatcher
    states = pool.mamba_cache.temporal
    if backend.enable_mis or pool.enable_linear_replayssm:  # which need more of a kernel than the rule
        return
    if delta_rule.can_serve(states.shape[-1], states.shape[-2], states.dtype):
        for phase in ("decode_kernel", "extend_kernel"):
            if type(getattr(dispatcher, phase)) is TritonGDNKernel:
                setattr(dispatcher, phase, Kernel(backend.mamba_chunk_size))


class Kernel(TritonGDNKernel):
    """The keywords that are passed over belong to SGLang's other kernels."""

    supports_track_state_snapshot = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def packed_decode(
        self, mixed_qkv: Any, a: Any, b: Any, *, scale: float, ssm_states: Any, cache_indices: Any, **others: Any
    ) -> Any:
        return delta_rule.decode_packed(mixed_qkv, a, b, ssm_states, cache_indices, scale=scale, **_gating(**others))

    def decode(self, *inputs: Any, ssm_states: Any, cache_indices: Any, query_start_loc: Any, **others: Any) -> Any:
        q, k, v, a, b = inputs
        return delta_rule.decode(q, k, v, a, b, ssm_states, query_start_loc, cache_indices, **_gating(**others))

    def extend(
        self,
        *inputs: Any,
        ssm_states: Any,
        cache_indices: Any,
        query_start_loc: Any,
        track_state: Any = None,
        track_chunk_idx: Any = None,
        **others: Any,
    ) -> tuple[Any, None, None]:
        offsets = None if track_state is None else track_chunk_idx * self.chunk_size
        out = delta_rule.prefill(
            inputs, ssm_states, query_start_loc, cache_indices, track_state, offsets, use_qk_l2norm=True
        )
        return out, None, None


def _gating(A_log: Any, dt_bias: Any, **others: Any) -> dict[str, Any]:
    return {"A_log": A_log.data, "dt_bias": dt_bias.data, "use_qk_l2norm": True}
