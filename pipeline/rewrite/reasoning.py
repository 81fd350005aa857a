"""The tags that models put around their reasoning, and parting a reply's reasoning from its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tags:
    """A reply is laid out as: open, head, the reasoning, tail, close, gap, the answer."""

    open: str
    close: str
    head: str = ""
    tail: str = ""
    gap: str = ""
    is_compulsory: bool = False  # whether such a model reasons whatever its chat template is told
    stripped: "Tags | None" = None  # what is left of them when a server drops special tokens

    @property
    def opening(self) -> str:
        return self.open + self.head

    @property
    def closing(self) -> str:
        return self.tail + self.close + self.gap


def _xml_tags(name: str) -> Tags:
    return Tags(f"<{name}>", f"</{name}>", head="\n", tail="\n", gap="\n\n")


_KNOWN = (
    _xml_tags("think"),
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>", "<channel|>", head="thought\n", tail="\n", stripped=Tags("thought\n", "<channel|>")),  # Gemma 4
    Tags(  # gpt-oss
        "<|channel|>",
        "<|channel|>final<|message|>",
        head="analysis<|message|>",
        tail="<|end|><|start|>assistant",
        is_compulsory=True,
        stripped=Tags("analysis", "assistantfinal"),
    ),
    Tags("to=self<|message|>", "to=user<|message|>", tail="<|eom|><|start|>assistant ", is_compulsory=True),  # Muse
    Tags("<|content_thinking|>", "<|content_text|>", is_compulsory=True),  # Inkling
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Tags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Tags("◁think▷", "◁/think▷"),  # Kimi
)
_XML_NAME = re.compile(r"</?((?:\w+:)?(?:think|thinking|thought|reasoning))>")  # such as <seed:think>


def declared_tags(tokenizer: Any, chat_template: str) -> list[Tags]:
    """The tags that a model's chat template or its added tokens mention."""
    mentions = "\n".join([chat_template, *(token.content for token in tokenizer.added_tokens_decoder.values())])
    known = [tags for tags in _KNOWN if tags.open in mentions or tags.close in mentions]
    return list(dict.fromkeys([*known, *map(_xml_tags, _XML_NAME.findall(mentions))]))


@dataclass(frozen=True)
class ReasoningParser:
    """Finds reasoning in one model's replies. By default, it is that of a model that isn't known to reason."""

    declared: tuple[Tags, ...] = ()
    special_tokens: frozenset[str] = frozenset()  # those of the tokenizer that the declared tags are made of
    opened: Tags | None = None  # the block that the chat template leaves open at the end of the prompt
    starts_inside: bool = False  # whether that block is sure to be open still; if not, the job has thinking off
    may_start_inside: bool = False  # whether a server applies the template, so that we can't close that block

    def split(self, reply: str, prompt: str | None = None, *, is_cut: bool = False) -> tuple[str | None, str | None]:
        """The answer, or None if the reply ends inside its reasoning; and the reasoning, or None if there is none.

        Given the `prompt`'s text, it also finds blocks that could otherwise be quotations from a document.
        """
        answer = ""
        blocks: list[str] = []
        while tags := next(self._tags_in(reply, prompt, is_cut, is_first=not blocks), None):
            block, is_closed, reply = reply.partition(tags.close)
            is_inside = not blocks and tags == self.opened and self.starts_inside
            if tags.open in block and not is_inside and not block.lstrip().startswith(tags.open):
                before, _, block = block.partition(tags.open)
                answer += before
            block = block.lstrip().removeprefix(tags.open)
            blocks.append(block.removeprefix(tags.head).removesuffix(tags.tail).strip("\n"))
            if not is_closed:
                return None, "\n\n".join(blocks)
            reply = reply.lstrip("\n")
        return answer + reply, "\n\n".join(blocks) if blocks else None

    def join(self, reasoning: str, answer: str) -> str:
        """The reply that a model most likely wrote, going by how chat templates lay it out."""
        tags = self.opened or (*self.declared, *_KNOWN)[0]
        opening = "" if self.starts_inside else tags.opening
        return f"{opening}{reasoning}{tags.closing}{answer}"

    def _tags_in(self, reply: str, prompt: str | None, is_cut: bool, *, is_first: bool) -> Iterator[Tags]:
        """The tags that mark reasoning in this reply, the surest first."""
        start = reply.lstrip()
        if is_first and self.opened and self.starts_inside:
            yield self.opened
        for tags in self.declared:
            if start.startswith((tags.open, tags.close)) and (is_first or not _is_quoted(tags, prompt)):
                yield tags
            # A word of the answer would be followed by a space.
            if is_first and tags.stripped and re.match(rf"{re.escape(tags.stripped.open)}\S", start):
                yield tags.stripped

        for tags in (*self.declared, *_KNOWN):
            if _is_quoted(tags, prompt):
                continue
            if is_first and tags == self.opened and (tags.close in reply or (is_cut and self.may_start_inside)):
                yield tags  # some models go on reasoning although the prompt has closed the block
            if tags.open in self.special_tokens and (tags.open in reply or tags.close in reply):
                yield tags  # anywhere in the reply, since a special token is never a word of the answer
            if start.startswith(tags.open) and (tags.close in reply or is_cut):
                yield tags  # of a model that doesn't declare them


def _is_quoted(tags: Tags, prompt: str | None) -> bool:
    """Whether a reply may have copied these tags from its prompt."""
    return prompt is None or tags.open in prompt or tags.close in prompt
