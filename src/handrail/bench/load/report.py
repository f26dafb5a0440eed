"""The report of a load test, on a terminal or as one HTML file with a chart."""

from collections.abc import Iterator

from rich.console import Console

from handrail.bench.load.chart import Series, draw
from handrail.bench.load.latency import LIMITED_PERCENTILE, PERCENTILES, TITLES
from handrail.client.connection import TIMEOUT
from handrail.core.json_values import Json
from handrail.reports.rendering import print_sections, to_page
from handrail.reports.section import Cell, Section

_COLUMNS = [f"p{each}" for each in PERCENTILES]
_LIMITED = f"p{LIMITED_PERCENTILE}"
_ENOUGH_FOR_P99 = 100


def print_report(results: Json, console: Console) -> None:
    print_sections(reversed(list(_sections(results))), console)  # on a terminal, the end is what stays in sight


def to_html(results: Json) -> str:
    run, rate = main_run(results), results["highest_rate"]
    headline = f"Holds {_rate(rate)}" if rate else f"Does not hold {_rate(run['rate'])}"
    charts = [_by_rate(results)] if results["searched"] else []
    charts.append(_by_arrival(run, results["limits"]["total"]))
    return to_page("bench", headline, f"{results['server']} on {results['data']}", _sections(results), "".join(charts))


def main_run(results: Json) -> Json:
    """Return the run at the highest rate that held, or else the one at the lowest rate."""
    runs: list[Json] = sorted(results["runs"], key=lambda run: run["rate"])
    return next((run for run in reversed(runs) if run["holds"]), runs[0])


def verdict(results: Json) -> str:
    run, rate = main_run(results), results["highest_rate"]
    if not rate:
        lowest = ", which is the lowest rate that was tried" if results["searched"] else ""
        return f"The server does not hold {_rate(run['rate'])}{lowest}: {', and '.join(run['problems'])}."
    limits = [f"the {TITLES[name].lower()} within {most:g} s" for name, most in results["limits"].items() if most]
    sentence = f"The server holds {_rate(rate)}" + (f", with {' and '.join(limits)} at {_LIMITED}." if limits else ".")
    if failed := [each["rate"] for each in results["runs"] if not each["holds"]]:
        return f"{sentence} It does not hold {min(failed):g}."
    return f"{sentence} It may hold more, as no rate failed." if results["searched"] else sentence


def _sections(results: Json) -> Iterator[Section]:
    run = main_run(results)
    yield Section("Result", sentences=[Cell(verdict(results), "good" if results["highest_rate"] else "bad")])
    if notes := list(_notes(results, run)):
        yield Section("Notes", sentences=notes)
    yield _latencies(run)
    if results["searched"]:
        yield _rates(results["runs"])
    errors = [
        [f"{each['rate']:g}", f"{found['count']:,}", kind, found["first"]]
        for each in results["runs"]
        for kind, found in each["errors"].items()
    ]
    if errors:
        yield Section("Errors", ["Rate", "Requests", "Error", "The first"], errors)


def _latencies(run: Json) -> Section:
    rows = [[title, *(_milliseconds(run[name], each) for each in _COLUMNS)] for name, title in TITLES.items()]
    throughput = (
        f"Sent {run['sent']:,}, answered {run['answered']:,} and failed {run['failed']:,} in {run['seconds']:,.1f} s. "
        f"That is {run['requests_per_second']:,.2f} replies and {run['tokens_per_second']:,.1f} tokens a second."
    )
    return Section(f"At {_rate(run['rate'])}", ["Milliseconds", *_COLUMNS], rows, [throughput], "figures")


def _rates(runs: list[Json]) -> Section:
    rows: list[list[Cell | str]] = [
        [
            f"{run['rate']:g}",
            f"{run['sent']:,}" + (f" of {run['planned']:,}" if run["sent"] < run["planned"] else ""),
            Cell(f"{run['failed']:,}", "bad" if run["failed"] else "dim"),
            *(_milliseconds(run[name], _LIMITED) for name in TITLES),
            f"{run['tokens_per_second']:,.1f}",
            Cell("yes", "good") if run["holds"] else Cell("no, a queue grows" if run["queue_grows"] else "no", "bad"),
        ]
        for run in sorted(runs, key=lambda run: run["rate"])
    ]
    header = ["Rate", "Sent", "Failed", *TITLES.values(), "Tokens/s", "Holds"]
    return Section(f"Rates that were tried, with {_LIMITED} in milliseconds", header, rows, layout="figures")


def _notes(results: Json, run: Json) -> Iterator[Cell | str]:
    """Yield sentences about whatever could make the figures misleading."""
    if results["stopped"]:
        yield Cell(f"The search stopped early. {results['stopped']}", "bad")
    if behind := [each for each in results["runs"] if each["client_fell_behind"]]:
        rates, lag = sorted(each["rate"] for each in behind), max(each["client_lag"]["p99"] for each in behind)
        yield Cell(
            f"The client itself fell behind at {', '.join(f'{rate:g}' for rate in rates)} requests a second, and sent "
            f"up to {1000 * lag:,.0f} ms late at p99. Its delays are in the figures, so the server may be faster. "
            "Run bench on a machine with a free core, or at a lower rate.",
            "bad",
        )
    if any(each["error"] == TIMEOUT for each in run["requests"]):
        yield "Requests that timed out count with the time at which they were given up, so the real times are longer."
    if run["repeated"]:
        yield (
            f"{run['repeated']:,} of the {run['sent']:,} requests had been sent before, so a prefix cache may flatter "
            "the figures. Give more rows, unless your callers repeat themselves too."
        )
    if run["cached_share"]:
        yield f"The server took {run['cached_share']:.0%} of the prompts' tokens from its cache."
    if run["between_tokens"] and (run["tokens_per_event"] or 0) >= 1.5:
        yield f"The time between tokens is that between events, which held {run['tokens_per_event']:.1f} tokens each."
    if run["sent"] < _ENOUGH_FOR_P99:
        yield f"With under {_ENOUGH_FOR_P99} requests, p99 is just the slowest one. A longer --duration sends more."


def _by_rate(results: Json) -> str:
    runs = sorted((run for run in results["runs"] if run["total"]), key=lambda run: run["rate"])
    series = [
        Series(f"{TITLES[name]}, {each}", [(run["rate"], run[name][each]) for run in runs], joined=True)
        for name, each in (("total", _LIMITED), ("first_token", _LIMITED), ("total", "p50"))
    ]
    limit = results["limits"]["total"] or results["limits"]["first_token"]
    return draw("Seconds at each rate", "Requests a second", series, limit)


def _by_arrival(run: Json, limit: float | None) -> str:
    answered, failed = ([each for each in run["requests"] if bool(each["error"]) == it] for it in (False, True))
    series = [
        Series(TITLES[name], [(each["arrival"], each[name]) for each in answered]) for name in ("total", "first_token")
    ]
    series += [Series("Failed", [(each["arrival"], each["total"]) for each in failed], is_bad=True)] if failed else []
    return draw(f"Seconds for each request, at {_rate(run['rate'])}", "Arrival, in seconds", series, limit)


def _milliseconds(figure: Json | None, percentile: str) -> str:
    return f"{1000 * figure[percentile]:,.1f}" if figure else "–"


def _rate(rate: float) -> str:
    return f"{rate:g} {'request' if rate == 1 else 'requests'} a second"
