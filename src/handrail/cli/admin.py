"""The commands that change a running server's versions: `versions`, `load`, `promote`, `rollback` and `unload`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.settings import ENV_PREFIX
from handrail.core.terminal import printable
from handrail.core.validation import brief

Url = Annotated[str, typer.Argument(metavar="URL", help="The server's address, such as localhost:8080.")]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="A named adapter. Default: the served model.", show_default=False),
]
AdminKey = Annotated[
    str,
    typer.Option(
        "--admin-key",
        metavar="KEY",
        envvar=f"{ENV_PREFIX}ADMIN_KEY",
        help="The server's admin key. Prefer the variable, as flags show in the list of processes.",
        show_default=False,
    ),
]
_SHARE = "The part of the requests that the candidate answers, such as 10%."


def versions(
    url: Url,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    key: AdminKey = "",
) -> None:
    """List a running server's versions, and what each has answered.

    \b
    Example:
      handrail versions localhost:8080
    """
    reply = _call(url, key, "/versions")
    print(json.dumps(reply["data"], indent=2) if as_json else _table(reply["data"]))


def load(
    url: Url,
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A folder on the server's machine, or a Hub id.")],
    name: Name = None,
    share: Annotated[str, typer.Option(metavar="PERCENT", help=f"{_SHARE} 100% makes it live.")] = "0%",
    shadow: Annotated[bool, typer.Option("--shadow", help="Let it repeat requests, and answer no caller.")] = False,
    key: AdminKey = "",
) -> None:
    """Load a new adapter into a running server, beside the live one.

    It is the candidate until you promote it or roll back. Under a new --name, it is live at once.

    \b
    Example:
      handrail load localhost:8080 ./v2 --share 10%
    """
    is_folder = adapter.startswith((".", "~")) or (adapter and Path(adapter).is_dir())
    path = str(Path(adapter).expanduser().absolute()) if is_folder else adapter
    body = {"path": path, "name": name, "share": _fraction(share), "shadow": shadow}
    print(_table(_call(url, key, "/versions/load", body)["data"]))


def promote(
    url: Url,
    name: Name = None,
    share: Annotated[str, typer.Option(metavar="PERCENT", help=_SHARE)] = "100%",
    key: AdminKey = "",
) -> None:
    """Make a running server's candidate live, or change its share.

    \b
    Example:
      handrail promote localhost:8080 --share 50%
    """
    print(_table(_call(url, key, "/versions/promote", {"name": name, "share": _fraction(share)})["data"]))


def rollback(url: Url, name: Name = None, key: AdminKey = "") -> None:
    """Drop a running server's candidate, or else go back a version.

    The previous version is still in memory, so this needs none of its files.

    \b
    Example:
      handrail rollback localhost:8080
    """
    print(_table(_call(url, key, "/versions/rollback", {"name": name})["data"]))


def unload(
    url: Url, name: Annotated[str, typer.Argument(metavar="NAME", help="The adapter's name.")], key: AdminKey = ""
) -> None:
    """Remove a named adapter from a running server.

    \b
    Example:
      handrail unload localhost:8080 acme
    """
    _call(url, key, "/unload_lora_adapter", {"lora_name": name})
    print(f"Unloaded {name}.")


def _call(url: str, key: str, route: str, body: Json | None = None) -> Json:
    from handrail.client.admin import call_admin  # imported here, as most commands need no HTTP client

    return call_admin(url, key, route, body)


def _fraction(share: str) -> float:
    """Return the number from 0 to 1 that a percentage or a fraction stands for.

    A bare 1 is refused, as it could mean all of the traffic or a hundredth of it.
    """
    try:
        number = float(share.removesuffix("%"))
    except ValueError:
        number = -1
    if share.endswith("%") and 0 <= number <= 100:
        return number / 100
    if not share.endswith("%") and 0 <= number < 1:
        return number
    raise InputError("--share", f"should be from 0% to 100%, with the percent sign; got {brief(share)}.")


def _table(cards: list[Json]) -> str:
    rows: list[list[Any]] = [["NAME", "ROLE", "VERSION", "TRAFFIC", "ANSWERED", "REFUSED", "FAILED", "PATH"]]
    notes = []
    for card in cards:
        traffic = "shadow" if card["shadow"] else f"{card['share'] * 100:g}%"
        counts = [f"{card['requests'][outcome]:,}" for outcome in ("answered", "refused", "failed")]
        rows.append([card["name"], card["role"], card["digest"][:12], traffic, *counts, card["path"]])
        if any(card["shadow_requests"].values()) and card["role"] == "candidate":
            shadows = ", ".join(f"{count:,} {outcome}" for outcome, count in card["shadow_requests"].items())
            notes.append(f"Shadow replies of {card['digest'][:12]}: {shadows}.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, (*lines, *notes)))
