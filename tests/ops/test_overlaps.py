import pytest
import torch
from support.devices import on
from support.samples import SAMPLES

import jitcache

# Each operator's keyword for its output, or else the positions of the arguments that it writes.
WRITTEN = dict.fromkeys(set(jitcache.ops.__all__) - {"residual_norm", "topk_softmax", "topk_sigmoid"}, ("out",)) | {
    "fused_add_rmsnorm": (0, 1),
    "gemma_fused_add_rmsnorm": (0, 1),
    "rotary_embedding": (1, 2),
    "reshape_and_cache_flash": (2, 3),
}


def inside(memory, offset, like):
    return memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


@on(89)
@pytest.mark.parametrize("name", sorted(WRITTEN))
def test_no_output_may_overlap_any_other_argument(device, name):
    operator, (arguments, keywords) = jitcache.get(name), SAMPLES[name](device)
    given, memory = dict(enumerate(arguments)), device.put(torch.zeros(1 << 17, dtype=torch.uint8))
    if WRITTEN[name] == ("out",):
        result = operator(*arguments, **keywords)
        given["out"] = result[0] if isinstance(result, tuple) else result
    for written in WRITTEN[name]:
        for other in (key for key, value in given.items() if torch.is_tensor(value) and key != written):
            changed = given | {written: inside(memory, 0, given[written]), other: inside(memory, 16, given[other])}
            out = {"out": changed.pop("out")} if "out" in changed else {}
            with pytest.raises(jitcache.ArgumentError, match="overlaps"):
                operator(*changed.values(), **keywords, **out)
