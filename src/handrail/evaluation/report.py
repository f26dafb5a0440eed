"""An evaluation's report, on a terminal or as one HTML file."""

from rich.console import Console

from handrail.core.json_values import Json
from handrail.evaluation.sections import PAGE_ROWS, TERMINAL_ROWS, sections
from handrail.reports.rendering import print_sections, to_page


def print_report(results: Json, console: Console) -> None:
    print_sections(sections(results, TERMINAL_ROWS, figures_last=True), console)


def to_html(results: Json) -> str:
    title = f"{results['model']} on {results['data']}"
    return to_page("eval", _headline(results), title, sections(results, PAGE_ROWS))


def _headline(results: Json) -> str:
    if results["scored"]:
        return f"{results['accuracy']:.1%}"
    shares = [each["agreement"] for each in results["comparisons"]]
    return f"{shares[0]:.1%} agreement" if len(shares) == 1 and shares[0] is not None else "Agreement"
