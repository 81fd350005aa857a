"""A loaded model and everything around it, wired together."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import torch

from ..config.fields import PromptTemplates
from ..config.job import EngineSettings
from ..config.speculation import Speculation
from ..drafting.assistants import DraftLimits
from ..drafting.chain import Chain
from ..engine.batch import Request
from ..engine.capacity import choose_capacity
from ..engine.endings import EndRules
from ..engine.loop import DecodeLoop
from ..engine.probing import probe_cost
from ..engine.sampling import Sampler
from ..engine.speculator import Caches, Speculator
from ..errors import JobError
from ..model.assembly import assemble
from ..model.loading import Checkpoint
from ..model.runner import Runner
from ..model.step import PAGE, pages_for
from ..rewrite.codec import Bounds, RowCodec
from ..rewrite.completion import Completion
from ..rewrite.outputs import OutputDecoder
from ..rewrite.pieces import RowSplitter
from ..rewrite.prompts import PromptEncoder
from ..rewrite.rewriter import Workset


class Rewriter:
    """Owns the model and its KV cache. Loops made from it share both, so only one may run at a time."""

    def __init__(
        self,
        settings: EngineSettings,
        templates: PromptTemplates,
        device: torch.device,
        *,
        today: date,
        truncate: bool = False,
        memory_share: float = 1.0,
        caches: Caches | None = None,
        alternatives: Sequence[Speculation] = (),
        commits: Mapping[str, str] | None = None,
    ) -> None:
        """`alternatives` are the speculations that loops will be made with, if not the job's own.

        `commits` pins their hub models, by name.
        """
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton and graphs use the current one
        checkpoint = Checkpoint(settings.model)
        checkpoint.mention_unused_defaults(settings.sampling)
        self.max_context = checkpoint.max_context
        encoder = PromptEncoder(checkpoint.tokenizer, settings.prompt, templates, today)
        if encoder.overhead >= self.max_context:
            raise JobError(
                f"The prompt alone has {encoder.overhead} tokens, but the context holds {self.max_context}. "
                "Shorten the prompt, or raise model.max_context."
            )
        splitter = RowSplitter(encoder, settings, self.max_context, truncate=truncate)

        speculations = alternatives or [settings.speculation]
        self.speculator = Speculator(
            speculations, checkpoint, settings.cache.dynamic_mb, caches or Caches(), commits or {}
        )
        self.model = assemble(checkpoint, device)
        self.speculator.load(self.model, memory_share)
        vocabulary = self.model.vocabulary
        self.capacity = choose_capacity(
            settings.workers,
            self.model.shape,
            vocabulary,
            self.max_context,
            memory_share,
            is_int8=bool(settings.model.quantize),
            drafting_page_bytes=self.speculator.page_bytes,
        )
        self.runner = Runner(self.model, self.capacity.pages)
        rows, pass_tokens = self.capacity.rows, self.capacity.pass_tokens
        self.prefix = encoder.prefix if 4 * pages_for(len(encoder.prefix)) <= self.capacity.pages else []
        self.speculator.settle(
            DraftLimits(rows, pass_tokens, self.capacity.drafting_pages, self.max_context, self.prefix)
        )
        self.runner.record_graphs(rows, 2 * pass_tokens, rows + pass_tokens, self.max_context)
        self._cost = probe_cost(self.runner, pass_tokens, self.max_context)
        self.runner.store_prefix(self.prefix, pass_tokens, self.speculator.see_prefix)

        self._sampling = settings.sampling
        self.decoder = decoder = OutputDecoder(
            checkpoint.tokenizer,
            settings.sampling.stop,
            reasons=encoder.reasons,
            starts_in_reasoning=encoder.starts_in_reasoning,
        )
        is_end = np.isin(np.arange(vocabulary), checkpoint.end_tokens)
        self.rules = EndRules(
            is_end, decoder.stop_suspects(vocabulary), decoder.has_stopped, settings.sampling.stop_loops
        )
        limits = Bounds((self.capacity.pages - pages_for(len(self.prefix))) * PAGE, vocabulary)
        self.codec = RowCodec(settings, splitter, decoder, limits)
        for speculation in speculations:
            self._warm_up(speculation)

    def new_loop(self, speculation: Speculation, rows: int | None = None, chain: Chain | None = None) -> DecodeLoop:
        """A loop that has learnt nothing from earlier output. `rows` and `chain` replace the job's own."""
        capacity = self.capacity if rows is None else replace(self.capacity, rows=rows)
        sampler = Sampler(self._sampling, capacity.rows, self.model.vocabulary, self.model.shape.device)
        chain = chain or self.speculator.new_chain(speculation, capacity.rows)
        cost = copy.deepcopy(self._cost) if chain.names and speculation.budget == "auto" else None
        return DecodeLoop(self.runner, capacity, sampler, self.rules, chain, cost, self.prefix, self.max_context)

    def rewrite(
        self, loop: DecodeLoop, rows: Sequence[Mapping[str, Any]], sources: Sequence[tuple[str, int]]
    ) -> list[Completion]:
        """Run `rows` to their ends on an idle loop. A row's source, a file's name and a place, seeds its draws."""
        return self.finish(loop, self.codec.prepare(rows, sources))

    def finish(self, loop: DecodeLoop, work: Workset) -> list[Completion]:
        if self.model.shape.device.type == "cuda":
            torch.cuda.set_device(self.model.shape.device)  # another engine may have taken its turn
        try:
            loop.add(work.longest_first())
            while loop.busy:
                for finished in loop.step():
                    work.record(finished)
        finally:
            loop.clear()
        return self.codec.complete(work, loop.strategies)

    def _warm_up(self, speculation: Speculation) -> None:
        """Run a short row, so that compiling the loop's kernels counts as loading."""
        loop = self.new_loop(speculation)
        prompt = np.zeros(min(4, loop.longest_row - 1), np.int32)
        loop.add([Request(0, prompt, min(3, loop.longest_row - len(prompt)))])
        while loop.busy:
            loop.step()
