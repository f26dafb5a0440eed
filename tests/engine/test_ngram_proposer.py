import random

import pytest

from handrail.engine.ngram_proposer import NgramProposer

pytestmark = pytest.mark.once


def test_it_goes_on_as_the_longest_match_did():
    assert NgramProposer([1, 2, 3, 4, 50, 51, 52, 9, 4, 60, 1, 2, 3, 4]).propose(3) == (50, 51, 52)


def test_it_has_nothing_to_say_without_a_match():
    assert NgramProposer([1, 2, 3]).propose(5) == ()


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert NgramProposer([7, 8] * 6).propose(5) == (7, 8, 7, 8, 7)


def test_it_backs_off_on_noise_and_comes_back_on_a_copy():
    rng = random.Random(0)
    text = rng.choices(range(40), k=400)
    proposer, wasted = NgramProposer(text[:200]), 0
    for token in text[200:]:
        wasted += len(proposer.propose(5))
        proposer.append(token)
    assert wasted < 20
    for token in text[:15]:
        proposer.append(token)
    assert proposer.propose(5) == tuple(text[15:20])
