"""EAGLE-3 heads for tiny models."""

from functools import cache

import numpy as np
import torch

from pipeline import Engine
from pipeline.commands.train.folder import HeadFolder
from pipeline.commands.train.teacher import Teacher
from pipeline.commands.train.trainer import Trainer
from pipeline.config.sections import Model
from pipeline.model.loading import Checkpoint, fingerprint
from pipeline.ngram.passages import KnownRow

from .tables import sentences
from .tiny import chat_tokens

ROWS = 16


@cache
def known_rows(target):
    texts = sentences(ROWS)
    completions = Engine(target, sampling={"max_new_tokens": 60, "stop_loops": False}).generate(texts)
    return [
        KnownRow(np.array(chat_tokens(target, text), np.int32), 0, np.array(done.tokens, np.int32))
        for text, done in zip(texts, completions, strict=True)
        if len(done.tokens) > 1
    ]


def new_course(target, epochs):
    checkpoint, rows = Checkpoint(Model(name=str(target))), known_rows(target)
    teacher = Teacher(checkpoint, torch.device("cpu"), rows, 0)
    return Trainer(teacher, fingerprint(checkpoint.tokenizer), [len(row.output) for row in rows], epochs)


def train_head(folder, target, epochs=20):
    new_course(target, epochs).run(HeadFolder(str(folder), {}, restart=False), str(target), {})
    return folder
