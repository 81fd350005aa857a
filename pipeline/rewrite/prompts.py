"""From a row's fields to the tokens of its prompt."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import accumulate, takewhile
from typing import Any

from tokenizers import Tokenizer

from ..config.fields import PromptTemplates, Template
from ..config.sections import Prompt
from ..errors import JobError, brief
from ..requests import Message

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# Put inside a control token that a document holds, so that it isn't recognised; removed again before tokenizing.
# Unicode reserves these noncharacters for such use.
_BREAK = "\ufdd0\ufdef\ufdd7\ufde3"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class PromptEncoder:
    def __init__(self, tokenizer: Any, settings: Prompt, templates: PromptTemplates, today: date) -> None:
        self._tokenizer = tokenizer
        self.templates = templates
        by_role = {"system": templates.system, "user": templates.user}
        self._turns = {role: template for role, template in by_role.items() if template}
        self._chat_template = _dated(tokenizer.get_chat_template(), today) if tokenizer.chat_template else None
        self._template_arguments = {
            "enable_thinking": settings.thinking,
            **settings.template_kwargs,
            "chat_template": self._chat_template,
            "add_generation_prompt": True,
            "tokenize": False,
        }
        controls = _control_tokens(tokenizer, self._chat_template or "")
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._backend = _tokenizer_ignoring_breaks(tokenizer.backend_tokenizer, controls)

        self.reasons = THINK_CLOSE in controls or THINK_CLOSE in (self._chat_template or "")
        if settings.thinking and not self.reasons:
            raise JobError(f"prompt.thinking is on, but this model doesn't reason in {THINK_OPEN} blocks. Turn it off.")
        self._suffix = ""
        self.starts_in_reasoning = self.reasons and self._render_probe("a").rstrip().endswith(THINK_OPEN)
        if self.starts_in_reasoning and not settings.thinking:
            self._suffix = f"\n{THINK_CLOSE}\n\n"
            self.starts_in_reasoning = False

        first, second = self._tokenize([self._render_probe("a"), self._render_probe("7")])
        self.prefix = [
            token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        ]
        self.overhead = len(self._tokenize([self._render_probe("")])[0])

    def encode(self, rows: Sequence[Mapping[str, str]]) -> list[list[int]]:
        return self._tokenize([self._render(row) for row in rows])

    def messages(self, row: Mapping[str, str]) -> list[Message]:
        """The prompt as chat turns, without the chat template."""
        return [
            {"role": role, "content": "".join(piece.text for piece in template.fill(row))}
            for role, template in self._turns.items()
        ]

    def encode_text(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the prompt around them."""
        escaped = list(map(self._escape, texts))
        return [encoding.ids for encoding in self._backend.encode_batch_fast(escaped, add_special_tokens=False)]

    def render(self, row: Mapping[str, str]) -> str:
        """The prompt as text, for a person to read."""
        return self._render(row).replace(_BREAK, "")

    def fitting(self, text: str, tokens: int) -> int:
        """The number of characters in the text's first `tokens` tokens."""
        if len(text) < tokens and text.isascii():
            return len(text)
        escaped = self._escape(text)
        encoding = self._backend.encode(escaped, add_special_tokens=False)
        if len(encoding) <= tokens:
            return len(text)
        start, _ = encoding.token_to_chars(tokens)
        return min(len(escaped[:start].replace(_BREAK, "")), len(text) - 1)

    def _escape(self, text: str) -> str:
        return self._controls.sub(lambda match: _broken(match[0]), text)

    def _tokenize(self, prompts: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS, and so may the author of a base model's prompt.
        bos = self._tokenizer.bos_token
        add = self._chat_template is None and not (bos and prompts and prompts[0].startswith(bos))
        return [encoding.ids for encoding in self._backend.encode_batch_fast(prompts, add_special_tokens=add)]

    def _render(self, row: Mapping[str, str]) -> str:
        messages = [{"role": role, "content": self._fill(template, row)} for role, template in self._turns.items()]
        if self._chat_template is None:
            return "\n\n".join(message["content"] for message in messages) + self._suffix
        return self._tokenizer.apply_chat_template(messages, **self._template_arguments) + self._suffix

    def _render_probe(self, value: str) -> str:
        try:
            return self._render(dict.fromkeys(self.templates.fields, value))
        except Exception as error:  # a template is a program of the checkpoint's
            hint = " If it takes no system message, move that text into prompt.user." if self.templates.system else ""
            raise JobError(f"The model's chat template refused the prompt: {brief(error)}.{hint}") from error

    def _fill(self, template: Template, row: Mapping[str, str]) -> str:
        """The filled prompt, in which only the job's own words can hold a control token."""
        pieces = template.fill(row)
        ends = list(accumulate(len(piece.text) for piece in pieces))
        own = [(end - len(piece.text), end) for piece, end in zip(pieces, ends, strict=True) if not piece.is_field]

        def escape(match: re.Match[str]) -> str:
            is_own = any(start <= match.start() and match.end() <= end for start, end in own)
            return match[0] if is_own else _broken(match[0])

        return self._controls.sub(escape, "".join(piece.text for piece in pieces))


def _dated(chat_template: str, today: date) -> str:
    """The template with its clock stopped: a run that outlasts the day must not change its prompt."""
    return _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), chat_template)


def _broken(token: str) -> str:
    return _BREAK.join(token)


def _control_tokens(tokenizer: Any, chat_template: str) -> set[str]:
    """Added tokens that steer the model. Others, such as runs of spaces or HTML tags, are ordinary text."""
    return {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special
        or token.content in (THINK_OPEN, THINK_CLOSE)
        or token.content.startswith("<|")
        or (token.content in chat_template and not token.content.isspace())
    }


def _tokenizer_ignoring_breaks(backend: Any, controls: set[str]) -> Any:
    """A copy that looks for control tokens in the raw text, and only then removes our breaks."""
    spec = json.loads(backend.to_str())
    remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
    spec["truncation"] = spec["padding"] = None
    for token in spec["added_tokens"]:
        token["normalized"] = token["normalized"] and token["content"] not in controls
    return Tokenizer.from_str(json.dumps(spec))
