"""`handrail bundle`: a folder that is ready for an Inference Endpoint, and its upload."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from handrail.cli.check import TrainerConfig, print_lines, print_report, training_data
from handrail.cli.data_report import data_lines
from handrail.cli.options import with_settings
from handrail.core.settings import ServerSettings
from handrail.core.terminal import printable
from handrail.deploy.settings_file import presets

if TYPE_CHECKING:
    from handrail.deploy.bundle import Bundle
    from handrail.deploy.push import Commit

_MOST_LISTED = 100
_DATA = "The training rows. The settings that give callers their prompt are written, and no row is uploaded."
_PRESET = f"Behave as a well-known hand-written handler does: {', '.join(presets())}."
_INCLUDE = "With --push, also upload this file, folder or pattern inside DIR. May be repeated."
_ENDPOINT = "The endpoint's, to check that the model fits: t4, l4, a10g, l40s, a100, h100, a10gx4, cpu-32gb, ..."


@with_settings(ServerSettings)
def bundle(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The model's folder.", show_default=False)],
    data: Annotated[str | None, typer.Option(metavar="TRAIN", help=_DATA, show_default=False)] = None,
    trainer_config: TrainerConfig = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=_PRESET, show_default=False)] = None,
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help=_ENDPOINT, show_default=False)] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="REPO", help="Upload what serving needs to this Hub repo, private if it is new."),
    ] = None,
    include: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_INCLUDE, show_default=False)] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files of your own, keeping copies.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Make a model's folder deployable on Inference Endpoints. Settings given here go into its handrail.toml.

    \b
    Example:
      handrail bundle ./my-model --data train.jsonl --push me/my-model
    """
    from handrail.deploy.bundle import plan_bundle, write_bundle
    from handrail.deploy.push import check_name

    if push is not None:
        check_name(push)
    elif include:
        raise typer.BadParameter("--include adds files to an upload. Give --push too.")
    with redirect_stdout(sys.stderr):  # libraries and a repo's own code print
        planned = plan_bundle(folder, settings, preset, hardware, force, training_data(data, trainer_config))
    if planned.training:
        print_lines(data_lines(planned.training, is_mended=True))
        typer.echo()
    print_report(planned.report, planned.training.unmended if planned.training else ())
    typer.echo()
    for name, outcome in write_bundle(planned).items():
        typer.echo(f"{name:<17} {outcome}")
    typer.echo()
    for warning in planned.warnings:
        typer.secho(f"Warning: {warning}", fg="yellow")
    if push is None:
        typer.echo("Next: run this again with --push OWNER/NAME, and create an Inference Endpoint from that repo.")
        return
    _push(planned, push, include or [])


def _push(written: "Bundle", repo: str, include: list[str]) -> None:
    from handrail.checkpoint.draft_file import DRAFT_FILE
    from handrail.deploy.push import plan_commit, push
    from handrail.deploy.upload import select_files

    with redirect_stdout(sys.stderr):
        checkpoint = written.open_written()
    upload = select_files(written.root, checkpoint, include)
    commit = plan_commit(repo, upload, checkpoint)
    tables = [path for path in upload.files if PurePosixPath(path).name == DRAFT_FILE and path not in upload.by_name]
    if tables and not commit.private and not _may_publish(commit.repo, tables):
        for path in tables:
            del upload.files[path]
            upload.notes.append(f"{path} is left out, which only slows replies. To upload it, add --include {path}.")
        commit = plan_commit(repo, upload, checkpoint)
    print_lines(_commit_lines(commit))
    push(commit)
    typer.echo(
        f"Pushed to {commit.url}\nNext: create an Inference Endpoint from that repo, with the default container."
    )


def _may_publish(repo: str, tables: list[str]) -> bool:
    """Ask whether draft tables may go to a public repo. No answer counts as no."""
    question = f"{repo} is public, and {' and '.join(tables)} holds pieces of your training replies. Upload that too?"
    typer.echo(f"{printable(question)} [y/N] ", nl=False)
    return sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes")


def _commit_lines(commit: "Commit") -> Iterator[tuple[str, str]]:
    from handrail.planning.option import size
    from handrail.repo.folder import some

    upload = commit.upload
    yield "Repo", f"{commit.repo} is " + ("private." if commit.private else "PUBLIC. Anyone can read what is uploaded.")
    yield "Upload", f"{len(upload.files):,} files, {size(upload.size)}:"
    yield from (("Upload", path) for path in sorted(upload.files))
    if upload.left_out:
        yield "Left out", f"{some(upload.left_out, _MOST_LISTED)}\nTo upload any of these, add --include PATH."
    if commit.deletions:
        yield "Delete", "These would be served with the model, or in its place. They stay in the repo's history:"
        yield from (("Delete", path) for path in commit.deletions)
    yield from (("Notes", note) for note in upload.notes)
    yield from (("Warning", warning) for warning in upload.warnings)
