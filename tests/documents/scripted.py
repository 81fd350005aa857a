"""Rows through the real codec, with replies that a test dictates."""

from datetime import date
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.config.fields import PromptTemplates
from pipeline.config.job import EngineSettings
from pipeline.requests import BackendInfo, FinishReason, Generation
from pipeline.rewrite.codec import RowCodec

BACKEND = BackendInfo(batch_size=1, max_request_tokens=2**20, vocabulary=1)


def scripted(prompt="{text}", *, files=False, context=2**20, truncate=False, **sections):
    """A function of a text and its reply. That may be a function of each piece, and may come with a FinishReason."""
    words = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = SimpleNamespace(backend_tokenizer=words, chat_template=None, bos_token=None, added_tokens_decoder={})
    settings = EngineSettings(model={"name": "any"}, prompt={"user": prompt}, **sections)
    user = PromptTemplates.parse(None, prompt, ["text"], "text").user
    templates = PromptTemplates(None, user, "text", texts_are_files=files)
    codec = RowCodec(settings, templates, tokenizer, context, today=date(2020, 1, 1), truncate=truncate)

    def complete(text, answer):
        group = codec.encode([{"text": text}], [("", 0)], BACKEND)
        for request, piece in zip(group.requests, group.rows[0].pieces, strict=True):
            reply = answer(piece.source) if callable(answer) else answer
            reply, ending = reply if isinstance(reply, tuple) else (reply, FinishReason.END_TOKEN)
            group.record(Generation(request.id, np.zeros(1, np.int32), ending, reply, error="refused", steps=1))
        return codec.decode(group)[0]

    return complete
