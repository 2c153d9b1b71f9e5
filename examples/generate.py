"""Generate text with a real Llama whose norms, activation and attention are jitcache's, compiling nothing meanwhile.

It needs torch and transformers. Without a GPU, run it with JITCACHE_EMULATE=sm_61, at some seconds for each token.
"""

import argparse
import subprocess
import sys

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import jitcache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=8)
options = parser.parse_args()

config = hf_hub_download(NAME, "config.json")
subprocess.run([sys.executable, "-m", "jitcache", "warmup", "--model", config], check=True)
jitcache.freeze("error")

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = jitcache.patch(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device))
prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)[0]))
