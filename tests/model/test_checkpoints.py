"""A checkpoint either writes what transformers' `generate` does, or is refused with a way out."""

import json
import logging
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from pipeline import Engine, JobError
from pipeline.checkpoints.native import require_native
from pipeline.checkpoints.resolve import pin
from pipeline.checkpoints.served import pin_for_backend
from pipeline.config.sections import Model
from pipeline.driver.plan import plan_run
from pipeline.model import weights
from pipeline.model.loading import (
    Checkpoint,
    end_tokens,
    load_config,
    load_generation_config,
    load_tokenizer,
    model_context,
    model_info,
)
from pipeline.worker.worker import WarningBuffer

from ..tiny import CHAT, FAMILIES, TEXTS, generate, make_tokenizer, save_model

SIZES = FAMILIES["llama"][1]
QUERY = "model.layers.0.self_attn.q_proj"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def compressed(scheme, activations=None, **options):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": activations}}
    common = {"format": "float-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **common, **options}


def altered(original, folder, tensors=None, **config):
    """A copy of a checkpoint with other keys in its config.json, and with more tensors. None removes a tensor."""
    shutil.copytree(original, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    stored = safetensors.torch.load_file(original / "model.safetensors") | (tensors or {})
    kept = {name: tensor for name, tensor in stored.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_fp8(original, scale_name, block):
    """The projections in FP8 with a scale for each block, and the plain weights that those stand for."""
    quantized, plain = {}, {}
    for name, weight in safetensors.torch.load_file(original / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            rows, columns = (side or size for side, size in zip(block, weight.shape, strict=True))
            blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scales).to(torch.float8_e4m3fn)
            quantized[name] = rounded.reshape(weight.shape)
            quantized[name.removesuffix("weight") + scale_name] = scales[:, 0, :, 0] if any(block) else scales.squeeze()
            plain[name] = (rounded.float() * scales).reshape(weight.shape)
    return quantized, plain


def tokens_from(folder, count=12):
    engine = Engine(folder, sampling={"max_new_tokens": count, "stop_loops": False}, speculation={"strategies": "none"})
    return list(engine.generate(TEXTS[:1])[0].tokens)


@pytest.fixture
def refused_early(monkeypatch):
    """Gives a check that both the driver and an `Engine` refuse a folder, and that neither loads its weights."""

    def check(folder, cause):
        monkeypatch.setattr(Checkpoint, "load_weights", lambda *_: pytest.fail("the weights were loaded"))
        with pytest.raises(JobError, match=cause):
            require_native(pin(Model(name=str(folder))))
        with pytest.raises(JobError, match=cause):
            Engine(folder)

    return check


@pytest.mark.parametrize(
    ("family", "config", "scale_name", "block", "activation_scale"),
    [
        ("qwen3", BLOCKS, "weight_scale_inv", (16, 32), None),
        ("qwen3-moe", BLOCKS, "weight_scale_inv", (16, 32), None),
        (
            "llama",
            {**BLOCKS, "activation_scheme": "static", "weight_block_size": None},
            "weight_scale_inv",
            (0, 0),
            "activation_scale",
        ),
        ("llama", compressed({**FP8, "strategy": "channel"}), "weight_scale", (1, 0), None),
        ("qwen3-moe", compressed({**FP8, "strategy": "channel"}), "weight_scale", (1, 0), None),
        (
            "qwen3-moe",
            compressed({**FP8, "strategy": "block", "block_structure": [16, 32]}),
            "weight_scale",
            (16, 32),
            None,
        ),
        (
            "llama",
            compressed({**FP8, "strategy": "tensor"}, activations={**FP8, "strategy": "tensor"}),
            "weight_scale",
            (0, 0),
            "input_scale",
        ),
    ],
)
def test_fp8_weights_give_the_text_of_the_weights_that_they_stand_for(
    tmp_path, tiny_model, caplog, family, config, scale_name, block, activation_scale
):
    original = tiny_model(family)
    quantized, plain = in_fp8(original, scale_name, block)
    if activation_scale:
        quantized[f"{QUERY}.{activation_scale}"] = torch.tensor(0.1)
    folder = altered(original, tmp_path / "fp8", quantized, quantization_config=config)
    require_native(pin(Model(name=str(folder))))
    assert tokens_from(folder) == generate(altered(original, tmp_path / "plain", plain), TEXTS[0], 12)
    assert "failed" not in caplog.text


def test_shards_that_compressed_tensors_wrote_give_the_text_of_its_own_expansion(tmp_path, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    schemes = {"FP8": ["re:.*self_attn.*_proj"], "FP8_DYNAMIC": ["re:.*mlp.*_proj"]}  # by tensor, and by channel
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, quantization_status="frozen"))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.002, 0.004)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "fp8", max_shard_size="100KB")
    compressor.update_config(str(tmp_path / "fp8"))
    make_tokenizer().save_pretrained(tmp_path / "fp8")

    compressor.decompress_model(model)
    plain = {name: tensor for name, tensor in model.state_dict().items() if name.endswith("_proj.weight")}
    assert tokens_from(tmp_path / "fp8") == generate(altered(llama, tmp_path / "plain", plain), TEXTS[0], 12)


