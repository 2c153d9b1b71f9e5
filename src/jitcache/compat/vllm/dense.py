"""vLLM's 16-bit linear layers on ours where cuBLAS is slow, and bfloat16 on the GPUs for which vLLM refuses it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import model
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.platforms import current_platform

from jitcache.aot.shapes import FIRST_WITH_BFLOAT16
from jitcache.compat.catalog.vllm import VLLM_ELEMENTWISE
from jitcache.compat.layers import dense
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover
from jitcache.compat.triton.pascal import turn_off_torch_compile


def install(part: Part, takeover: Takeover) -> None:
    for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        _replace_products(method, part, takeover)
    _allow_bfloat16(lambda: takeover.sm() < FIRST_WITH_BFLOAT16 and takeover.replaces(VLLM_ELEMENTWISE))


def _replace_products(method: Any, part: Part, takeover: Takeover) -> None:
    """Choose for each layer as it is loaded, so that torch.compile sees nothing of ours in the others."""
    theirs = method.process_weights_after_loading

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        theirs(self, layer)
        sm, is_head = takeover.sm(), isinstance(layer, VocabParallelEmbedding)  # which a tied head is
        if takeover.replaces(part) and dense.is_ours(sm, layer.weight[:1], layer.weight, is_head):
            self.apply = functools.partial(_apply, self, sm, is_head)

    method.process_weights_after_loading = process_weights_after_loading


def _apply(method: Any, sm: int, is_head: bool, layer: Any, x: Any, bias: Any = None) -> Any:
    if dense.is_ours(sm, x, layer.weight, is_head):
        return dense.linear(x, layer.weight, bias)
    return type(method).apply(method, layer, x, bias)


def _allow_bfloat16(is_widened: Callable[[], bool]) -> None:
    """Take bfloat16 if it is asked for, and in the place of float32 for the models that overflow in float16."""
    choose, check = model._get_and_verify_dtype, current_platform.check_if_supports_dtype

    @functools.wraps(choose)
    def choose_dtype(model_id: str, config: Any, dtype: Any, **keywords: Any) -> Any:
        chosen = choose(model_id, config, dtype, **keywords)
        if is_widened():
            chosen = torch.bfloat16 if (dtype, chosen) == ("auto", torch.float32) else chosen
            if chosen == torch.bfloat16:  # for which Inductor needs sm_80
                turn_off_torch_compile()
        return chosen

    def check_if_supports_dtype(cls: Any, dtype: Any) -> None:
        if not is_widened():
            check(dtype)

    model._get_and_verify_dtype = choose_dtype
    type(current_platform).check_if_supports_dtype = classmethod(check_if_supports_dtype)
