"""Heads in the published layouts, against the algorithm written out plainly; and training one."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from pipeline import Engine, JobError
from pipeline.commands.train import trainer
from pipeline.commands.train.folder import HeadFolder
from pipeline.drafting.protocol import DraftPrices
from pipeline.requests import Request

from ..heads import ROWS, new_course, train_head
from ..tables import sentences
from ..tiny import TEXTS, chat_tokens, save_model, stock

WIDTH, HEADS, KV_HEADS, HEAD_DIM, DRAFT_VOCABULARY, THETA = 64, 4, 2, 32, 150, 500.0


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


def random_weights(vocabulary):
    random = torch.Generator().manual_seed(1)
    shapes = {
        "fc": (WIDTH, 3 * WIDTH),
        "lm_head": (DRAFT_VOCABULARY, WIDTH),
        "norm": (WIDTH,),
        **{f"@{name}": (WIDTH,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
        "@self_attn.q_proj": (HEADS * HEAD_DIM, 2 * WIDTH),
        "@self_attn.k_proj": (KV_HEADS * HEAD_DIM, 2 * WIDTH),
        "@self_attn.v_proj": (KV_HEADS * HEAD_DIM, 2 * WIDTH),
        "@self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
        "@mlp.gate_proj": (80, WIDTH),
        "@mlp.up_proj": (80, WIDTH),
        "@mlp.down_proj": (WIDTH, 80),
    }
    weights = {
        f"{name}.weight": (len(shape) == 1) + 0.2 * torch.randn(shape, generator=random)
        for name, shape in shapes.items()
    }
    weights["fc.weight"] *= 0.05  # or attention would hardly show beside the residual
    ids = torch.randperm(vocabulary, generator=random)[:DRAFT_VOCABULARY].sort().values
    return weights | {"d2t": ids - torch.arange(DRAFT_VOCABULARY), "t2d": torch.isin(torch.arange(vocabulary), ids)}


def save_head(folder, target, layout, weights=None, window=0, **options):
    vocabulary = stock(target)[0].config.vocab_size
    weights = random_weights(vocabulary) | (weights or {})
    llama = {
        "hidden_size": WIDTH,
        "intermediate_size": 80,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "num_hidden_layers": 1,
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-6,
        "rope_theta": THETA,
    }
    if window:
        llama |= {"sliding_window": window, "layer_types": ["sliding_attention"]}
    config = (
        {"speculators_model_type": "eagle3", "transformer_layer_config": llama} if layout == "speculators" else llama
    )
    (folder / "config.json").write_text(json.dumps({**config, "draft_vocab_size": DRAFT_VOCABULARY, **options}))
    prefix = "layers.0." if layout == "speculators" else "midlayer."
    named = {name.replace("@", prefix): tensor for name, tensor in weights.items()}
    if layout == "pickle":
        torch.save(named, folder / "pytorch_model.bin")
    else:
        safetensors.torch.save_file(named, folder / "model.safetensors")
    return weights


def plain_draft(weights, target, tokens, layers, normed_residual, window, normed_output, count=4):
    def linear(name, inputs):
        return inputs @ weights[f"{name}.weight"].T

    def norm(name, inputs):
        return F.rms_norm(inputs, inputs.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def heads(name, inputs, turned=True):
        split = linear(f"@self_attn.{name}_proj", inputs).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
        angles = torch.arange(len(inputs))[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM) * turned
        pairs = torch.complex(*split.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)[None]

    model, tokens = stock(target)[0], list(tokens)
    hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([hidden[layer][0] for layer in layers], -1)
    states = linear("fc", norm("input_norm", features) if "input_norm.weight" in weights else features)
    for _ in range(count):
        embedded = weights.get("embed_tokens.weight", model.get_input_embeddings().weight)[tokens[1:]]
        inputs = torch.cat([norm("@input_layernorm", embedded), norm("@hidden_norm", states)], -1)
        query, key, value = heads("q", inputs), heads("k", inputs), heads("v", inputs, turned=False)
        key, value = key[:, :, -window:], value[:, :, -window:]
        attended = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)[0, :, -1]
        out = linear("@self_attn.o_proj", attended.flatten()) + (inputs[-1, WIDTH:] if normed_residual else states[-1])
        normed = norm("@post_attention_layernorm", out)
        out = out + linear("@mlp.down_proj", F.silu(linear("@mlp.gate_proj", normed)) * linear("@mlp.up_proj", normed))
        best = int(linear("lm_head", norm("norm", out)).argmax())
        tokens.append(best + int(weights["d2t"][best]))
        states = torch.cat([states, (norm("norm", out) if normed_output else out)[None]])
    return tokens[-count:]


@pytest.mark.parametrize(
    ("layout", "options", "layers", "normed_residual"),
    [
        ("pickle", {"attention_bias": True}, (2, 4, 5), False),
        ("specforge", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 6]}}, (2, 3, 7), False),
        ("specforge", {"spec_config": {"target_layer_ids": [1, 2, 5]}}, (2, 3, 6), False),
        ("speculators", {"eagle_aux_hidden_state_layer_ids": [1, 2, 6], "norm_before_residual": True}, (1, 2, 6), True),
        ("speculators", {"window": 7, "norm_before_residual": False}, (2, 4, 5), False),
        ("speculators", {"norm_before_fc": True, "norm_output": True}, (2, 4, 5), True),  # its defaults
    ],
)
def test_a_published_head_drafts_as_the_algorithm_says(tmp_path, target, layout, options, layers, normed_residual):
    vocabulary = stock(target)[0].config.vocab_size
    own = {"embed_tokens.weight": torch.randn(vocabulary, WIDTH)} if layout == "speculators" else {}
    if options.get("norm_before_fc"):
        own["input_norm.weight"] = torch.linspace(-2, 4, 3 * WIDTH)
    weights = save_head(tmp_path, target, layout, own, **options)
    speculation = {"eagle3_head": tmp_path, "n_max": 4, "p_min": 0, "p_split": 1}
    # The lookup in front gets drafts accepted, side branches too, whose features the head must then take in.
    speculation |= {"strategies": ["suffix", "eagle3"], "budget": "off"}
    prompt = "An instruction that is longer than one page of the cache: {text}"
    engine = Engine(target, prompt, sampling={"presence_penalty": -9, "stop_loops": False}, speculation=speculation)
    loop = engine._rewriter.backend.loop
    loop._pass_tokens = 24
    loop.add(Request(0, np.array(chat_tokens(target, prompt.format(text=text)), np.int32), 200) for text in TEXTS[:2])
    for _ in range(30):
        loop.step()
    history, slots, head = loop._rows.history, loop._rows.live, loop._chain._entries[1].drafter
    drafts = loop._chain._buffer
    head.draft(history, slots, np.full(2, 9, np.int32), DraftPrices(), drafts)
    assert loop._rows.counters.by_strategy[slots, 0, 1].all()
    variant = layers, normed_residual, options.get("window", 0), options.get("norm_output", False)
    for row, slot in enumerate(slots):
        known = history.tokens[slot, : history.lengths[slot]].tolist()
        assert drafts.tokens[row, :4].tolist() == plain_draft(weights, target, known, *variant)


def test_a_head_may_have_a_token_more_than_its_target(tmp_path, target):
    vocabulary = stock(target)[0].config.vocab_size + 1  # as in SpecForge's heads for Gemma 3
    weights = {"lm_head.weight": torch.randn(vocabulary, WIDTH), "d2t": torch.zeros(vocabulary, dtype=torch.long)}
    save_head(tmp_path, target, "specforge", weights, vocab_size=vocabulary, draft_vocab_size=vocabulary)
    sampling = {"temperature": 1.0, "max_new_tokens": 9}
    speculation = {"strategies": "eagle3", "eagle3_head": tmp_path, "budget": "off"}
    [drafted] = Engine(target, sampling=sampling, speculation=speculation).generate(TEXTS[:1])
    assert drafted.drafted_tokens and drafted.tokens == Engine(target, sampling=sampling).generate(TEXTS[:1])[0].tokens


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_never_executed(tmp_path, target):
    save_head(tmp_path, target, "pickle", {"d2t": Trap(tmp_path / "sprung")})
    with pytest.raises(JobError, match="more than weights"):
        Engine(target, speculation={"eagle3_head": tmp_path})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        ({"fc.weight": torch.zeros(WIDTH, 96)}, {"target_hidden_size": 32}, "width of 32, not 64.*train-draft"),
        ({"@self_attn.q_norm.weight": torch.zeros(HEAD_DIM)}, {}, "q_norm belongs to a variant"),
        ({}, {"eagle_config": {"norm_before_fc": True}}, "lacks the tensor input_norm"),
        ({"input_norm.weight": torch.ones(3 * WIDTH)}, {}, "input_norm belongs to a variant"),
        ({}, {"spec_config": {"fc_norm": True}}, "fc_norm is not supported"),
        ({}, {"rope_scaling": {"type": "mrope"}}, "'mrope' is not supported"),
        ({}, {"rope_scaling": {"rope_type": "llama3"}}, "as an EAGLE-3 head"),
        ({}, {"hidden_size": None}, "gives no hidden_size"),
        ({}, {"vocab_size": 32000}, "has 32,000 tokens"),
        ({"d2t": torch.full([DRAFT_VOCABULARY], 300)}, {}, "d2t leads outside"),
        ({}, {"num_hidden_layers": 2}, "2 layers"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "reads the layers"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, "last layer, which is not supported"),
        ({}, {"draft_vocab_size": 99}, r"lm_head is \[150, 64\]"),
        ({}, {"redraft": {"format": 2}}, "upgrade Redraft"),
        ({}, {"redraft": {"tokenizer": "other"}}, "another tokenizer"),
    ],
)
def test_a_head_that_does_not_suit_is_refused(tmp_path, target, weights, options, cause):
    save_head(tmp_path, target, "specforge", weights, **options)
    with pytest.raises(JobError, match=cause):
        Engine(target, speculation={"eagle3_head": tmp_path})


def test_a_trained_head_drafts_the_rows_that_it_learnt_from(tmp_path, llama):
    own = {"strategies": "eagle3", "eagle3_head": train_head(tmp_path, llama, epochs=30), "budget": "off"}
    engine = Engine(llama, sampling={"max_new_tokens": 60, "stop_loops": False}, speculation=own)
    completions = engine.generate(sentences(ROWS))
    assert sum(done.output_tokens for done in completions) > 1.5 * sum(done.steps for done in completions)


def test_a_stopped_training_ends_as_an_unbroken_one(tmp_path, llama, monkeypatch):
    whole, broken = train_head(tmp_path / "whole", llama, epochs=2), tmp_path / "broken"
    learn = trainer.Student.train_step

    def stopping(student, lessons, step, steps):
        if step == steps - 2:
            raise KeyboardInterrupt
        return learn(student, lessons, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Student, "train_step", stopping)
        train_head(broken, llama, epochs=2)
    with pytest.raises(JobError, match=r"other epochs.*--restart"):
        HeadFolder(str(broken), {"epochs": 3}, restart=False)
    folder = HeadFolder(str(broken), {}, restart=False)
    assert folder.saved.step > 0
    new_course(llama, 2).run(folder, str(llama), {})

    assert {path.name: path.read_bytes() for path in broken.iterdir()} == {
        path.name: path.read_bytes() for path in whole.iterdir()
    }


def test_training_never_writes_into_another_models_folder(tmp_path, llama):
    with pytest.raises(JobError, match="no head of ours"):
        HeadFolder(str(shutil.copytree(llama, tmp_path / "model")), {}, restart=True)
