import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from handrail.core.draft_table import START, ReplyCounter, as_text
from handrail.engine.lookup_proposer import LookupProposer, Openings
from tests.support.requests import request_for

pytestmark = pytest.mark.once


def proposer_for(prompt, *replies, **fields):
    counter = ReplyCounter(10_000)
    for reply in replies:
        counter.add(reply)
    return LookupProposer(replace(request_for(tuple(prompt), 100), **fields), [counter.table], Openings())


def draft(proposer, limit=5):
    return proposer.propose(limit, 0.2).token_ids


def test_it_goes_on_as_the_longest_match_did():
    assert draft(proposer_for([1, 2, 3, 4, 50, 51, 52, 9, 4, 60, 1, 2, 3, 4]), 3) == (50, 51, 52)


def test_it_has_nothing_to_say_without_a_match():
    assert draft(proposer_for([1, 2, 3])) == ()


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert draft(proposer_for([7, 8] * 6)) == (7, 8, 7, 8, 7)


def test_it_backs_off_on_noise_and_comes_back_on_a_copy():
    text = random.Random(0).choices(range(40), k=400)
    proposer, wasted = proposer_for(text[:200]), 0
    for token in text[200:]:
        wasted += len(draft(proposer))
        proposer.append(token)
    assert wasted < 30
    for token in text[:15]:
        proposer.append(token)
    assert draft(proposer) == tuple(text[15:20])


def test_a_table_drafts_the_start_of_a_reply_and_stops_before_its_end_token():
    proposer = proposer_for([1], *[(10, 11, 12, 2)] * 9, eos_token_ids=frozenset({2}))
    assert draft(proposer) == (10, 11, 12)


def test_one_draft_goes_from_the_table_to_the_prompt():
    replies = [(10, 11, 12, 13, 100 + number) for number in range(30)]
    assert draft(proposer_for([10, 11, 12, 13, 70, 71, 1], *replies), 6) == (10, 11, 12, 13, 70, 71)


def test_a_table_that_keeps_failing_is_no_longer_trusted():
    proposer = proposer_for([1], *[(10, 11)] * 9)
    for number in range(12):
        proposer.append(10)
        if not number:
            assert draft(proposer, 1) == (11,)
        proposer.append(50 + number)
    proposer.append(10)
    assert draft(proposer, 1) == ()


def test_a_grammars_forced_tokens_lead_into_the_table():
    grammar = SimpleNamespace(forced=lambda: [20, 21])
    replies = [(number, 21, 22) for number in range(30, 40)]
    assert draft(proposer_for([1], *replies, constraint=grammar)) == (20, 21, 22)


@pytest.mark.parametrize("seed", range(20))
def test_a_shared_table_holds_only_what_that_many_replies_have(seed):
    rng, counter = random.Random(seed), ReplyCounter(capacity := random.Random(seed).choice([40, 5000]))
    replies = [rng.choices(range(5), k=rng.randrange(1, 30)) for _ in range(25)]
    for reply in replies:
        counter.add(reply)
    table, texts = counter.shared_by(3), Counter(START + as_text(reply) for reply in replies)
    assert table.followers and len(counter) <= capacity
    for context, (token, hits, total) in table.followers.items():
        assert 3 <= hits <= min(total, sum(count for text, count in texts.items() if context + token in text))
        assert len(context) == 1 or context[1:] in table.followers