def test_fp8_without_accelerate_names_the_extra(tmp_path, llama, monkeypatch, refused_early):
    monkeypatch.setattr(weights, "find_spec", lambda name: None)
    refused_early(altered(llama, tmp_path / "fp8", quantization_config=BLOCKS), r"redraft\[fp8\]")


@pytest.mark.parametrize(
    ("config", "tensor", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", "with modelopt"),
        ({"quant_method": "awq", "bits": 4}, "qweight", "with awq"),
        ({"quant_method": "invented-next-year"}, None, "with invented-next-year"),
        ({"bits": 4, "group_size": 64}, None, "an unnamed method"),
        (None, "weight_scale", "doesn't describe"),
        (None, "qweight", "doesn't describe"),
        (BLOCKS, "qweight", "doesn't describe"),
        (compressed({"num_bits": 4, "type": "int"}), "weight_packed", "int4"),
        (compressed(FP8, transform_config={"config_groups": {"u": {"type": "hadamard"}}}), None, "rotated"),
        (compressed(FP8, sparsity_config={"format": "sparse-24-bitmask"}), None, "sparsely"),
    ],
)
def test_other_quantisation_is_left_to_a_server(tmp_path, llama, refused_early, config, tensor, cause):
    tensors = {f"{QUERY}.{tensor}": torch.ones(1)} if tensor else {}
    refused_early(altered(llama, tmp_path / "m", tensors, quantization_config=config), f"{cause}.*backend: vllm")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("model.safetensors.index.json", {"weight_map": {f"{QUERY}.weight_scale": "shard.safetensors"}}),
    ],
)
def test_modelopt_is_recognised_by_its_small_files(tmp_path, llama, refused_early, file, content):
    folder = altered(llama, tmp_path / "m")
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / file).write_text(json.dumps(content))
    refused_early(folder, "quantised.*backend: vllm")


