"""Read what a Hugging Face model's folder says about it, without importing Transformers."""

import glob
import json
import os
from typing import Any

from jitcache.aot.decoders import WRAPPED
from jitcache.aot.quantization import Checkpoint, read_checkpoint
from jitcache.errors import ArgumentError, TemplateError
from jitcache.templates import text

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
# vLLM reads the first as it is, and the others for `--quantization`.
_BESIDE = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
_LARGEST_HEADER = 100_000_000  # of a safetensors file, by its specification


class Config:
    """A model's decoder, out of the wrappers around it."""

    def __init__(self, path: str) -> None:
        path = os.path.expanduser(path)
        if path.endswith(".gguf"):
            raise ArgumentError(f"{path} is a GGUF file, which jitcache cannot serve.")
        self.path = os.path.join(path, "config.json") if os.path.isdir(path) else path
        self.levels = [_read(self.path)]
        for name in _NESTED:
            if isinstance(inner := self.levels[-1].get(name), dict):
                self.levels.append(inner)
        self.fields = self.levels[-1]
        named = [level["model_type"] for level in self.levels if isinstance(level.get("model_type"), str)]
        if not named:
            raise ArgumentError(f"{self.path} has no model_type, so it is not a model's configuration.")
        self.family, self.outer_type = WRAPPED.get(named[-1], named[-1]), named[0]
        self.has_own_defaults = len(self.levels) == 1 and named[0] in WRAPPED  # not those of its decoder

    def get(self, kind: type, *names: str) -> Any:
        name = next((name for name in names if self.fields.get(name) is not None), None)
        value: Any = name and self.fields[name]
        if name and (type(self.fields[name]) is not kind or (kind is int and value <= 0)):
            raise ArgumentError(f"{self.path}: {name} must be a {'count' if kind is int else 'name'}, not {value!r}.")
        return value

    def anywhere(self, *names: str) -> list[Any]:
        return [level[name] for name in names for level in self.levels if level.get(name)]

    def quantization(self) -> Checkpoint:
        """Read the first quantisation settings that vLLM would find."""
        stated = [(self.path, each) for each in self.anywhere("quantization_config", "compression_config")]
        for path, settings in stated or [(each, _read(each)) for each in self._beside(*_BESIDE)[:1]]:
            try:
                return read_checkpoint(settings)
            except (AttributeError, TypeError, ValueError):
                return Checkpoint(refusals=[f"jitcache cannot make sense of the quantisation settings in {path}."])
        return Checkpoint()

    def tensor_names(self) -> list[str]:
        """List the checkpoint's tensors. The list is empty if its files are absent or unreadable."""
        for index in self._beside("model.safetensors.index.json"):
            return list(_read(index).get("weight_map") or ())
        names: list[str] = []
        for path in self._beside("*.safetensors"):
            try:
                with open(path, "rb") as file:
                    names += json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)))
            except (OSError, TypeError, ValueError):  # such as the pointer that Git LFS leaves in a file's place
                return []
        return names

    def _beside(self, *patterns: str) -> list[str]:
        folder = glob.escape(os.path.dirname(self.path))
        return [path for each in patterns for path in glob.glob(os.path.join(folder, each))]


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(text.read(path))
    except TemplateError as error:
        raise ArgumentError(f"{error.args[0]} --model takes a local directory or config.json.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ArgumentError(f"{path} is not a model's configuration.")
    return config
