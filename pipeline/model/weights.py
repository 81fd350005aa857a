"""Which stored weights the native engine reads correctly: plain ones, and FP8 that it expands while loading.

transformers skips whatever it doesn't understand, be it an adapter, a kind of quantisation or a single tensor. The
model then loads, and writes the wrong text. This module needs no torch, so the driver can refuse early.
"""

import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from ..config.sections import Model
from ..errors import JobError
from .files import TensorHeader, read_json, tensor_names

ADAPTER_CONFIG = "adapter_config.json"
FP8_KEY_MAPPING = {r"\.weight_scale$": ".weight_scale_inv"}  # to the name that transformers looks for
USE_A_SERVER = "Run it with `backend: vllm`"

_FP8_METHODS = ("fp8", "mxfp8", "compressed-tensors")
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")  # each is multiplied with its weight
_QUANTIZED_TENSOR = re.compile(r"\.(weight_scale\w*|weight_packed|qweight|qzeros|scales|SCB|absmax)$")
# Tensors that transformers may leave out, since the text doesn't depend on them.
_HARMLESS_TENSOR = re.compile(
    r"""(^|\.)(
        (vision|visual|audio|image|video|multi_modal|mm|embed_vision|embed_audio)(_\w+)?\..*  # other modalities
      | (mtp\w*|medusa_head|v_head|value_head|score)\..*  # heads for drafting or training
      | inv_freq | position_ids | masked_bias | causal_mask | (attn|attention)\.bias  # buffers that old versions saved
      | (input|output|activation|q|k|v|kv|prob)_(scale|zero_point)  # for FP8 activations, which we don't round
    )$""",
    re.VERBOSE,
)
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def adapter_error(name: str) -> JobError:
    return JobError(
        f"{name} holds an adapter ({ADAPTER_CONFIG}), which Redraft doesn't apply. Merge it into its base model with "
        "peft's merge_and_unload(), save that and the tokenizer in a new folder, and name that folder."
    )


def refuse_adapter(settings: Model) -> None:
    if read_json(settings, ADAPTER_CONFIG):
        raise adapter_error(settings.name)


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of a config.json, or of the text model that it wraps."""
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def require_supported_quantization(settings: Model, config: Mapping[str, Any]) -> None:
    """Goes by the config, which is the content of config.json, and by the tensors' names. It downloads no weights."""
    quantization = quantization_of(config)
    if quantization and quantization.get("quant_method") not in _FP8_METHODS:
        raise _unsupported(settings, f"are quantised with {quantization.get('quant_method') or 'an unnamed method'}")
    if problem := _compressed_tensors_problem(quantization):
        raise _unsupported(settings, problem)
    if not quantization and (read_json(settings, "hf_quant_config.json").get("quantization") or {}).get("quant_algo"):
        raise _unsupported(settings, "are quantised with modelopt")

    scales = _SCALE_NAMES if quantization else ()
    for name in tensor_names(settings):
        if (match := _QUANTIZED_TENSOR.search(name)) and match[1] not in scales and not _HARMLESS_TENSOR.search(name):
            raise _unsupported(settings, f"are quantised in a way that config.json doesn't describe (see {name})")
    if quantization and not find_spec("accelerate"):
        raise JobError(
            f"The model {settings.name} has FP8 weights, which transformers reads only with accelerate. "
            "Install Redraft with its 'fp8' extra: pip install 'redraft[fp8]', or '.[fp8]' in its folder."
        )


def as_fp8_blocks(quantization: Mapping[str, Any]) -> dict[str, Any]:
    """A `quantization_config` with which transformers expands the weights as it loads them, on a GPU too.

    A scale for each channel or tensor is a block's scale as well, so this serves compressed-tensors. transformers' own
    reader for that format fails on experts in blocks, and expands all layers by the scheme of the first.
    """
    is_compressed_tensors = quantization["quant_method"] == "compressed-tensors"
    return {"quant_method": "fp8", **({} if is_compressed_tensors else quantization), "dequantize": True}


def require_scales(settings: Model, quantization: Mapping[str, Any], tensors: Mapping[str, TensorHeader]) -> None:
    """Refuse FP8 weights that transformers would expand wrongly."""
    blocks = [quantization.get("weight_block_size"), *(own.get("block_structure") for own in _schemes(quantization))]
    for name, (dtype, shape) in tensors.items():
        module, _, last = name.rpartition(".")
        is_fp8 = dtype.startswith("F8")
        if not is_fp8 and f"{name}_scale" in tensors:  # such a scale was measured, but hasn't been applied
            raise _unsupported(settings, f"have scales, but aren't stored in FP8 (see {name})")
        if not is_fp8 or last != "weight":
            continue
        if not any(f"{module}.{scale}" in tensors for scale in _SCALE_NAMES):
            raise JobError(f"The model {settings.name} lacks the scale of its FP8 tensor {name}. Use a complete copy.")
        # transformers takes a block's size to be the weight's size divided by the number of scales.
        for block in filter(None, blocks):
            if any(size > side and size % side for size, side in zip(shape[-2:], block, strict=False)):
                raise _unsupported(settings, f"end in partial FP8 blocks (see {name})")


def require_all_loaded(settings: Model, report: Mapping[str, Any], text_config: Any) -> None:
    """Refuse a model whose files and class don't match. `report` is the loading info of `from_pretrained`."""
    if missing := report["missing_keys"]:
        raise JobError(
            f"The model {settings.name} lacks weights for {min(missing)}, which would be left random. "
            "Use a complete causal language model."
        )
    if mismatched := report["mismatched_keys"]:
        name, stored, expected = min(mismatched)
        raise JobError(
            f"The tensor {name} of the model {settings.name} is {list(stored)}, where its config.json implies "
            f"{list(expected)}. Use the config.json that was saved with these weights."
        )
    if ignored := _needed_tensors(report["unexpected_keys"], text_config):
        raise JobError(
            f"The model {settings.name} has weights that transformers would ignore, such as {min(ignored)}, so its "
            "text would be wrong. Check that its config.json belongs to them, and merge any adapter. If they are "
            "quantised, or need newer code, run it with `backend: vllm`."
        )


def _needed_tensors(names: Iterable[str], text_config: Any) -> list[str]:
    # Layers for multi-token prediction are stored after the model's own, and only draft.
    first = text_config.num_hidden_layers
    drafting_layers = range(first, first + (getattr(text_config, "num_nextn_predict_layers", None) or 0))

    def is_needed(name: str) -> bool:
        layer = _LAYER_NUMBER.search(name)
        return not _HARMLESS_TENSOR.search(name) and not (layer and int(layer[1]) in drafting_layers)

    return list(filter(is_needed, names))


def _schemes(quantization: Mapping[str, Any]) -> list[dict[str, Any]]:
    """How each group of layers stores its weights, in a config of compressed-tensors."""
    groups = (quantization.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def _compressed_tensors_problem(quantization: Mapping[str, Any]) -> str | None:
    """That format holds many kinds of weights besides FP8."""
    for scheme in _schemes(quantization):
        kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        if kind != "float8":
            return f"are quantised to {kind} with compressed-tensors"
    if quantization.get("transform_config"):
        return "are rotated by compressed-tensors"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "are stored sparsely by compressed-tensors"
    return None


def _unsupported(settings: Model, problem: str) -> JobError:
    return JobError(
        f"The native backend can't run {settings.name}: its weights {problem}. "
        f"{USE_A_SERVER}, or use the model's unquantised checkpoint."
    )
