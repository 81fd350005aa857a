import pytest
import torch

from pipeline import Engine, JobError

from ..tiny import TEXTS, chat_tokens, generate, stock
from .harness import decode, load, results


def test_each_bad_row_gets_its_status_and_the_rest_go_on(llama):
    engine = Engine(llama, sampling={"max_new_tokens": 5})
    completions = engine.generate([None, " \n", b"caf\xe9", "\ud800", "word " * 600, "x" * 10**6, b"Short."])
    statuses = ["empty_input"] * 2 + ["invalid_input"] * 2 + ["too_long"] * 2 + ["truncated"]
    assert [done.status for done in completions] == statuses
    assert all(done.text is None and done.error for done in completions[:-1])
    assert list(completions[-1].tokens) == generate(llama, "Short.", 5)


def test_rows_may_have_several_fields(llama):
    engine = Engine(llama, "{n}: {body}", fields=["body", "n"], sampling={"max_new_tokens": 5})
    filled, lacking = engine.generate([{"body": "{n}", "n": 3}, {"body": "x"}])
    assert list(filled.tokens) == generate(llama, "3: {n}", 5)
    assert (lacking.status, lacking.error) == ("invalid_input", "'n' is null")


def test_the_automatic_limit_is_twice_the_text_plus_128(llama):
    [done] = decode(load(llama, presence_penalty=-50), [TEXTS[0]])
    assert done.output_tokens == 2 * len(stock(llama)[1].encode(TEXTS[0], add_special_tokens=False)) + 128


def test_the_instruction_is_computed_once(llama, monkeypatch):
    instruction = TEXTS[0] + "\n"
    engine = Engine(llama, instruction + "{text}", sampling={"max_new_tokens": 1})
    engine.generate(["The first row computes it."])
    runner, computed = engine._rewriter.backend.runner, []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda step: computed.append(len(step.tokens)) or forward(step))

    completions = engine.generate(TEXTS)

    assert [list(done.tokens) for done in completions] == [generate(llama, instruction + text, 1) for text in TEXTS]
    shared = len(chat_tokens(llama, instruction)) - len(chat_tokens(llama, "")) + 2
    assert sum(computed) <= sum(done.prompt_tokens - shared for done in completions)


def test_a_row_too_large_for_the_whole_cache_is_an_error_that_names_the_setting(llama):
    small, growing, large = decode(
        load(llama, workers={"kv_cache_mb": 0.05}, max_new_tokens=40), ["a", "a " * 46, "a " * 150]
    )
    assert list(small.tokens) == generate(llama, "a", 40)
    assert all(done.status == "error" and "kv_cache_mb" in done.error for done in (growing, large))


def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(llama, monkeypatch, caplog):
    rewriter = load(llama, max_new_tokens=20, repetition_penalty=1.2)
    expected, forward = decode(rewriter, TEXTS), rewriter.backend.runner.forward

    def cramped(step):
        if len(step.tokens) > 6:
            raise torch.OutOfMemoryError
        return forward(step)

    monkeypatch.setattr(rewriter.backend.runner, "forward", cramped)
    assert results(decode(rewriter, TEXTS, strategies="suffix")) == results(expected)
    assert "Out of memory" in caplog.text


def test_a_row_whose_scores_overflow_is_an_error_and_harms_no_other(llama):
    rewriter = load(llama, max_new_tokens=3)
    expected = decode(rewriter, TEXTS[:2])
    poison = stock(llama)[1].encode("~", add_special_tokens=False)
    rewriter.backend.model.module.get_input_embeddings().weight[poison] = torch.inf
    broken, *rest = decode(rewriter, ["~" * 200, *TEXTS[:2]], rows=1)
    assert (broken.status, broken.text) == ("error", None)
    assert results(rest) == results(expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": "Fix {txet}"}, "Did you mean 'text'"),
        ({"sampling": {"top_p": 2}}, "sampling.top_p"),
        ({"workers": {"count": 2}}, "only applies to a job"),
        ({"prompt": "word " * 600 + "{text}"}, "The prompt alone"),
    ],
)
def test_bad_arguments_are_refused(llama, arguments, cause):
    with pytest.raises(JobError, match=cause):
        Engine(llama, **arguments)
