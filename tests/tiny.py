"""Tiny models with random weights and real tokenizers, and what transformers makes of them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXTS = [
    "The tenant shall pay the rent on the first day of each month, and the landlord shall keep the roof in repair.",
    "Short.",
    "def area(width, height):\n    return width * height\n\nprint(area(2, 3), area(4, 5))",
    "Either party may end this agreement. Either party may renew this agreement. Notice must be in writing.",
    "Das Café öffnet um neun, 日本語も少し, and closes at six.",
]

CHAT = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_ALTERNATING = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 1.5, "residual_multiplier": 0.7, "attention_multiplier": 0.2, "logits_scaling": 3.0}

FAMILIES = {
    "llama": ("llama", _SIZES),
    "llama-biases": ("llama", {**_SIZES, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-odd-heads": ("llama", {**_SIZES, "head_dim": 12}),
    "qwen2": ("qwen2", {**_SIZES, **_ALTERNATING, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**_SIZES, "head_dim": 32}),
    "mistral": ("mistral", {**_SIZES, "sliding_window": 21}),
    "gemma2": (
        "gemma2",
        {
            **_SIZES,
            **_ALTERNATING,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 9.0,
            "query_pre_attn_scalar": 9,
        },
    ),
    "gemma3": ("gemma3_text", {**_SIZES, **_ALTERNATING}),
    "granite": ("granite", {**_SIZES, **_GRANITE}),
    "granite4": (
        "granitemoehybrid",
        {
            **_SIZES,
            **_GRANITE,
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 80,
            "mamba_n_heads": 8,
        },
    ),
    "phi3": ("phi3", {**_SIZES, "sliding_window": 19}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "mixtral": ("mixtral", {**_SIZES, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", {**_SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}


def make_tokenizer(chat_template=CHAT, *, added=(), pieces="bytes"):
    """A trained BPE tokenizer that adds a BOS: byte-level like GPT-2's, or with SentencePiece's leading spaces."""
    backend = Tokenizer(models.BPE())
    if pieces == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            decoders.Metaspace(prepend_scheme="first"),
        )
        alphabet = [chr(code) for code in range(10, 127)]
    specials = ["<|begin|>", "<|end|>", "<|turn|>", "<|pad|>"]
    backend.train_from_iterator(
        TEXTS,
        trainers.BpeTrainer(vocab_size=380, special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|end|>", pad_token="<|pad|>"
    )
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = chat_template
    return tokenizer


def save_model(folder, family="llama", tokenizer=None, seed=0, **changes):
    tokenizer = tokenizer or make_tokenizer()
    model_type, sizes = FAMILIES.get(family, (family, {}))
    # Large weights, or attention would hardly matter and any mask would pass.
    options = {
        "vocab_size": len(tokenizer),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 3,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(
        model_type, **{**options, **sizes, "tie_word_embeddings": False, **changes}
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start at 0 or 1, where leaving them out would go unseen
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_relative(folder, original, *, noise=0.0, extra_tokens=0, **changes):
    """A copy of a model, with slightly other weights, a padded vocabulary or other settings."""
    model = transformers.AutoModelForCausalLM.from_pretrained(original, **changes)
    torch.manual_seed(1)
    model.resize_token_embeddings(model.config.vocab_size + extra_tokens, mean_resizing=False)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    stock(original)[1].save_pretrained(folder)
    return folder


@cache
def stock(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def chat_tokens(folder, content):
    return stock(folder)[1].apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, return_dict=False
    )


def generate(folder, content, max_new_tokens, **options):
    """The tokens of transformers' own greedy decoding."""
    prompt = torch.tensor([chat_tokens(folder, content)])
    output = stock(folder)[0].generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=max_new_tokens, **options
    )
    return output[0, prompt.shape[1] :].tolist()
