"""A real, small Llama."""

import pytest
import torch

from support import CARRIED

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAVED_NORMS = CARRIED / "smollm2-norms.pt"


def load(dtype=torch.float32):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).eval(), AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


def norms():
    """The input, weight and eps of each of the model's norms, on a real prompt. The GPU kit carries them."""
    if _SAVED_NORMS.exists():
        return torch.load(_SAVED_NORMS)
    model, tokenizer = load()
    seen = []
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.register_forward_pre_hook(lambda m, x: seen.append((x[0], m.weight.detach(), m.variance_epsilon)))
    with torch.no_grad():
        model(**tokenizer("No kernel image is available for execution on the device.", return_tensors="pt"))
    return seen


def save_norms():
    torch.save(norms(), _SAVED_NORMS)
