"""What `jitcache run` does about a binary that cannot run."""

import glob
import os
import re

from jitcache.compat.catalogue import PLUGIN_VLLM, REDIRECTED_VLLMS, REDIRECTS, VLLM_OPS, has_vllm_plugin
from jitcache.doctor.advice import Cure
from jitcache.doctor.findings import Finding
from jitcache.wording import listed

_VLLM = re.compile(r"(.*)/vllm/(?:vllm_flash_attn/)?(_[^/]*)$")
_FIRST_PLUGIN_VLLM = (0, 20)  # earlier ones have `_C`
_REDIRECT_FIRST_SM = 80  # below it, those vLLMs choose attention backends that are not redirected

_ATTENTION = Cure(("flash_attn_varlen_func",), ("attention",), "MLA, or attention over an FP8 KV cache")
_PLUGIN = {
    "_vllm_fa2_C": _ATTENTION,
    "_vllm_fa3_C": _ATTENTION,
    "_C_stable_libtorch": Cure(
        tuple(name.rpartition("::")[2] for name in VLLM_OPS),
        ("norms", "activations", "rotary", "KV write", "quantised linear layers"),
        "custom all-reduce",
    ),
    "_moe_C_stable_libtorch": Cure(("topk_softmax", "grouped_topk", "fused_experts"), ("MoE layers",), "4-bit experts"),
}
_PARTS = {"norm": "norms", "_ln_": "layer norm", "_and_mul": "activations", "rotary": "rotary", "cache": "KV write"}


def cure_of(finding: Finding) -> Cure:
    path, sm = finding.binary.path, finding.where.target.sm
    if not (vllm := _VLLM.fullmatch(path)):
        return _redirected(path)
    version, module = _vllm_version(vllm[1]), vllm[2].partition(".")[0]
    is_redirected = _is_redirected(version, vllm[1])
    if is_redirected and sm < _REDIRECT_FIRST_SM:
        return Cure(caveat=f"Below sm_80, `jitcache run` serves vLLM {PLUGIN_VLLM} and not this version.")
    cure = _redirected(path) if is_redirected else _PLUGIN.get(module, Cure())
    tried = (*REDIRECTED_VLLMS, PLUGIN_VLLM)
    if cure.functions and version and version not in tried:
        return cure._replace(caveat=f"It has been tried on vLLM {listed(tried)}, and not on {version}.")
    if cure.functions and sm < 75:
        return cure._replace(caveat="It needs torch's cu126 build here, which has not been tried beside this vLLM.")
    return cure


def _redirected(path: str) -> Cure:
    redirects = [each for each in REDIRECTS.values() if re.search(each.pattern, path)]
    if not redirects:
        return Cure()
    functions = tuple(name.rpartition("::")[2] for each in redirects for name in each.functions)
    parts = (next((part for word, part in _PARTS.items() if word in name), "attention") for name in functions)
    return Cure(functions, tuple(dict.fromkeys(parts)), ", nor ".join(each.left for each in redirects if each.left))


def _vllm_version(root: str) -> str | None:
    """From the name of the wheel, or of the metadata beside the package."""
    names = [root] if root.endswith(".whl") else glob.glob(os.path.join(glob.escape(root), "vllm-*.dist-info"))
    match = re.match(r"vllm-(\d+\.\d+(?:\.\d+)?)", os.path.basename(names[0])) if names else None
    return match[1] if match else None


def _is_redirected(version: str | None, root: str) -> bool:
    """Whether this vLLM is served by the redirect, and not by the plugin."""
    if root.endswith(".whl"):
        return version is not None and tuple(map(int, version.split(".")[:2])) < _FIRST_PLUGIN_VLLM
    return not has_vllm_plugin(os.path.join(root, "vllm"))
