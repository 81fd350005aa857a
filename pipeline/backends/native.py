"""The native backend: a transformers model in this process, run by our own decode loop in `engine/`."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import torch
from llguidance import LLMatcher

from ..config.fields import PromptTemplates
from ..config.job import EngineSettings
from ..config.sections import Model
from ..config.speculation import Speculation
from ..drafting.chain import Chain, ChainEntry
from ..drafting.protocol import DraftLimits, History
from ..engine.capacity import choose_capacity
from ..engine.constraint import Constraint, ForcedDrafter
from ..engine.cost import probe_cost
from ..engine.keep_bias import KeepBias
from ..engine.loop import DecodeLoop
from ..engine.rehearsal import rehearse
from ..engine.sampling import Sampler, checked_draw
from ..engine.speculator import Caches, Speculator
from ..engine.stopping import StoppingCriteria
from ..errors import RedraftError
from ..model.assembly import assemble
from ..model.files import downloading_weights
from ..model.loading import Checkpoint
from ..model.runner import ModelRunner
from ..model.slow_paths import SlowPaths
from ..model.step import PAGE, StepLimits, pages_for
from ..ngram.dynamic import add_passages
from ..ngram.passages import Passages
from ..requests import Backend, BackendInfo, BackendStats, Generation, Request, peak_host_memory
from ..rewrite.codec import RowCodec
from ..rewrite.grammar import reply_matcher
from ..rewrite.rewriter import Rewriter

_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}  # of a logit, at least
_TIE_TRIES = 48  # each moves a given pair of logits towards each other with a chance of a quarter


def load_native(
    settings: EngineSettings,
    templates: PromptTemplates,
    device: torch.device,
    *,
    today: date,
    truncate: bool = False,
    memory_share: float = 1.0,
    caches: Caches | None = None,
    speculations: Sequence[Speculation] = (),
    draft_models: Mapping[str, Model] | None = None,
) -> Rewriter:
    """`speculations` are all that the backend may be configured with, the first to begin with; by default the job's."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # Triton and graphs use the current one
    # These read no weights, so what they refuse is refused quickly.
    checkpoint = Checkpoint(settings.model)
    checkpoint.warn_of_unused_defaults(settings.sampling)
    codec = RowCodec(settings, templates, checkpoint.tokenizer, checkpoint.max_context, today=today, truncate=truncate)
    matcher = reply_matcher(settings, codec.encoder, checkpoint.tokenizer, checkpoint.end_tokens)
    speculator = Speculator(
        speculations or [settings.speculation],
        checkpoint,
        settings.cache.dynamic_mb,
        caches or Caches(),
        draft_models or {},
    )
    with downloading_weights(settings.model):
        rehearse(settings.sampling, speculator.speculations, has_keep_bias=bool(settings.editing.bias))
    try:
        return Rewriter(codec, NativeBackend(settings, checkpoint, codec, matcher, speculator, device, memory_share))
    except torch.OutOfMemoryError as error:  # another worker would fare no better
        raise RedraftError(
            f"The GPU ran out of memory while loading {checkpoint.name}. Lower workers.kv_cache_mb if it is set, give "
            "each worker a whole GPU, or use a smaller model or a larger GPU."
        ) from error


