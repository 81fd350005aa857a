import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine.stopping import _longest_repetition, is_looping

from .harness import decode, load, oracle_for, results

PROSE = list(range(1000, 1200))


def looping(prompt, output):
    return is_looping(np.array(prompt, np.int32), np.array(output, np.int32))


def test_endless_repetition_is_a_loop():
    assert looping(PROSE, [*PROSE[:20], *[7] * 64])
    assert looping(PROSE, [*PROSE[:20], *PROSE[20:60] * 4])


def test_a_few_repeats_are_not():
    assert not looping(PROSE, [*PROSE[:90], *[7] * 40])
    assert not looping(PROSE, PROSE[:60] * 3)


def test_repetition_that_the_document_holds_is_not_a_loop_even_when_reworded():
    document = [*PROSE, *[1, 2, 3, 4, 5] * 60]
    assert not looping(document, [1, 2, 3, 4, 5] * 60)
    assert not looping(document, [1, 2, 9, 9, 8, 4, 5] * 60)
    assert looping(document, [1, 2, 3, 4, 5] * 140)


@given(st.lists(st.integers(0, 2), max_size=40))
def test_the_longest_repetition_equals_a_full_search(tokens):
    spans = [
        end - start
        for start in range(len(tokens))
        for end in range(start + 2, len(tokens) + 1)
        for period in range(1, (end - start) // 2 + 1)
        if tokens[start : end - period] == tokens[start + period : end]
    ]
    assert _longest_repetition(np.array(tokens, np.int32)) == max(spans, default=0)


def test_a_looping_row_ends_at_the_same_token_with_and_without_drafts(llama):
    # Rewarding what was written makes the model repeat itself.
    endless = decode(load(llama, max_new_tokens=300, presence_penalty=-50), ["Short."])
    rewriter = load(llama, max_new_tokens=300, presence_penalty=-50, stop_loops=True)
    plain = decode(rewriter, ["Short."])
    assert (endless[0].status, plain[0].status) == ("truncated", "looping")
    assert plain[0].output_tokens < 100
    assert results(decode(rewriter, ["Short."], oracle_for(rewriter, ["Short."], endless, depth=37))) == results(plain)
