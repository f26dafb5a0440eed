"""Running estimates of how long a decoding step takes, by its number of rows (tokens fed)."""

import math
from collections.abc import Sequence

import numpy as np

from handrail.core.runner import MAX_DRAFTED_ROWS

# The time is estimated at these sizes, and interpolated between them.
_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, MAX_DRAFTED_ROWS])
_ROWS = np.arange(MAX_DRAFTED_ROWS + 1).clip(1)
_WEIGHTS = np.array([np.interp(np.log(_ROWS), np.log(_SIZES), each) for each in np.eye(len(_SIZES))]).T
# Each of these is a standard deviation of a time's logarithm.
_NOISE = 0.1  # of one measurement
_DRIFT = 0.03  # of the change in all sizes together from one step to the next, as contexts grow or the machine is busy
_SHAPE = 0.12  # of the error of the initial guess, from one size to the next
_MOST_SURPRISE = 0.35  # a step that took far longer or shorter than expected counts as if it had differed by this much
_FADE = 0.999  # what is known of a size fades with every step, so that one which was slow is tried again
_SHAPE_COVARIANCE = _SHAPE**2 * np.minimum.outer(*[np.arange(len(_SIZES))] * 2)


class StepTimes:
    """A Kalman filter over the logarithm of a step's seconds. A measurement also moves the sizes near its own."""

    def __init__(self, cheap_rows: int, timed: Sequence[float] = ()) -> None:
        """Begin from the seconds that were `timed` at load, for 0, 1, 2... rows.

        Without those, guess that a step of `cheap_rows` takes a third longer than a step of one.
        """
        self._guess = np.log(1 + (_ROWS - 1) / (3 * max(1, cheap_rows - 1)))
        if timed:
            self._guess = np.log(np.asarray(timed)[_ROWS.clip(max=len(timed) - 1)])
        self._level: float | None = None  # the first measurement's ratio to the guess, as a logarithm
        self._errors = np.zeros(len(_SIZES))  # of the guess
        self._covariance = _SHAPE_COVARIANCE + _MOST_SURPRISE**2

    def __bool__(self) -> bool:
        """Return whether any step has been timed."""
        return self._level is not None

    def estimate(self, most_rows: int) -> list[float]:
        """Return the seconds of a step for each number of rows from 0 to `most_rows`. More rows never take less."""
        stop = most_rows + 1
        logarithms = self._guess[:stop] + _WEIGHTS[:stop] @ self._errors + (self._level or 0.0)
        seconds: list[float] = np.exp(np.maximum.accumulate(logarithms)).tolist()
        return seconds

    def record(self, rows: int, seconds: float) -> None:
        if rows > MAX_DRAFTED_ROWS:
            return
        measured = math.log(max(seconds, 1e-9)) - self._guess[rows]
        self._level = measured if self._level is None else self._level
        weights = _WEIGHTS[rows]
        error = weights @ self._errors
        surprise = min(max(measured - self._level - error, -_MOST_SURPRISE), _MOST_SURPRISE)
        shared = self._covariance @ weights
        gain = shared / (weights @ shared + _NOISE**2)
        self._errors = (self._errors + gain * surprise - error) * _FADE + error
        self._covariance = (self._covariance - np.outer(gain, shared)) * _FADE**2
        self._covariance += (1 - _FADE**2) * _SHAPE_COVARIANCE + _DRIFT**2
