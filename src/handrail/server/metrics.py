"""The server's Prometheus metrics.

A metric has TGI's name if it means the same as TGI's, so that dashboards and autoscalers made for TGI work.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from handrail.core.identity import Identity
from handrail.core.output import RequestOutput
from handrail.server.version_metrics import VersionMetrics

if TYPE_CHECKING:
    from handrail.capture.writer import CaptureWriter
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
    """The counters and histograms of one server, which only its event loop uses.

    None of them enters prometheus-client's global registry, because a host may have its own use for that.
    """

    def __init__(self) -> None:
        self.versions = VersionMetrics()
        self._failures = _counter("tgi_request_failure", "Requests refused, failed or abandoned.", "err")
        self._cached_tokens = _counter("handrail_cached_tokens", "Prompt tokens found in the cache.")
        # Only Handrail's own metrics get more labels. On TGI's they would split the series that dashboards divide.
        self._requests = _counter("handrail_requests", "Requests ended.", "route", "status", "code")
        self._replies = _counter("handrail_replies", "Replies ended.", "route", "finish_reason")
        self._model_requests = _counter("handrail_model_requests", "Requests that reached the engine.", "model")
        self._model_tokens = _counter("handrail_model_generated_tokens", "Tokens in their replies.", "model")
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
        """Count a finished request under TGI's names. `failure` is the error's type, or None for a success."""
        if failure:
            self._failures.labels(failure).inc()
        else:
            self._histograms["tgi_request_duration"].observe(seconds)

    def count_route(self, route: str, status: int, code: str, finish_reasons: Iterable[str], seconds: float) -> None:
        """Count a finished request and its replies by route. `code` is the error's code, or empty for a success.

        No label holds a caller's own text, so the number of series is bounded.
        """
        self._requests.labels(route, status, code).inc()
        for reason in finish_reasons:
            self._replies.labels(route, reason).inc()
        if not code:
            self._route_seconds.labels(route).observe(seconds)

    def count_output(self, output: RequestOutput, max_new_tokens: int, validation: float) -> None:
        """Record the lengths and timings of one finished reply. `validation` is the seconds before it was submitted."""
        timing, tokens = output.timing, len(output.tokens)
        inference = timing.finished - timing.started
        self._cached_tokens.inc(output.num_cached_tokens)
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
        """Count a request and its generated tokens for the model or adapter that answered."""
        self._model_requests.labels(name).inc()
        self._model_tokens.labels(name).inc(sum(len(output.tokens) for output in outputs))

    def render(self, service: "Service | None", capture: "CaptureWriter | None" = None) -> bytes:
        """Return all the metrics in Prometheus' text format. `service` is None while the model is loading."""
        loaded = list(_capture_metrics(capture)) if capture else []
        if service:
            loaded += [*_engine_metrics(service.engine_status()), *self._models(service.list_models())]
            loaded += self.versions.collect(service.list_rollouts())
        own = _collect(
            self._cached_tokens, self._requests, self._replies, *self._histograms.values(), self._route_seconds
        )
        return generate_latest(_Snapshot([*self._tgi_counts(), *own, *loaded]))

    def _models(self, identities: Sequence[Identity]) -> Iterator[Metric]:
        """Yield the metrics of each served model. Drop the series of unloaded adapters, so that they cannot pile up."""
        info = GaugeMetricFamily("handrail_model_info", "What is served now.", labels=["model", "base", "digest"])
        for identity in identities:
            info.add_metric([identity.name, identity.base, identity.digest], 1)
        yield info
        counted = {sample.labels["model"] for sample in _samples(self._model_requests, "_total")}
        for name in counted - {identity.name for identity in identities}:
            self._model_requests.remove(name)
            self._model_tokens.remove(name)
        yield from _collect(self._model_requests, self._model_tokens)

    def _tgi_counts(self) -> Iterator[Metric]:
        """Yield TGI's three counts of requests. They are untyped, as a counter would get the suffix `_total`."""
        [successes] = _samples(self._histograms["tgi_request_duration"], "_count")
        [failed] = _collect(self._failures)
        failures = UnknownMetricFamily(failed.name, failed.documentation, labels=["err"])
        for sample in failed.samples:
            failures.add_metric([sample.labels["err"]], sample.value)
        total = successes.value + sum(sample.value for sample in failed.samples)
        yield UnknownMetricFamily("tgi_request_count", "Requests ended.", total)
        yield UnknownMetricFamily("tgi_request_success", "Requests answered in full.", successes.value)
        yield failures


@dataclass
class _Snapshot(Collector):
    """A collector of metrics that have been gathered already, since `generate_latest` takes only a collector."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _counter(name: str, documentation: str, *labels: str) -> Counter:
    return Counter(name, documentation, labels, registry=None)


def _collect(*collectors: Collector) -> Iterator[Metric]:
    """Yield the collectors' metrics without the `_created` series that prometheus-client adds to each."""
    for collector in collectors:
        for family in collector.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family


def _samples(collector: Collector, suffix: str) -> list[Sample]:
    return [sample for family in collector.collect() for sample in family.samples if sample.name.endswith(suffix)]


def _capture_metrics(capture: "CaptureWriter") -> Iterator[Metric]:
    yield CounterMetricFamily("handrail_capture_records", "Records of replies and feedback written.", capture.written)
    dropped = CounterMetricFamily("handrail_capture_dropped", "Records that were not written.", labels=["reason"])
    for reason, count in capture.dropped.items():
        dropped.add_metric([reason], count)
    yield dropped


def _engine_metrics(engine: "EngineStatus") -> Iterator[Metric]:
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
