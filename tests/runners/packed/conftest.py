import pytest

from handrail.engine.overlap import OverlapPolicy


@pytest.fixture(autouse=True)
def overlap_unless_drafts_gain(monkeypatch):
    """The choice would otherwise follow this machine's speed, and so differ from run to run."""
    monkeypatch.setattr(OverlapPolicy, "pays", lambda policy, _: policy._draft_gain < 0.01)
