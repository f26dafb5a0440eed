"""The metrics that tell the versions of a name apart. Only a loaded version has series, so their number is bounded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from handrail.core.identity import Identity
from handrail.core.rollout import Rollout, VersionSource

Outcome = Literal["answered", "refused", "failed", "cancelled"]
# A shadow's reply is the same as the caller's or different, or it failed, or the server had no room to make it.
ShadowOutcome = Literal["same", "different", "failed", "skipped"]
_LABELS = ["model", "digest"]


@dataclass(slots=True)
class _Counts:
    requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(Outcome), 0))
    shadow_requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(ShadowOutcome), 0))
    tokens: int = 0
    seconds: float = 0.0  # summed over the answered requests


class VersionMetrics:
    """What each version has answered. Only the server's event loop uses it."""

    def __init__(self) -> None:
        self._counts = defaultdict[Identity, _Counts](_Counts)

    def count_request(self, version: Identity, outcome: Outcome, tokens: int, seconds: float) -> None:
        counts = self._counts[version]
        counts.requests[outcome] += 1
        counts.tokens += tokens
        counts.seconds += seconds if outcome == "answered" else 0

    def count_shadow(self, version: Identity, outcome: ShadowOutcome) -> None:
        self._counts[version].shadow_requests[outcome] += 1

    def requests(self, version: Identity) -> dict[str, int]:
        return dict(self._counts[version].requests)

    def shadow_requests(self, version: Identity) -> dict[str, int]:
        return dict(self._counts[version].shadow_requests)

    def forget_unloaded(self, rollouts: Sequence[Rollout[VersionSource]]) -> None:
        for gone in self._counts.keys() - _shares(rollouts).keys():
            del self._counts[gone]

    def collect(self, rollouts: Sequence[Rollout[VersionSource]]) -> Iterator[Metric]:
        self.forget_unloaded(rollouts)
        outcomes = [*_LABELS, "outcome"]
        shares = GaugeMetricFamily("handrail_version_share", "A version's part of the traffic.", labels=_LABELS)
        requests = CounterMetricFamily("handrail_version_requests", "Requests that it was given.", labels=outcomes)
        shadows = CounterMetricFamily("handrail_shadow_requests", "Requests that it was to repeat.", labels=outcomes)
        tokens = CounterMetricFamily("handrail_version_generated_tokens", "Tokens in its replies.", labels=_LABELS)
        seconds = SummaryMetricFamily("handrail_version_duration_seconds", "Seconds to answer.", labels=_LABELS)
        for version, share in _shares(rollouts).items():
            labels, counts = [version.name, version.digest], self._counts[version]
            shares.add_metric(labels, share)
            tokens.add_metric(labels, counts.tokens)
            seconds.add_metric(labels, counts.requests["answered"], counts.seconds)
            for outcome, count in counts.requests.items():
                requests.add_metric([*labels, outcome], count)
            for outcome, count in counts.shadow_requests.items() if any(counts.shadow_requests.values()) else ():
                shadows.add_metric([*labels, outcome], count)
        yield from (shares, requests, tokens, seconds, shadows)


def _shares(rollouts: Sequence[Rollout[VersionSource]]) -> dict[Identity, float]:
    """Return each loaded version's part of its name's traffic. A candidate may be the previous version once more."""
    shares = defaultdict[Identity, float](float)
    for rollout in rollouts:
        for role, source in rollout.versions.items():
            shares[source.identity] += rollout.share_of(role)
    return shares
