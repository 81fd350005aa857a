"""From a row's fields to the tokens of its prompt."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import accumulate, takewhile
from typing import Any, Self

from tokenizers import Tokenizer

from ..config.fields import PromptTemplates, Template
from ..config.sections import Prompt
from ..errors import JobError, brief
from ..requests import Message
from .reasoning import ReasoningParser, Tags, declared_tags

# Put inside a control token that a document holds, so that it isn't recognised; removed again before tokenizing.
# Unicode reserves these noncharacters for such use.
_BREAK = "\ufdd0\ufdef\ufdd7\ufde3"
_MARKER = "4815162342"  # a message that a chat template has no reason to change
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class PromptEncoder:
    """It makes the prompts of a job's first variant. `variants` gives an encoder for each."""

    def __init__(
        self, tokenizer: Any, settings: Prompt, templates: PromptTemplates, today: date, *, sends_messages: bool = False
    ) -> None:
        """`sends_messages` says that a server gets the chat turns, and applies the chat template itself."""
        self._tokenizer = tokenizer
        self.templates = templates
        self._examples = [{"role": role, "content": text} for example in settings.examples for role, text in example]
        self._chat_template = _dated(tokenizer.get_chat_template(), today) if tokenizer.chat_template else None
        self._template_arguments = {
            "enable_thinking": settings.thinking,
            **settings.template_kwargs,
            "chat_template": self._chat_template,
            "add_generation_prompt": True,
            "tokenize": False,
        }
        # Some templates of models that also read images take only a list of parts as a message's content.
        self._takes_parts = not self._renders("user", as_parts=False) and self._renders("user", as_parts=True)
        declared = tuple(declared_tags(tokenizer, self._chat_template or ""))
        borders = {border for tags in declared for border in (tags.open, tags.close)}
        controls = _control_tokens(tokenizer, self._chat_template or "", borders)
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._backend = _tokenizer_ignoring_breaks(tokenizer.backend_tokenizer, controls)

        if settings.thinking and not declared:
            raise JobError(
                "prompt.thinking is on, but this model's tokenizer and chat template have no tags for reasoning, "
                "such as <think>. Turn it off."
            )
        self._suffix = ""
        probe = self._render_probe("a").rstrip()
        opened = next((tags for tags in declared if probe.endswith((tags.open, tags.opening.rstrip()))), None)
        if opened and not settings.thinking:
            self._suffix = opened.closing
        self.reasoning = ReasoningParser(
            declared,
            special_tokens=_special_tokens_in(tokenizer, [tags.opening + tags.closing for tags in declared]),
            opened=opened,
            starts_inside=bool(opened) and settings.thinking,
            may_start_inside=bool(opened) and sends_messages,
        )
        self.expects_reasoning = (
            settings.thinking
            or self.reasoning.may_start_inside
            or any(tags.is_compulsory or _asks_for_reasoning(probe + self._suffix, tags) for tags in declared)
        )
        if settings.prefill and self.expects_reasoning:
            raise JobError("prompt.prefill doesn't work with a model that reasons before it answers. Remove it.")
        self._suffix += settings.prefill or ""

        probes = [variant._render_probe(value) for variant in self.variants() for value in ("a", "7")]
        shared = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*self._tokenize(probes), strict=False))
        self.prefix = [token for token, *_ in shared]  # that all prompts start with

    def variants(self) -> list[Self]:
        encoders = []
        for templates in self.templates.variants:
            encoders.append(copy.copy(self))
            encoders[-1].templates = templates
        return encoders

    @property
    def overhead(self) -> int:
        """The tokens of a prompt whose fields are empty."""
        return len(self._tokenize([self._render_probe("")])[0])

    @property
    def _turns(self) -> dict[str, Template]:
        by_role = {"system": self.templates.system, "user": self.templates.user}
        return {role: template for role, template in by_role.items() if template}

    def require_every_message(self) -> None:
        """Refuse a chat template that leaves out a message without complaint."""
        for role in self._turns:
            if not self._renders(role, as_parts=self._takes_parts):
                fix = "Move that text into prompt.user" if role == "system" else "Use a model that is made for chat"
                raise JobError(f"The model's chat template leaves out the {role} message. {fix}.")
        if self._examples and self._examples[0]["content"].strip() not in self._render_probe("a"):
            raise JobError("The model's chat template leaves out earlier turns. Move prompt.examples into prompt.user.")

    def encode(self, rows: Sequence[Mapping[str, str]]) -> list[list[int]]:
        return self._tokenize([self._render(row) for row in rows])

    def messages(self, row: Mapping[str, str]) -> list[Message]:
        """The prompt as chat turns, without the chat template."""
        return self._chat(
            {role: "".join(piece.text for piece in template.fill(row)) for role, template in self._turns.items()}
        )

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
        texts = {role: self._fill(template, row) for role, template in self._turns.items()}
        return self._apply_template(texts, as_parts=self._takes_parts) + self._suffix

    def _chat(self, texts: Mapping[str, str]) -> list[Message]:
        """`texts` has a message for each role. The examples stand before the user's."""
        *system, user = ({"role": role, "content": text} for role, text in texts.items())
        return [*system, *self._examples, user]

    def _apply_template(self, texts: Mapping[str, str], *, as_parts: bool) -> str:
        messages: list[Any] = self._chat(texts)
        if self._chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        if as_parts:
            messages = [{**own, "content": [{"type": "text", "text": own["content"]}]} for own in messages]
        return self._tokenizer.apply_chat_template(messages, **self._template_arguments)

    def _renders(self, role: str, *, as_parts: bool) -> bool:
        """Whether the message of this role reaches the prompt."""
        texts = dict.fromkeys(self._turns, "a") | {role: _MARKER}
        try:
            return _MARKER in self._apply_template(texts, as_parts=as_parts)
        except Exception:  # `_render_probe` words it
            return False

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


def _control_tokens(tokenizer: Any, chat_template: str, reasoning_borders: set[str]) -> set[str]:
    """Added tokens that steer the model. Others, such as runs of spaces or HTML tags, are ordinary text."""
    return {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special
        or token.content in reasoning_borders
        or token.content.startswith("<|")
        or (token.content in chat_template and not token.content.isspace())
    }


def _special_tokens_in(tokenizer: Any, texts: Sequence[str]) -> frozenset[str]:
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return frozenset(token for token in special if any(token in text for text in texts))


def _asks_for_reasoning(prompt: str, tags: Tags) -> bool:
    """Whether the prompt shows the tags to the model, as Magistral's system message does, and not as an ended block."""
    return tags.open in prompt and not prompt.rstrip().endswith(tags.close)


def _tokenizer_ignoring_breaks(backend: Any, controls: set[str]) -> Any:
    """A copy that looks for control tokens in the raw text, and only then removes our breaks."""
    spec = json.loads(backend.to_str())
    remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
    spec["truncation"] = spec["padding"] = None
    for token in spec["added_tokens"]:
        token["normalized"] = token["normalized"] and token["content"] not in controls
    return Tokenizer.from_str(json.dumps(spec))
