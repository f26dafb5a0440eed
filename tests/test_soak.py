"""A quick form of the soak in which versions are promoted and rolled back under load, and proof that it can fail."""

import asyncio
import importlib
from pathlib import Path

import httpx
import pytest

from handrail.service.routing import VersionChoice
from tests.support.versions import NAMES, started, train

pytestmark = pytest.mark.once


@pytest.fixture
def failures(tmp_path, monkeypatch):
    """Return a function that runs the soak, and returns the verdicts that fail."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    soak, traffic = map(importlib.import_module, ("soak_rollouts", "soak_traffic"))
    train(tmp_path)
    for name in NAMES:  # so that only the weights tell the versions apart
        (tmp_path / name / "handrail.toml").unlink()
    first, *others = (str(tmp_path / name) for name in NAMES)

    def failures(total):
        with started(first, admin_key=traffic.ADMIN_KEY) as live:
            verdicts = asyncio.run(soak.soak_rollouts(httpx.URL(live.url).port, others, total, callers=8))
        return [line for line, passed in verdicts.items() if not passed]

    return failures


def test_no_request_fails_and_each_answer_is_that_of_the_version_it_names(failures):
    assert failures(150) == []


def test_the_soak_notices_a_reply_that_names_the_wrong_version(failures, monkeypatch):
    first, real = [], VersionChoice.identities.fget
    monkeypatch.setattr(VersionChoice, "identities", property(lambda it: first or first.extend(real(it)) or first))
    assert any("another version's answer" in line for line in failures(20))
