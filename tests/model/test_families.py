import json
from itertools import product

import pytest
import torch
import transformers

from pipeline import Engine, JobError
from pipeline.model import assembly
from pipeline.model.cpu import attention as cpu
from pipeline.model.layers import PlainLinear

from ..engine.harness import decode, load, oracle_for
from ..tiny import FAMILIES, TEXTS, chat_tokens, generate, make_tokenizer, save_model, stock


def tokens_of(completions):
    return [list(done.tokens) for done in completions]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_those_of_generate(tiny_model, family, caplog):
    folder = tiny_model(family)
    expected = [generate(folder, text, 40) for text in TEXTS]
    rewriter = load(folder, max_new_tokens=40)

    plain = decode(rewriter, TEXTS, rows=3, pass_tokens=23)
    drafted = decode(rewriter, TEXTS, oracle_for(rewriter, TEXTS, plain, depth=14, mistakes=0.1, branches=0.4))

    assert tokens_of(plain) == tokens_of(drafted) == expected
    assert sum(done.accepted_tokens for done in drafted) > sum(map(len, expected)) / 2
    assert "failed" not in caplog.text
    is_fused = family.startswith(("llama", "qwen", "mistral", "granite", "gemma3")) and family != "qwen3-moe"
    assert rewriter.backend.model.kernel_names["layers"] == ("fused, numba" if is_fused else "stock")


@pytest.mark.parametrize(
    "changes", [{"position_embedding_type": "nope"}, {"num_local_experts": 2, "num_experts_per_tok": 1}]
)
def test_granite_with_experts_or_without_positions_keeps_its_own_layers(tmp_path, changes, caplog):
    folder = save_model(tmp_path, "granite4", **changes)
    assert tokens_of(decode(load(folder, max_new_tokens=9), ["Short."])) == [generate(folder, "Short.", 9)]
    assert "failed" not in caplog.text


def test_gemma3_with_a_vision_tower_runs_as_a_text_model(tmp_path):
    tokenizer = make_tokenizer()
    text = {**FAMILIES["gemma3"][1], "vocab_size": len(tokenizer), "initializer_range": 0.2}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
        "patch_size": 8,
    }
    torch.manual_seed(0)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.2
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert tokens_of(decode(load(tmp_path, max_new_tokens=20), TEXTS)) == [
        generate(tmp_path, text, 20) for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("family", "dtype"), [*product(["llama", "gemma2"], ["bfloat16", "float16"]), ("granite4", "float16")]
)
def test_half_precision_picks_nearly_the_best_token(tiny_model, family, dtype, caplog):
    folder = tiny_model(family)
    rewriter = load(folder, model={"dtype": dtype}, max_new_tokens=12)
    assert rewriter.backend.model.shape.dtype == getattr(torch, dtype) and "failed" not in caplog.text
    for text, done in zip(TEXTS, decode(rewriter, TEXTS, strategies="suffix"), strict=True):
        tokens = torch.tensor([[*chat_tokens(folder, text), *done.tokens[:-1]]])
        logits = stock(folder)[0](tokens).logits[0, -done.output_tokens :]
        assert (logits.amax(-1) - logits[range(done.output_tokens), done.tokens]).max() < 0.3


def test_a_base_model_gets_its_prompt_as_typed(tmp_path):
    folder = save_model(tmp_path, tokenizer=make_tokenizer(None))
    model, tokenizer = stock(folder)
    prompt = tokenizer("Copy: Short.", return_tensors="pt").input_ids
    [done] = Engine(folder, "Copy: {text}", sampling={"max_new_tokens": 9}).generate(["Short."])
    assert list(done.tokens) == model.generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
        ("lfm2", {**FAMILIES["llama"][1], "layer_types": ["conv", "full_attention"]}),
        ("bloom", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
        ("gpt_oss", {**FAMILIES["llama"][1], "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_a_model_that_cannot_be_packed_is_refused_by_name(tmp_path, family, sizes):
    with pytest.raises(JobError, match=f"a '{family}' model.*backend: vllm"):
        Engine(save_model(tmp_path, family, **sizes))


def test_length_dependent_rotary_scaling_limits_the_context(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    [done] = decode(load(folder), ["Short."])
    assert list(done.tokens) == generate(folder, "Short.", 64 - done.prompt_tokens)
    with pytest.raises(JobError, match="at most 64"):
        load(folder, model={"max_context": 65})


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder = save_model(tmp_path / "custom")
    trace = tmp_path / "ran"
    expected = generate(folder, "Short.", 5)
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(trace)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(JobError, match=r"model\.trust_remote_code"):
        load(folder)
    assert not trace.exists()
    assert tokens_of(decode(load(folder, model={"trust_remote_code": True}, max_new_tokens=5), ["Short."])) == [
        expected
    ]


def test_a_checkpoints_sampling_defaults_are_mentioned_and_not_applied(tmp_path, caplog):
    folder = save_model(tmp_path)
    expected = generate(folder, "Short.", 9)
    transformers.GenerationConfig(do_sample=True, temperature=0.6, repetition_penalty=1.5).save_pretrained(folder)
    assert tokens_of(decode(load(folder, max_new_tokens=9), ["Short."])) == [expected]
    assert "temperature=0.6, repetition_penalty=1.5" in caplog.text


def test_a_wrong_attention_kernel_is_not_used(llama, monkeypatch, caplog):
    prepare = cpu.CpuAttention.__init__
    blind_to_trees = lambda self, cache, step: prepare(self, cache, step._replace(subtree_ends=step.subtree_ends + 99))  # noqa: E731
    monkeypatch.setattr(cpu.CpuAttention, "__init__", blind_to_trees)
    assert load(llama).backend.model.attention is not cpu.CpuAttention
    assert "attention kernel failed its check" in caplog.text


def test_wrong_tuned_layers_are_not_used(llama, monkeypatch, caplog):
    monkeypatch.setattr(assembly, "cpu_linear", lambda weight, bias: PlainLinear(weight.flip(0), bias))
    assert tokens_of(decode(load(llama, max_new_tokens=9), ["Short."])) == [generate(llama, "Short.", 9)]
    assert "tuned layers failed their check" in caplog.text
