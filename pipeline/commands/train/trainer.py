"""Epochs of training, with progress and checkpoints."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from ...errors import RedraftError
from ...model.eagle.head import encode_weights
from .folder import HeadFolder
from .student import Student
from .teacher import Teacher

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MOST_HELD_OUT = 32, 256
_STEP_TOKENS = 400  # of output
_SAVE_SECONDS, _LOG_SECONDS = 120, 15


class Trainer:
    """`sizes` has the output tokens of each of the teacher's rows, which are in random order."""

    def __init__(self, teacher: Teacher, tokenizer: str, sizes: Sequence[int], epochs: int) -> None:
        self._teacher, self._sizes, self._epochs = teacher, sizes, epochs
        self._held_out = min(_MOST_HELD_OUT, len(sizes) // _HELD_OUT_SHARE)
        learnt = sizes[self._held_out :]
        self._epoch_steps = min(len(learnt), -(-sum(learnt) // _STEP_TOKENS))
        self._steps = epochs * self._epoch_steps
        self._student = Student(teacher, tokenizer, [teacher.lesson(row) for row in range(min(16, len(sizes)))])

    def run(self, folder: HeadFolder, target: str, recipe: dict[str, Any]) -> dict[str, Any]:
        if folder.saved:
            log.info(f"Going on from step {folder.saved.step:,} of {self._steps:,}")
            self._student.restore(folder.saved.state)
        self._train(folder, folder.saved.step if folder.saved else 0)
        student, teacher = self._student, self._teacher
        result = {
            "rows": len(self._sizes) - self._held_out,
            "tokens": sum(self._sizes[self._held_out :]),
            "epochs": self._epochs,
            "steps": self._steps,
            "draft_vocabulary": student.design.draft_vocabulary,
            "held_out_rows": self._held_out,
            "accuracy_by_depth": self._accuracy(),
        }
        weights = encode_weights(student.weights(), teacher.target_ids, student.design.layer.vocab_size)
        folder.finish(weights, student.design.to_config(target, recipe=recipe, result=result))
        return result

    def _train(self, folder: HeadFolder, first: int) -> None:
        folder.save(first, self._student.state())  # finds a folder that can't be written, before the work
        saved_at = logged_at = time.monotonic()
        logged_step, losses = first, []
        for step in range(first, self._steps):
            epoch, within = divmod(step, self._epoch_steps)
            if not within or step == first:
                order = self._held_out + np.random.default_rng(epoch).permutation(len(self._sizes) - self._held_out)
                batches = np.array_split(order, self._epoch_steps)
            lessons = [self._teacher.lesson(row) for row in batches[within].tolist()]
            losses.append(float(self._student.learn(lessons, step, self._steps).loss))
            if not np.isfinite(losses[-1]):
                raise RedraftError("The model's features overflowed. Use model.dtype: bfloat16 or float32.")
            now, ends_epoch = time.monotonic(), within + 1 == self._epoch_steps
            if now - saved_at > _SAVE_SECONDS or ends_epoch:
                folder.save(step + 1, self._student.state())
                saved_at = now
            if now - logged_at > _LOG_SECONDS or ends_epoch:
                left = round((now - logged_at) / (step + 1 - logged_step) * (self._epoch_steps - within - 1))
                rest = "done" if ends_epoch else f"{timedelta(seconds=left)} left in the epoch"
                log.info(
                    f"Epoch {epoch + 1} of {self._epochs}, step {within + 1:,} of {self._epoch_steps:,}: "
                    f"loss {np.mean(losses):.2f}, {rest}"
                )
                logged_at, logged_step, losses = now, step + 1, []
            if ends_epoch and (accuracy := self._accuracy()):
                log.info(f"After epoch {epoch + 1}, {accuracy[0]:.1%} of first guesses on held-out rows are right")

    def _accuracy(self) -> list[float]:
        if not self._held_out:
            return []
        marks = [self._student.examine([self._teacher.lesson(row)]) for row in range(self._held_out)]
        right, asked = torch.stack([torch.stack(mark[1:]) for mark in marks]).sum(0)
        return (right / asked.clamp_min(1)).tolist()
