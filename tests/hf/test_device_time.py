"""The timer leaves Python's time out, on a simulated card and on a real one."""

import time
from contextlib import nullcontext

import pytest
import torch

from handrail.hf.device_time import device_seconds

pytestmark = pytest.mark.once

GPU = torch.device("cuda", 0)


class Card:
    """A queue of launches with a clock for the host and one for the device, which runs at 1 GHz."""

    def __init__(self, monkeypatch):
        self.host = self.device = 0.0
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.launch(0, cycles / 1e9))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(self))

    def launch(self, host_seconds, seconds):
        self.host += host_seconds
        self.device = max(self.device, self.host) + seconds


class Event:
    def __init__(self, card):
        self.card = card

    def record(self):
        self.at = max(self.card.device, self.card.host)

    def query(self):
        return self.at <= self.card.host

    def synchronize(self):
        self.card.host = max(self.card.host, self.at)

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000


@pytest.mark.parametrize("host_seconds", [1e-6, 1e-4, 5e-3])
def test_the_time_is_the_same_however_slow_the_host_is(host_seconds, monkeypatch):
    card = Card(monkeypatch)
    assert device_seconds(lambda: [card.launch(host_seconds, 2e-5) for _ in range(10)], GPU) == pytest.approx(2e-4)


def test_an_action_that_waits_for_the_device_is_refused(monkeypatch):
    card = Card(monkeypatch)
    with pytest.raises(TimeoutError, match="cannot queue its launches"):
        device_seconds(lambda: card.launch(max(0, card.device - card.host) + 1e-6, 0), GPU)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_a_gpu_a_pause_of_the_host_is_not_counted():
    values = torch.zeros(8, device=GPU)
    assert 0 < device_seconds(lambda: (values.add_(1), time.sleep(0.02), values.add_(1)), GPU) < 0.01
