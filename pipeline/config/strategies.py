"""The registry of strategies: each name, the class that drafts for it, and the settings it uses, with their defaults.

It lies below `drafting` so that a job can be checked without numba or torch.
"""

from typing import Any, NamedTuple


class Registered(NamedTuple):
    drafter: str  # module.Class in `drafting`
    defaults: dict[str, Any]
    needs: str | None = None  # the setting that names its model
    reads_caches: bool = False


_NGRAM = {"ngram_size_n": 12, "ngram_size_m": 48, "n_max": None, "n_min": 0}
_TREE = {"n_max": 16, "n_min": 0, "p_split": 0.1}

REGISTRY = {
    "suffix": Registered("suffix.Suffix", {"n_max": 32, "n_min": 0, "p_min": 0.05}, reads_caches=True),
    "ngram-simple": Registered("ngram_simple.NgramSimple", _NGRAM),
    "ngram-map-k": Registered("ngram_map_k.NgramMapK", _NGRAM),
    "ngram-map-k4v": Registered("ngram_map_k4v.NgramMapK4V", {**_NGRAM, "min_hits": 1}),
    "ngram-mod": Registered("ngram_mod.NgramMod", {"ngram_size_n": 24, "n_max": 64, "n_min": 48}),
    "ngram-cache": Registered("ngram_cache.NgramCache", {"n_max": 8, "n_min": 0}, reads_caches=True),
    "nasd": Registered(
        "nasd.Nasd",
        {
            "ngram_size_n": 3,
            "n_max": 5,
            "n_min": 0,
            "filler_top_k": 3,
            "storage": "multi-level",
            "stop_if_unknown": False,
        },
    ),
    "draft": Registered("draft.DraftModel", {**_TREE, "p_min": 0.75}, needs="draft_model"),
    "eagle3": Registered("eagle3.Eagle3", {**_TREE, "p_min": 0.2}, needs="eagle3_head"),
}
# What `auto` stands for, as far as the job names their models. The first always drafts, and the others compete with it.
AUTO = ("suffix", "eagle3", "draft")
NAMES = ("auto", "none", *REGISTRY)
_IN_LLAMACPP = {"draft-simple": "draft", "draft-eagle3": "eagle3"}


def strategy_name(typed: str) -> str:
    """Our spelling, if it is a strategy's name at all."""
    name = typed.strip().lower().replace("_", "-")
    return _IN_LLAMACPP.get(name, name)
