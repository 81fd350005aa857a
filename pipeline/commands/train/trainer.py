"""The training loop, with its progress messages and checkpoints."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from ...errors import RedraftError
from ...model.eagle.files import encode_weights
from .folder import HeadFolder
from .student import Student
from .teacher import Teacher

log = logging.getLogger(__name__)

_HELD_OUT_ONE_IN = 32
_MAX_HELD_OUT = 256
_STEP_TOKENS = 400  # output tokens in a batch, on average
_SCALING_ROWS = 16  # that the student measures the features' sizes on
_SAVE_SECONDS = 120
_LOG_SECONDS = 15


class Trainer:
    """`sizes` has the output tokens of each of the teacher's rows. They are in random order; the first are held out."""

    def __init__(self, teacher: Teacher, tokenizer: str, sizes: Sequence[int], epochs: int) -> None:
        self._teacher = teacher
        self._epochs = epochs
        self._held_out = min(_MAX_HELD_OUT, len(sizes) // _HELD_OUT_ONE_IN)
        self._training_rows = len(sizes) - self._held_out
        self._training_tokens = sum(sizes[self._held_out :])
        self._epoch_steps = min(self._training_rows, -(-self._training_tokens // _STEP_TOKENS))
        self._steps = epochs * self._epoch_steps
        first_examples = [teacher.example(row) for row in range(min(_SCALING_ROWS, len(sizes)))]
        self._student = Student(teacher, tokenizer, first_examples)

    def run(self, folder: HeadFolder, target: str, recipe: dict[str, Any]) -> dict[str, Any]:
        """Train, from the folder's checkpoint if it has one. Writes the head, and returns its figures."""
        student = self._student
        first_step = 0
        if folder.saved:
            first_step = folder.saved.step
            log.info(f"Going on from step {first_step:,} of {self._steps:,}")
            student.restore(folder.saved.state)
        self._train(folder, first_step)
        result = {
            "rows": self._training_rows,
            "tokens": self._training_tokens,
            "epochs": self._epochs,
            "steps": self._steps,
            "draft_vocabulary": student.design.draft_vocabulary,
            "held_out_rows": self._held_out,
            "accuracy_by_depth": self._accuracy_by_depth(),
        }
        weights = encode_weights(student.weights(), self._teacher.target_ids, student.design.layer.vocab_size)
        folder.finish(weights, student.design.to_config(target, recipe=recipe, result=result))
        return result

    def _train(self, folder: HeadFolder, first_step: int) -> None:
        folder.save(first_step, self._student.state())  # so that a folder that can't be written fails before the work
        saved_at = logged_at = time.monotonic()
        losses: list[float] = []  # since the last message
        for step in range(first_step, self._steps):
            epoch, batch = divmod(step, self._epoch_steps)
            if batch == 0 or step == first_step:
                batches = self._batches(epoch)
            examples = [self._teacher.example(row) for row in batches[batch].tolist()]
            losses.append(float(self._student.train_step(examples, step, self._steps).loss))
            if not np.isfinite(losses[-1]):
                raise RedraftError("The model's features overflowed. Use model.dtype: bfloat16 or float32.")

            now = time.monotonic()
            ends_epoch = batch + 1 == self._epoch_steps
            if now - saved_at > _SAVE_SECONDS or ends_epoch:
                folder.save(step + 1, self._student.state())
                saved_at = now
            if now - logged_at > _LOG_SECONDS or ends_epoch:
                self._log_progress(epoch, batch, losses, now - logged_at)
                logged_at = now
                losses = []
            if ends_epoch and self._held_out:
                accuracy = self._accuracy_by_depth()[0]
                log.info(f"After epoch {epoch + 1}, {accuracy:.1%} of first guesses on held-out rows are right")

    def _batches(self, epoch: int) -> list[np.ndarray]:
        """The rows of each step. They depend on the epoch alone, so a resumed training sees the same."""
        order = self._held_out + np.random.default_rng(epoch).permutation(self._training_rows)
        return np.array_split(order, self._epoch_steps)

    def _log_progress(self, epoch: int, batch: int, losses: Sequence[float], seconds: float) -> None:
        """`seconds` is the time that the steps of `losses` took."""
        steps_left = self._epoch_steps - batch - 1
        time_left = timedelta(seconds=round(seconds / len(losses) * steps_left))
        outlook = f"{time_left} left in the epoch" if steps_left else "done"
        log.info(
            f"Epoch {epoch + 1} of {self._epochs}, step {batch + 1:,} of {self._epoch_steps:,}: "
            f"loss {np.mean(losses):.2f}, {outlook}"
        )

    def _accuracy_by_depth(self) -> list[float]:
        if not self._held_out:
            return []
        metrics = [self._student.evaluate([self._teacher.example(row)]) for row in range(self._held_out)]
        correct = torch.stack([row.correct for row in metrics]).sum(0)
        total = torch.stack([row.total for row in metrics]).sum(0)
        return (correct / total.clamp_min(1)).tolist()
