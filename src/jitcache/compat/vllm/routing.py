"""vLLM's softmax and grouped routers. Its other routers are Triton's or torch's, or are refused by name."""

from jitcache.compat.vllm import dispatcher, grouped_topk, topk_softmax
from jitcache.compat.vllm.survey import Survey


def install(found: Survey) -> None:
    import vllm._moe_C_stable_libtorch  # noqa: F401  # it defines the ops

    dispatcher.replace({"_moe_C::topk_softmax": topk_softmax, "_moe_C::grouped_topk": grouped_topk})
