"""Prometheus metrics, under TGI's names where they mean the same, so that its dashboards and autoscalers work."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from handrail.core.identity import Identity
from handrail.core.output import RequestOutput

if TYPE_CHECKING:
    from handrail.engine.engine import EngineStatus
    from handrail.service.interface import Service

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_TOKENS = tuple(2**power for power in range(18))
_HISTOGRAMS = {
    "tgi_request_duration": ("Seconds from a request's arrival to the end of its reply.", _SECONDS),
    "tgi_request_validation_duration": ("Seconds to read, check and tokenise.", _SECONDS),
    "tgi_request_queue_duration": ("Seconds before the first step.", _SECONDS),
    "tgi_request_inference_duration": ("Seconds from the first step to the last.", _SECONDS),
    "tgi_request_mean_time_per_token_duration": ("Inference seconds for each generated token.", _SECONDS),
    "handrail_time_to_first_token_seconds": ("Seconds from a request's arrival to its first token.", _SECONDS),
    "tgi_request_input_length": ("Tokens in a prompt.", _TOKENS),
    "tgi_request_generated_tokens": ("Tokens in a reply.", _TOKENS),
    "tgi_request_max_new_tokens": ("Tokens allowed for a reply.", _TOKENS),
}


class Metrics:
    """Used from the event loop alone. Nothing enters the global registry, which a host may have its own use for."""

    def __init__(self) -> None:
        self._successes = 0
        self._failures: Counter[str] = Counter()
        self._cached_tokens = 0
        # Labels go on metrics of our own: on TGI's they would split the series that its queries divide and compare.
        self._by_route: Counter[tuple[str, ...]] = Counter()
        self._by_reason: Counter[tuple[str, ...]] = Counter()
        self._model_requests: Counter[tuple[str, ...]] = Counter()
        self._model_tokens: Counter[tuple[str, ...]] = Counter()
        self._route_seconds = Histogram(
            "handrail_request_duration_seconds",
            "Seconds to answer a request in full.",
            ["route"],
            buckets=_SECONDS,
            registry=None,
        )
        self._histograms = {
            name: Histogram(name, text, buckets=buckets, registry=None) for name, (text, buckets) in _HISTOGRAMS.items()
        }

    def count_request(self, failure: str | None, seconds: float) -> None:
        if failure:
            self._failures[failure] += 1
        else:
            self._successes += 1
            self._histograms["tgi_request_duration"].observe(seconds)

    def count_route(self, route: str, status: int, code: str, finish_reasons: Iterable[str], seconds: float) -> None:
        """No label is the caller's own text, so the series are bounded. `code` is empty for a success."""
        self._by_route[route, str(status), code] += 1
        self._by_reason.update((route, reason) for reason in finish_reasons)
        if not code:
            self._route_seconds.labels(route).observe(seconds)

    def count_output(self, output: RequestOutput, max_new_tokens: int, validation: float) -> None:
        timing, tokens = output.timing, len(output.tokens)
        inference = timing.finished - timing.started
        self._cached_tokens += output.num_cached_tokens
        for name, value in {
            "tgi_request_validation_duration": validation,
            "tgi_request_queue_duration": timing.started,
            "tgi_request_inference_duration": inference,
            "tgi_request_mean_time_per_token_duration": inference / max(1, tokens),
            "handrail_time_to_first_token_seconds": validation + timing.first_token,
            "tgi_request_input_length": output.num_prompt_tokens,
            "tgi_request_generated_tokens": tokens,
            "tgi_request_max_new_tokens": max_new_tokens,
        }.items():
            self._histograms[name].observe(value)

    def count_model(self, name: str, outputs: Iterable[RequestOutput]) -> None:
        self._model_requests[name,] += 1
        self._model_tokens[name,] += sum(len(output.tokens) for output in outputs)

    def render(self, service: "Service | None") -> bytes:
        loaded = (*_engine(service.engine_status()), *self._models(service.list_models())) if service else ()
        return generate_latest(_Snapshot([*self._requests(), *loaded]))

    def _models(self, identities: Sequence[Identity]) -> Iterator[Metric]:
        """An adapter's series go with it, which keeps their number bounded."""
        info = GaugeMetricFamily("handrail_model_info", "What is served now.", labels=["model", "base", "digest"])
        for identity in identities:
            info.add_metric([identity.name, identity.base, identity.digest], 1)
        yield info
        for gone in self._model_requests.keys() - {(identity.name,) for identity in identities}:
            del self._model_requests[gone], self._model_tokens[gone]
        yield _counter("handrail_model_requests", "Requests that reached the engine.", ["model"], self._model_requests)
        yield _counter("handrail_model_generated_tokens", "Tokens in their replies.", ["model"], self._model_tokens)

    def _requests(self) -> Iterator[Metric]:
        # Untyped, because the library would add the `_total` that TGI's counters lack.
        yield UnknownMetricFamily("tgi_request_count", "Requests ended.", self._successes + self._failures.total())
        yield UnknownMetricFamily("tgi_request_success", "Requests answered in full.", self._successes)
        failures = UnknownMetricFamily("tgi_request_failure", "Requests refused, failed or abandoned.", labels=["err"])
        for kind, count in self._failures.items():
            failures.add_metric([kind], count)
        yield failures
        yield CounterMetricFamily("handrail_cached_tokens", "Prompt tokens found in the cache.", self._cached_tokens)
        yield _counter("handrail_requests", "Requests ended.", ["route", "status", "code"], self._by_route)
        yield _counter("handrail_replies", "Replies ended.", ["route", "finish_reason"], self._by_reason)
        for histogram in (*self._histograms.values(), self._route_seconds):
            for family in histogram.collect():
                family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
                yield family


@dataclass
class _Snapshot(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _counter(name: str, text: str, labels: list[str], counts: Mapping[tuple[str, ...], int]) -> Metric:
    family = CounterMetricFamily(name, text, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _engine(engine: "EngineStatus") -> Iterator[Metric]:
    now, totals = engine.scheduler_stats, engine.stats
    yield GaugeMetricFamily("tgi_queue_size", "Sequences waiting.", now.waiting)
    yield GaugeMetricFamily("tgi_batch_current_size", "Sequences running.", now.running)
    yield GaugeMetricFamily("tgi_batch_current_max_tokens", "Cache tokens that they hold.", now.used_tokens)
    yield GaugeMetricFamily("tgi_batch_max_total_tokens", "Size of the cache, in tokens.", now.cache_tokens)
    yield GaugeMetricFamily("handrail_cache_usage_ratio", "Share of it held.", now.used_tokens / now.cache_tokens)
    yield GaugeMetricFamily("handrail_prefix_cache_tokens", "Tokens kept from finished requests.", now.kept_tokens)
    yield CounterMetricFamily("handrail_steps", "Forward passes.", totals.steps)
    yield CounterMetricFamily("handrail_sequence_steps", "Sequences, summed over the passes.", totals.sequence_steps)
    yield CounterMetricFamily("handrail_drafted_tokens", "Tokens guessed ahead.", totals.drafted_tokens)
    yield CounterMetricFamily("handrail_accepted_tokens", "Guesses that were right.", totals.accepted_tokens)
    yield CounterMetricFamily("handrail_preemptions", "Sequences set back for lack of cache.", totals.preemptions)