class NativeBackend(Backend):
    """Owns the model, its KV cache and the decode loop. Its text doesn't depend on the drafts or the batch."""

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        codec: RowCodec,
        matcher: LLMatcher | None,
        speculator: Speculator,
        device: torch.device,
        memory_share: float,
    ) -> None:
        self._settings = settings
        self._matcher = matcher
        self.speculator = speculator
        self.max_context = checkpoint.max_context
        self._bias = settings.editing.bias if codec.splitter.follows_source else 0.0
        self._end_token = checkpoint.tokenizer.eos_token_id or next(iter(checkpoint.end_tokens), 0)

        # The weights come first, since the KV cache takes the memory that they leave.
        slow_paths = SlowPaths.on(device, allow_on_gpu=settings.workers.allow_slow_paths)
        self.model = assemble(checkpoint, device, slow_paths, margin=self._margin())
        speculator.load(self.model, memory_share, slow_paths)
        vocabulary = self.model.vocabulary
        self._draw = checked_draw(settings.sampling, vocabulary, self.model.shape, slow_paths)
        self.capacity = choose_capacity(
            settings.workers,
            self.model.shape,
            vocabulary,
            self.max_context,
            memory_share,
            is_int8=bool(settings.model.quantize),
            drafting_page_bytes=speculator.page_bytes,
            drafting_state_bytes=speculator.state_bytes,
            drafting_is_optional=speculator.is_optional,
        )
        self.runner = ModelRunner(self.model, self.capacity.pages)

        rows, pass_tokens, pages = self.capacity.rows, self.capacity.pass_tokens, self.capacity.pages
        self.prefix = codec.encoder.prefix
        # A draft model gets extra pages for the instruction, unless it is long for a KV cache of this size.
        kept = self.prefix if 4 * pages_for(len(self.prefix)) <= pages else []
        speculator.allocate(DraftLimits(rows, pass_tokens, self.capacity.drafting_pages, pages, self.max_context, kept))
        step_limits = StepLimits(rows, 2 * pass_tokens, self.capacity.samples, self.max_context)
        self.runner.record_graphs(step_limits, slow_paths)
        self.cost = probe_cost(self.runner, pass_tokens, self.max_context)

        self.stopping = StoppingCriteria(
            is_end=np.isin(np.arange(vocabulary), checkpoint.end_tokens),
            stop_suspects=codec.decoder.stop_suspects(vocabulary),
            has_stopped=codec.decoder.has_stopped,
            stop_loops=settings.sampling.stop_loops,
        )
        for speculation in speculator.speculations:
            self._warm_up(speculation)
        self.loop = self.new_loop(speculator.speculations[0])
        self.info = self._describe()

    def add(self, requests: Sequence[Request]) -> None:
        if self.model.shape.device.type == "cuda":
            torch.cuda.set_device(self.model.shape.device)  # another engine in this process may have changed it
        self.loop.add(requests)

    def step(self) -> list[Generation]:
        return self.loop.step()

    def clear(self) -> None:
        self.loop.clear()

    def stats(self) -> BackendStats:
        device = self.model.shape.device
        return BackendStats(
            peak_memory_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_memory(),
            strategy_notes=self.loop.notes(),
            pauses_by_strategy=dict(self.loop.pauses()),
        )

    def learn(self, outputs: Passages) -> None:
        if self.loop.levels:
            add_passages(self.loop.levels.dynamic, outputs)

    def reconfigure(self, speculation: Speculation, batch_size: int) -> None:
        self.loop = self.new_loop(speculation, batch_size)
        self.info = replace(self.info, batch_size=batch_size, learns=bool(self.loop.strategies))

    def near_ties(self, request: Request, output: Sequence[int]) -> set[int]:
        """Samples many times, each time with the logits moved up or down by a rounding error."""
        known = [*request.prompt.tolist(), *output]
        shape = self.model.shape
        self.loop.forget_prefixes()
        logits = self.runner.prefill(known, self.capacity.pass_tokens).float()
        least = _ROUNDING[torch.bfloat16 if self._settings.model.quantize else shape.dtype]
        rounding = _spacing(logits, shape.dtype).clamp_min(least)
        signs = torch.randint(2, (_TIE_TRIES, logits.shape[1]), generator=torch.Generator().manual_seed(0)) * 2 - 1
        history = History.of_one_row(np.array(known), len(known), len(request.prompt))
        if constraint := self._new_constraint(1):
            constraint.begin(history, np.zeros(1, np.int32))
            constraint.apply_to_row(logits, history, 0)
        if keep_bias := self._new_keep_bias(1):
            keep_bias.begin(history, np.zeros(1, np.int32), [request])
            keep_bias.apply_to_row(logits, 0)
        tokens = self._new_sampler(1).sample_like_target(
            history,
            keys=np.array([request.key], np.uint64),
            logits=logits + rounding * signs.to(shape.device),
            slots=np.zeros(_TIE_TRIES, np.int32),
            paths=np.zeros((_TIE_TRIES, 0), np.int64),
        )
        return {token for token in tokens.tolist() if token >= 0}

    def new_loop(self, speculation: Speculation, rows: int | None = None, chain: Chain | None = None) -> DecodeLoop:
        """A loop that has learnt nothing from earlier output. Loops share the KV cache, so it replaces the last one."""
        capacity = self.capacity if rows is None else replace(self.capacity, rows=rows)
        sampler = self._new_sampler(capacity.rows)
        chain = chain or self.speculator.new_chain(speculation, capacity.rows)
        constraint = self._new_constraint(capacity.rows)
        if constraint and chain.names:
            chain = chain.led_by(ChainEntry("shape", ForcedDrafter(constraint)))
        return DecodeLoop(
            self.runner,
            capacity,
            sampler,
            self.stopping,
            chain,
            copy.deepcopy(self.cost),
            len(self.prefix),
            self.max_context,
            self._new_keep_bias(capacity.rows),
            constraint,
            has_budget=bool(chain.names) and speculation.budget == "auto",
        )

    def _margin(self) -> float | None:
        """How far below the best a logit may be and still be chosen, here or in `near_ties`. None if any may be."""
        sampling = self._settings.sampling
        if sampling.temperature or sampling.repetition_penalty != 1 or sampling.presence_penalty:
            return None
        return self._bias + 10 * _ROUNDING[torch.float32]

    def _new_sampler(self, rows: int) -> Sampler:
        return Sampler(self._settings.sampling, rows, self.model.vocabulary, self.model.shape.device, self._draw)

    def _new_keep_bias(self, rows: int) -> KeepBias | None:
        return KeepBias(self._bias, self._end_token, rows) if self._bias else None

    def _new_constraint(self, rows: int) -> Constraint | None:
        return Constraint(self._matcher, self.model.apply_mask, rows) if self._matcher else None

    def _warm_up(self, speculation: Speculation) -> None:
        """Run a short row, so that compiling the loop's kernels counts as loading."""
        loop = self.new_loop(speculation)
        prompt = np.zeros(min(4, loop.longest_row - 1), np.int32)
        loop.add([Request(0, prompt, min(3, loop.longest_row - len(prompt)), source=prompt)])
        while loop.busy:
            loop.step()

    def _describe(self) -> BackendInfo:
        device = self.model.shape.device
        on_gpu = device.type == "cuda"
        return BackendInfo(
            kernels=self.runner.kernel_names | self.speculator.kernel_names,
            batch_size=self.capacity.rows,
            max_request_tokens=self.capacity.pages * PAGE,
            vocabulary=self.model.vocabulary,
            device=f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}" if on_gpu else device.type,
            device_name=torch.cuda.get_device_name(device) if on_gpu else device.type,
            threads=torch.get_num_threads(),
            prefix_tokens=len(self.prefix),
            kv_cache_tokens=self.capacity.pages * PAGE,
            step_tokens=self.capacity.pass_tokens,
            cache_version=self.speculator.caches.version,
            learns=bool(self.loop.strategies),
        )


def _spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The gap from each value to the next in `dtype`. In bfloat16 it is 0.25 from 32 on, and 0.5 from 64 on."""
    return torch.finfo(dtype).eps * torch.exp2(values.frexp().exponent - 1.0)
