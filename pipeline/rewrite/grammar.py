"""The grammar of a whole reply, for one model's tokens: its reasoning, if any, and then an answer in a fixed shape."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ..config.job import EngineSettings
from ..config.shapes import cause_of
from ..errors import JobError, brief
from .prompts import PromptEncoder
from .reasoning import ReasoningParser

_ANY_TEXT = "/(?s:.*)/"


def reply_matcher(
    settings: EngineSettings, encoder: PromptEncoder, tokenizer: Any, end_tokens: Sequence[int]
) -> LLMatcher | None:
    """A matcher that stands where the prompt ends. None if the job gives its answers no shape."""
    shape = settings.sampling.shape()
    if shape is None:
        return None
    refusal = f"{settings.sampling.shape_key} can't be enforced with the model {settings.model.name}"
    if not end_tokens:
        raise JobError(f"{refusal}, which has no token to end an answer with. Use another model.")
    try:
        tokens = LLTokenizer(_described(tokenizer), eos_token=list(end_tokens))
    except ValueError as error:
        raise JobError(f"{refusal}, whose tokenizer is of an unknown kind ({brief(error)}). Use another.") from None
    start = _after_reasoning(encoder.reasoning, tokens) if encoder.expects_reasoning else "start: answer"
    matcher = LLMatcher(tokens, f"{start}\nanswer: {shape.rule}", log_level=0)
    matcher.consume_tokens(tokens.tokenize_str(settings.prompt.prefill or ""))
    if matcher.is_error():
        raise JobError(f"{refusal}: {cause_of(matcher)}. Simplify it.")
    return matcher


def _described(tokenizer: Any) -> str:
    """As in tokenizer.json. llguidance knows SentencePiece's decoder only in its longer spelling."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["truncation"] = spec["padding"] = None
    if (decoder := spec["decoder"]) and decoder["type"] == "Metaspace":
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        spec["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    return json.dumps(spec)


def _after_reasoning(parser: ReasoningParser, tokens: LLTokenizer) -> str:
    """The rules for a block of any text before `answer`. Unless the prompt has opened it, the model may skip it."""
    tags = parser.opened or parser.declared[0]
    closing = _terminals(tags.tail.lstrip("\n") + tags.close, tokens)
    # Only a special token ends any text by itself. A tag of plain text needs a rule that stops at its first match.
    is_plain = closing[0].startswith('"')
    thought = f"thought[lazy]: {_ANY_TEXT} {closing.pop(0)}" if is_plain else f"thought: {_ANY_TEXT}"
    block = " ".join(["thought", *closing, *([f"{json.dumps(tags.gap)}?"] if tags.gap else [])])
    if not parser.starts_inside:
        opening = " ".join(_terminals(tags.opening.rstrip("\n"), tokens))
        block = f"({opening} {block})?"
    return f"start: {block} answer\n{thought}"


def _terminals(text: str, tokens: LLTokenizer) -> list[str]:
    """Special tokens by their ids, and the text between them in quotes."""
    terminals = []
    for is_special, run in groupby(tokens.tokenize_str(text, parse_special=True), tokens.is_special_token):
        if is_special:
            terminals += [f"<[{token}]>" for token in run]
        else:
            terminals.append(json.dumps(tokens.decode_str(list(run)), ensure_ascii=False))
    return terminals
