from itertools import product

import pytest

from handrail.evaluation.statistics import holm, mcnemar_p_value, wilson_interval

pytestmark = pytest.mark.once


@pytest.mark.parametrize(("right", "total"), [(0, 1), (1, 1), (3, 10), (81, 263), (0, 20), (99, 100)])
def test_the_intervals_ends_are_where_the_score_test_rejects(right, total):
    low, high = wilson_interval(right, total)
    assert 0 <= low <= right / total <= high <= 1 and low < high
    for end in (low, high):
        assert (right / total - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end) / total)


def test_the_p_value_is_the_share_of_tosses_that_are_as_uneven():
    for gained, lost in product(range(6), repeat=2):
        tosses = list(product((-1, 1), repeat=gained + lost))
        assert mcnemar_p_value(gained, lost) == sum(abs(sum(t)) >= abs(gained - lost) for t in tosses) / len(tosses)
    assert mcnemar_p_value(5000, 5200) == pytest.approx(0.0488, abs=1e-4)


def test_several_comparisons_are_adjusted_in_place():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([]) == [] and holm([0.7, 0.8]) == [1, 1]
