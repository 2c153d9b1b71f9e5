"""A real, small Llama."""

import pytest
import torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(dtype=torch.float32):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).eval(), AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
