import numpy as np
import pytest

from handrail.models import model_config
from handrail.tuning.rounding.batch import TOKENS, calibration_batch
from tests.support.uploads import small

pytestmark = pytest.mark.once
GENERAL = [[3] * 40, [4] * 900]


def config(model_type="llama", **options):
    return model_config(small(model_type).config.to_dict() | options)


def rows_in(batch):
    """Return what each slot that counts attends to."""
    return {tuple(batch.ids[at[0]][batch.visible[at]]) for at in zip(*batch.importance.nonzero(), strict=True)}


def test_a_long_system_prompt_is_run_once_for_many_rows_and_does_not_drown_them():
    system = list(range(1000, 1600))
    rows = [[*system, *range(number, number + 30)] for number in range(100)]
    batch = calibration_batch(config(), rows, GENERAL, eager=False)
    assert batch.task_rows == 100 and batch.ids.size <= TOKENS
    assert rows_in(batch) == {tuple(row[:end]) for row in rows + GENERAL for end in range(1, len(row) + 1)}
    assert batch.importance[batch.ids == 1000].sum() == pytest.approx(10)
    np.testing.assert_array_equal(batch.positions, batch.visible.sum(axis=2) - 1)


def test_a_long_row_keeps_its_start_and_its_reply_and_the_batch_is_bounded():
    rows = [[number, *range(1000, 6000)] for number in range(10, 300)]
    batch = calibration_batch(config(), rows, GENERAL, eager=False)
    assert TOKENS * 0.9 < batch.importance.astype(bool).sum() <= TOKENS
    assert {10, 1000, 5999} <= set(batch.ids.flat) and 3000 not in batch.ids
    wide = calibration_batch(config(intermediate_size=28_672), rows, GENERAL, eager=False)
    assert wide.ids.size < TOKENS / 2


def test_rows_are_not_packed_where_a_mask_would_hide_a_sliding_window():
    rows = [[number] * 30 for number in range(10, 20)]
    assert calibration_batch(config("mistral", sliding_window=64), rows, GENERAL, eager=False).ids.shape[1] == 64
    assert calibration_batch(config("mistral", sliding_window=16), rows, GENERAL, eager=False).visible is None
