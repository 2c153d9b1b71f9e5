"""The decoders whose layers the operators cover, with Transformers' defaults for what a config.json leaves out."""

from typing import NamedTuple

RMS = ("rmsnorm", "fused_add_rmsnorm")
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4")  # by their model_type


class Decoder(NamedTuple):
    hidden_size: int = 0
    num_attention_heads: int = 0
    head_dim: int | None = None  # None: it follows from those two
    activation: str | None = "silu"
    norms: tuple[str, ...] = RMS
    is_neox: tuple[bool, ...] = (True,)
    router: str | None = None  # of its experts: "softmax", "sigmoid", or another that the server computes itself
    global_head_dim: int | None = None  # of the layers without a window, if that differs
    linear_head_dim: int | None = None  # of the keys and values of its gated delta rule


_GEMMA = Decoder(2304, 8, 256, "gelu_pytorch_tanh", ("gemma_rmsnorm", "gemma_fused_add_rmsnorm"))
_QWEN3_NEXT = Decoder(2048, 16, 256, norms=_GEMMA.norms, router="softmax", linear_head_dim=128)
_LAYERNORM, _INTERLEAVED = ("layernorm",), (False,)

DECODERS = {
    **dict.fromkeys(
        (
            "llama",
            "mistral",
            "ministral",
            "qwen2",
            "olmo2",
            "olmo3",
            "granite",
            "exaone4",
            "hunyuan_v1_dense",
            "hyperclovax",
        ),
        Decoder(4096, 32),
    ),
    **dict.fromkeys(("qwen3", "qwen3_vl_text", "ministral3", "molmo2_text"), Decoder(4096, 32, 128)),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), Decoder(8192, 64)),
    "cwm": Decoder(6144, 48, 128),
    "phi3": Decoder(3072, 32),
    "seed_oss": Decoder(4096, 80, 128),
    "smollm3": Decoder(2048, 16),
    **dict.fromkeys(("gemma2", "gemma3_text", "vaultgemma"), _GEMMA),
    "gemma4_text": _GEMMA._replace(norms=RMS, global_head_dim=512),
    "granite_swa": Decoder(2560, 20),
    "gemma": _GEMMA._replace(hidden_size=3072, num_attention_heads=16),
    **dict.fromkeys(("glm", "glm4"), Decoder(4096, 32, 128, is_neox=_INTERLEAVED)),
    "glm4v_text": Decoder(4096, 32, is_neox=_INTERLEAVED),
    "ernie4_5": Decoder(1024, 16, 128, is_neox=_INTERLEAVED),
    "helium": Decoder(2560, 20, 128, is_neox=_INTERLEAVED),
    **dict.fromkeys(("cohere", "cohere2"), Decoder(8192, 64, norms=_LAYERNORM, is_neox=_INTERLEAVED)),
    "olmo": Decoder(4096, 32, norms=_LAYERNORM),
    "stablelm": Decoder(2560, 32, norms=_LAYERNORM),
    **dict.fromkeys(
        ("mixtral", "granitemoe", "granitemoeshared", "hunyuan_v1_moe", "flex_olmo"),
        Decoder(4096, 32, router="softmax"),
    ),
    **dict.fromkeys(("qwen2_moe", "qwen3_vl_moe_text", "olmoe"), Decoder(2048, 16, router="softmax")),
    "qwen3_moe": Decoder(2048, 32, router="softmax"),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), _QWEN3_NEXT),
    "qwen3_5_text": _QWEN3_NEXT._replace(hidden_size=4096, router=None),
    "mellum": Decoder(2304, 32, 128, router="softmax"),
    **dict.fromkeys(("glm4_moe", "glm4v_moe_text"), Decoder(4096, 96, router="sigmoid")),
    "dots1": Decoder(4608, 32, router="sigmoid"),
    "exaone_moe": Decoder(4096, 32, router="sigmoid"),
    "minimax_m2": Decoder(3072, 48, 128, router="sigmoid"),
    "ernie4_5_moe": Decoder(2560, 20, is_neox=_INTERLEAVED, router="biased softmax"),
    "phimoe": Decoder(4096, 32, norms=_LAYERNORM, router="sparse mixer"),
}

# The decoder of a multimodal model whose text_config does not name one.
WRAPPED = {
    **dict.fromkeys(
        ("llava", "llava_next", "llava_next_video", "vipllava", "video_llava", "idefics3", "smolvlm"), "llama"
    ),
    **dict.fromkeys(("llava_onevision", "internvl", "got_ocr2", "ovis2", "fast_vlm"), "qwen2"),
    **dict.fromkeys(("mistral3", "idefics2"), "mistral"),
    **dict.fromkeys(("aya_vision", "cohere2_vision"), "cohere2"),
    "paligemma": "gemma",
    **{
        name: f"{name}_text"
        for name in (
            *("gemma3", "gemma4", "glm4v", "glm4v_moe", "molmo2"),
            *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        )
    },
}