@pytest.mark.parametrize(
    ("changes", "block", "cause"),
    [
        ({f"{QUERY}.weight_scale_inv": None}, [16, 32], "lacks the scale"),
        ({}, [20, 32], "partial FP8 blocks"),
        ({f"{QUERY}.weight": torch.ones(64, 64), f"{QUERY}.weight_scale": torch.ones(1)}, None, "aren't stored in FP8"),
    ],
)
def test_fp8_that_would_be_expanded_wrongly_is_refused(tmp_path, llama, changes, block, cause):
    quantized, _ = in_fp8(llama, "weight_scale_inv", (16, 32))
    config = BLOCKS | {"weight_block_size": block}
    with pytest.raises(JobError, match=cause):
        Engine(altered(llama, tmp_path / "m", quantized | changes, quantization_config=config))


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_must_be_merged(tmp_path, llama, job_with, refused_early, has_base):
    folder = shutil.copytree(llama, tmp_path / "m") if has_base else tmp_path
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "a/b"}))
    safetensors.torch.save_file({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}, folder / "adapter_model.safetensors")
    refused_early(folder, "adapter.*merge_and_unload")
    with pytest.raises(JobError, match="merge_and_unload"):
        pin_for_backend(job_with({"model.name": folder, "backend.name": "vllm"}))


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({f"{QUERY}.bias": torch.ones(64)}, {}, "would ignore, such as .*q_proj.bias"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}, {}, "would ignore.*merge any adapter"),
        ({}, {"num_hidden_layers": 1}, "would ignore, such as model.layers.1"),
        ({f"{QUERY}.weight": None}, {}, "lacks weights for .*q_proj"),
        ({}, {"intermediate_size": 32}, r"down_proj.weight .* is \[64, 96\].* implies \[64, 32\]"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(tmp_path, llama, tensors, config, cause):
    with pytest.raises(JobError, match=cause):
        Engine(altered(llama, tmp_path / "m", tensors, **config))


def test_weights_that_the_text_does_not_depend_on_may_be_ignored(tmp_path, llama):
    names = "v_head.summary.weight", "model.layers.2.eh_proj.weight", "vision_tower.patch.weight", f"{QUERY}.k_scale"
    folder = altered(llama, tmp_path / "m", {name: torch.ones(1) for name in names}, num_nextn_predict_layers=1)
    assert tokens_from(folder) == generate(llama, TEXTS[0], 12)


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8}),
        (
            "qwen3_vl",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
            {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []},
        ),
    ],
)
def test_a_wrapped_text_model_equals_generate_with_its_processors_template(tmp_path, wrapper, text, vision):
    tokenizer = make_tokenizer(None)
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config={**SIZES, **text, "vocab_size": len(tokenizer), "initializer_range": 0.2, "eos_token_id": 1},
        vision_config={"hidden_size": 16, "intermediate_size": 16, **vision},
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))

    messages = [{"role": "user", "content": TEXTS[0]}]
    prompt = tokenizer.apply_chat_template(
        messages, chat_template=CHAT, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :].tolist()
    require_native(pin(Model(name=str(tmp_path))))
    assert tokens_from(tmp_path) == expected and len(set(expected)) > 3


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("gemma4_text", {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}, "differ"),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}, "attention sinks"),
        ("qwen3_next", {"full_attention_interval": 2}, "linear_attention layers"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "layers can't share a pass"),
        ("mamba", {}, "layers can't share a pass"),
    ],
)
def test_an_architecture_is_refused_by_its_config_which_still_serves_a_server(
    tmp_path, refused_early, model_type, config, cause
):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **config}))
    settings = Model(name=str(tmp_path))
    assert model_context(settings) == 512 and model_info(settings).token_ids == tokenizer.get_vocab()
    configs = load_config(settings), load_generation_config(settings)
    assert tokenizer.eos_token_id in end_tokens(*configs, load_tokenizer(settings))

    (tmp_path / "model.safetensors").write_text("never read")
    refused_early(tmp_path, f"a '{model_type}' model.*{cause}.*backend: vllm")


@pytest.mark.parametrize("key", ["model.name", "speculation.draft_model"])
def test_planning_refuses_a_model_or_a_draft_model(tmp_path, llama, job_with, key):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text("Short.")
    folder = altered(llama, tmp_path / "m", quantization_config={"quant_method": "gptq"})
    with pytest.raises(JobError, match="quantised with gptq"):
        plan_run(job_with({key: folder}))
    assert plan_run(job_with({"model.name": folder, "backend.name": "vllm"})).resolved.model.name == str(folder)


def test_yarn_added_as_a_model_card_says_extends_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    folder = save_model(tmp_path, "qwen3", rope_parameters=yarn, max_position_embeddings=20)
    [done] = Engine(folder, sampling={"stop_loops": False}).generate(["Short."])
    assert done.prompt_tokens + done.output_tokens == 64
    assert list(done.tokens) == generate(folder, "Short.", done.output_tokens)
    with pytest.raises(JobError, match="at most 64"):
        model_context(Model(name=str(folder), max_context=65))


def test_a_worker_passes_on_the_warnings_of_transformers(tmp_path, llama, monkeypatch):
    for name in "pipeline", "transformers":  # so that the buffer's handler goes with the test
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
    buffer = WarningBuffer()
    folder = altered(llama, tmp_path / "m", {"v_head.summary.weight": torch.ones(1)})
    Checkpoint(Model(name=str(folder))).load_weights(torch.device("cpu"))
    assert any("v_head.summary.weight" in warning and "\x1b" not in warning for warning in buffer.take())
