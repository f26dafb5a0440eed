"""Picks one of a data set's splits, or one of a workbook's sheets."""

from collections.abc import Sequence

from handrail.core.errors import BatchError, suggest
from handrail.core.validation import brief


def choose_split(
    name: str, splits: Sequence[str], given: str | None, default: str | None, noun: str = "split", config: str = ""
) -> str:
    """Return the split that was given, the only one or the default. Otherwise raise BatchError, and list them."""
    if len(splits) == 1 and given is None:
        return splits[0]
    if (wanted := given or default) and wanted in splits:
        return wanted
    listed = ", ".join(map(brief, splits[:20])) + (" and more" if len(splits) > 20 else "")
    if given is not None:
        raise BatchError(f"{name} has no {noun} {brief(given)}. It has {listed}.{suggest(given, splits)}")
    example = f"{name}:{config}/{splits[0]}" if config else f"{name}:{splits[0]}"
    raise BatchError(f"{name} has the {noun}s {listed}. Name one after a colon, as in {example!r}.")
