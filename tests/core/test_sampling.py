"""Defaults, ranges, and whether a request is greedy or sampled."""

import pytest

from handrail.core.sampling import SamplingParams, wants_sampling

pytestmark = pytest.mark.once


def resolved(given, defaults=None, clamp=None, convention="handler"):
    return SamplingParams.parse(given).resolve(defaults or {}, clamp or {}, convention)


@pytest.mark.parametrize(
    ("given", "handler", "tgi", "generation_config"),
    [
        ({}, None, None, None),
        ({"max_new_tokens": 5}, None, None, False),
        ({"do_sample": True}, True, True, True),
        ({"do_sample": False}, False, False, False),
        ({"do_sample": True, "temperature": 0}, False, False, False),
        ({"do_sample": False, "temperature": 0.7}, False, True, False),
        ({"temperature": 0.7}, True, True, False),
        ({"temperature": 1}, True, False, False),
        ({"top_p": 1}, True, False, False),
        ({"top_k": 5}, True, True, False),
        ({"top_k": -1}, True, False, False),
        ({"min_p": 0.1}, True, True, False),
        ({"min_p": 0}, None, None, False),
        ({"typical_p": 0.5}, True, True, False),
        ({"typical_p": 1}, None, False, False),
    ],
    ids=str,
)
def test_each_convention_has_its_own_idea_of_asking_for_sampling(given, handler, tgi, generation_config):
    assert wants_sampling(given, "handler") is wants_sampling(given, "openai") is handler
    assert wants_sampling(given, "tgi") is tgi
    assert wants_sampling(given, "generation_config") is generation_config


@pytest.mark.parametrize(
    ("given", "defaults", "convention", "temperature"),
    [
        ({}, {}, "handler", 0),
        ({}, {}, "tgi", 0),
        ({}, {}, "openai", 0),
        ({"seed": 1}, {}, "openai", 1),
        ({"seed": 1}, {}, "handler", 0),
        ({}, {"do_sample": False, "temperature": 0.6}, "openai", 0),
        ({}, {"do_sample": True, "temperature": 0.6}, "handler", 0.6),
        ({"top_p": 0.9}, {"do_sample": False, "temperature": 0.6}, "handler", 0.6),
        ({"do_sample": True}, {"do_sample": False, "temperature": 0}, "handler", 1),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": True}, "handler", 0),
        ({"temperature": 0}, {"do_sample": True}, "openai", 0),
    ],
    ids=str,
)
def test_the_temperature_is_zero_exactly_when_greedy(given, defaults, convention, temperature):
    params = resolved(given, defaults, convention=convention)
    assert (params.temperature, params.do_sample, params.greedy) == (temperature, temperature > 0, temperature == 0)


def test_a_request_outweighs_the_settings_even_with_a_neutral_value():
    defaults = {"stop": ("END",), "repetition_penalty": 1.3, "max_new_tokens": 9}
    params = resolved({"stop": [], "repetition_penalty": 1, "max_new_tokens": None}, defaults)
    assert (params.stop, params.repetition_penalty, params.max_new_tokens) == ((), 1, 9)


def test_ranges_move_what_is_given_or_set_and_nothing_else():
    clamp = {"max_new_tokens": (1, 8), "top_k": (2, 4), "top_p": (0.1, 0.9), "temperature": (0.5, 1.0)}
    params = resolved({"max_new_tokens": 100, "temperature": 2}, {"top_k": 1}, clamp)
    assert (params.max_new_tokens, params.top_k, params.top_p, params.temperature) == (8, 2, 1, 1)
    assert resolved({"temperature": 0}, {}, clamp).greedy


def test_other_spellings_of_nothing_are_made_one():
    params = resolved({"top_k": -1, "stop": ["", "END"]})
    assert (params.top_k, params.stop) == (0, ("END",))


def test_a_seed_is_kept_or_else_is_fresh_and_exact_in_javascript():
    assert [resolved({"seed": seed}).seed for seed in (0, 7, -1)] == [0, 7, 2**64 - 1]
    seeds = {resolved({}).seed for _ in range(20)}
    assert len(seeds) == 20
    assert max(seeds) < 2**53
