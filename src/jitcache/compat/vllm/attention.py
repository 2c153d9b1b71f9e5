"""An attention backend for vLLM, which takes the place of FLASH_ATTN."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm import _custom_ops
from vllm.model_executor.models.config import Gemma4Config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.vllm_flash_attn import flash_attn_interface

from jitcache import log, ops
from jitcache.aot.quantization import FP8_CACHES
from jitcache.aot.shapes import FIRST_WITH_BFLOAT16
from jitcache.compat import switch, vllm
from jitcache.compat.catalog.vllm import VLLM_ELEMENTWISE
from jitcache.compat.layers.attention import NO_SCALES, Batch, PagedAttention, supports_head_size
from jitcache.compat.signatures import refuse
from jitcache.compat.stack import PASCAL, Part
from jitcache.compat.takeover import Takeover
from jitcache.errors import UnsupportedDeviceError

_HEAD_FOR_TRITON_ON_PASCAL = 256  # a larger one needs more shared memory than Pascal has


def install(part: Part, takeover: Takeover) -> None:
    # Vision encoders call this function themselves once they see that FLASH_ATTN runs.
    is_swapped = functools.partial(takeover.replaces, part)
    switch.attach(flash_attn_interface, "flash_attn_varlen_func", vllm.flash_attn_varlen_func, is_swapped)
    choose = current_platform.get_attn_backend_cls

    def get_attn_backend_cls(cls: Any, /, selected_backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if takeover.is_last_resort(VLLM_ELEMENTWISE):
            _refuse_what_no_backend_serves(attn_selector_config, takeover)
        register()
        return choose(selected_backend, attn_selector_config, **others)

    def register() -> None:
        if is_swapped():
            register_backend(AttentionBackendEnum.FLASH_ATTN, f"{__name__}.Backend")
        else:
            AttentionBackendEnum.FLASH_ATTN.clear_override()

    type(current_platform).get_attn_backend_cls = classmethod(get_attn_backend_cls)
    register()
    _keep_for_gemma_4(is_swapped)


def _keep_for_gemma_4(is_swapped: Callable[[], bool]) -> None:
    """vLLM gives that model Triton's attention, because its own FLASH_ATTN has no heads of 512."""
    theirs = Gemma4Config.verify_and_update_config

    def verify_and_update_config(vllm_config: Any) -> None:
        if not is_swapped() or vllm_config.model_config.is_mm_prefix_lm:
            theirs(vllm_config)

    Gemma4Config.verify_and_update_config = staticmethod(verify_and_update_config)


def _refuse_what_no_backend_serves(asked: Any, takeover: Takeover) -> None:
    """vLLM's other backends would take these, and fail later with an error that names no cause."""
    if not Backend.supports_dtype(asked.dtype):
        raise UnsupportedDeviceError(f"jitcache has no {asked.dtype} attention. Leave --dtype out.")
    if not Backend.supports_kv_cache_dtype(asked.kv_cache_dtype):
        raise UnsupportedDeviceError(f"jitcache has no {asked.kv_cache_dtype} KV cache. Pass --kv-cache-dtype fp8.")
    if asked.use_per_head_quant_scales:
        raise UnsupportedDeviceError("jitcache has no FP8 KV cache with a scale for each head.")
    if asked.use_mla:
        raise UnsupportedDeviceError("jitcache has no multi-head latent attention (MLA), and vLLM's cannot run here.")
    beyond_triton = {
        f"heads of {asked.head_size}": asked.head_size > _HEAD_FOR_TRITON_ON_PASCAL and takeover.replaces(PASCAL),
        "bfloat16": asked.dtype == torch.bfloat16 and takeover.sm() < FIRST_WITH_BFLOAT16,
        "an FP8 KV cache": asked.kv_cache_dtype in FP8_CACHES and takeover.sm() < FIRST_WITH_BFLOAT16,
    }
    if lacking := next((name for name, is_needed in beyond_triton.items() if is_needed), None):
        theirs = f"and vLLM's cannot run on this GPU with {lacking}."
        if asked.use_mm_prefix:
            ours = "jitcache has no attention that is bidirectional within an image's tokens"
            raise UnsupportedDeviceError(f"{ours}, {theirs} To serve text alone, pass --language-model-only.")
        if not supports_head_size(asked.head_size):
            raise UnsupportedDeviceError(f"jitcache has no attention with heads of {asked.head_size}, {theirs}")


class Builder(AttentionMetadataBuilder):
    # A graph fixes the longest query. The kernels read every other length from the device.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        batch = common_attn_metadata
        # The batch's other masks follow from the configuration, for which vLLM has passed this backend over.
        if not isinstance(batch.causal, bool):
            raise UnsupportedDeviceError("jitcache has no attention that is causal for only some requests.")
        if any((batch.mm_req_doc_ranges or {}).values()):
            raise UnsupportedDeviceError("jitcache has no attention that is bidirectional within an image's tokens.")
        return Batch(
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.query_start_loc,
            batch.max_seq_len,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
        )


class Impl(PagedAttention, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
    ) -> None:
        super().__init__(scale, sliding_window, alibi_slopes, logits_soft_cap)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.sinks, self.is_fp8 = sinks, kv_cache_dtype in FP8_CACHES

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        """Write keys and values to the cache, through vLLM's op unless the cache is in FP8."""
        (keys, values), scales = self._pages(kv_cache), (layer._k_scale, layer._v_scale)
        if self.is_fp8:
            ops.reshape_and_cache_flash(key, value, keys, values, slot_mapping, *scales)
        else:
            _custom_ops.reshape_and_cache_flash(key, value, keys, values, slot_mapping, self.kv_cache_dtype, *scales)

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Batch | None,
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        if output_scale is not None or output_block_scale is not None:
            refuse("attention", output_scale=True)
        if attn_metadata is None:  # a profiling run, before there is a cache
            return output.zero_()
        keys, values = self._pages(kv_cache)
        scales = (layer._k_scale, layer._v_scale) if self.is_fp8 else NO_SCALES
        return self.attend(query, keys, values, attn_metadata, output, scales, self.sinks)

    def _pages(self, kv_cache: Any) -> Any:
        """The cache is (blocks, heads, page, 2 * head_size), with each key beside its value."""
        pages = getattr(kv_cache, "jitcache_pages", None)
        if pages is None or pages[0].data_ptr() != kv_cache.data_ptr():
            # Views take longer to make than a launch. Kept on the cache, they are freed with it.
            typed = kv_cache.data.view(torch.float8_e4m3fn) if self.is_fp8 else kv_cache.data
            pages = kv_cache.jitcache_pages = typed.transpose(1, 2).split(self.head_size, -1)
        return pages


class Backend(AttentionBackend):
    """Attention for decoders, which is all that the base class claims by default."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "FLASH_ATTN"  # vLLM looks it up in its enum

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return supports_head_size(head_size)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        """vLLM passes over a backend that gives reasons, and takes the next."""
        reasons: list[str] = super().validate_configuration(**asked)
        if reasons:
            message = f"jitcache's attention does not fit this model ({', '.join(reasons)}), so vLLM looks for another."
            log.warn_once(message, message)
        return reasons
