"""`handrail bundle`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from handrail.cli.check import print_report
from handrail.cli.options import with_settings
from handrail.core.settings import ServerSettings
from handrail.deploy.settings_file import presets

_PRESET = f"Behave as a well-known hand-written handler does: {', '.join(presets())}."
_HARDWARE = "The endpoint's, to check that the model fits: t4, l4, a10g, l40s, a100, h100, a10gx4, cpu-32gb, ..."


@with_settings(ServerSettings)
def bundle(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The model's folder.", show_default=False)],
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=_PRESET, show_default=False)] = None,
    hardware: Annotated[str | None, typer.Option(help=_HARDWARE, show_default=False)] = None,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload the folder to this Hub repo, private if it is new.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files of your own, keeping copies.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Make a model's folder deployable on Inference Endpoints. Settings given here go into its handrail.toml."""
    from handrail.deploy import push as hub
    from handrail.deploy.bundle import plan_bundle, write_bundle
    from handrail.loading.plan import size

    if push is not None:
        hub.check_name(push)
    with redirect_stdout(sys.stderr):  # libraries and a repo's own code print
        planned = plan_bundle(folder, settings, preset, hardware, force)
    print_report(planned.report)
    typer.echo()
    for name, outcome in write_bundle(planned).items():
        typer.echo(f"{name:<18}{outcome}")
    typer.echo()
    for warning in planned.warnings:
        typer.secho(f"Warning: {warning}", fg="yellow")
    if push is None:
        typer.echo("Next: run this again with --push OWNER/NAME, and create an Inference Endpoint from that repo.")
        return
    files = hub.files_to_push(planned.root, planned.model_folders)
    typer.echo(f"Uploading {len(files):,} files, {size(sum(file.stat().st_size for file in files))}.")
    adapter = planned.report.model and planned.report.model["adapter"]
    url = hub.push(planned.root, files, push, adapter["base"] if adapter else None)
    typer.echo(f"Pushed to {url}\nNext: create an Inference Endpoint from that repo, with the default container.")
