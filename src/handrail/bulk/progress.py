"""The progress bar of calls from Python. It is tqdm's, because rich's needs widgets in a notebook."""

import sys
from collections.abc import Generator, Iterable
from typing import Protocol, TypeVar


class _Outcome(Protocol):
    @property
    def error(self) -> str | None: ...


T = TypeVar("T", bound=_Outcome)


def with_progress(
    outcomes: Iterable[T], total: int | None, shown: bool | None, title: str | None = None
) -> Generator[T, None, None]:
    """Yield the rows' outcomes, and count them in a bar on stderr.

    If `shown` is None, the bar appears only on a terminal or in a notebook.
    """
    if not (_is_watched() if shown is None else shown):
        yield from outcomes
        return
    from tqdm import tqdm

    failed = 0
    # Rows arrive in bursts, so the rate is the mean over the whole run.
    with tqdm(desc=title, total=total, unit="row", file=sys.stderr, smoothing=0, miniters=1) as bar:
        for outcome in outcomes:
            if outcome.error:
                failed += 1
                bar.set_postfix_str(f"{failed:,} failed", refresh=False)
            bar.update()
            yield outcome


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))
