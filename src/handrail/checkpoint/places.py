"""The folders that belong to a model: its own, those of the training run around it, and its base's."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.repo.folder import Folder, LocalRepo
from handrail.repo.weight_files import adapter_file, has_full_weights

# `bundle` leaves this file in each adapter that it copies. It says that the parent folders are not the adapter's.
COPY_MARK = "handrail_copy.txt"
STEP = re.compile(r"checkpoint[-_](\d+)")
_INSIDE_A_RUN = re.compile(r"checkpoint[-_].+|(best|final|last)[-_]checkpoint")


@dataclass(frozen=True)
class ModelFiles:
    """The folders that hold a model's weights, and its adapter's config if it is an adapter."""

    folder: Folder  # holds the adapter if there is one, and otherwise the full weights
    base: Folder  # holds the full weights
    adapter_config: AdapterConfig | None

    @property
    def places(self) -> list[Folder]:
        """Return the folders that may hold the model's other files: its own, its parents, and then its base's."""
        return [*own_places(self.folder), *(own_places(self.base) if self.adapter_config else ())]


def own_places(folder: Folder) -> Iterator[Folder]:
    """Yield a model's folder and the parent folders in which a trainer may have left files such as the tokenizer.

    A folder that holds another model's weights is skipped, unless it is the run that this checkpoint came from.
    """
    for place in search_path(folder):
        other = place != folder and (has_full_weights(place) or adapter_file(place))
        if not other or place == run_of(folder):
            yield place
        if COPY_MARK in place:
            return


def run_of(checkpoint: Folder) -> Folder | None:
    """Return the folder of the training run that holds `checkpoint`, or None if its name is not a checkpoint's."""
    if checkpoint.inside.parts:
        return Folder(checkpoint.repo, checkpoint.inside.parent) if "checkpoint" in checkpoint.inside.name else None
    if checkpoint.repo.revision:  # the root of a Hub repo has nothing above it
        return None
    paths = (Path(os.path.normpath(checkpoint.path)), checkpoint.path.resolve())
    run = next((path.parent for path in paths if _INSIDE_A_RUN.fullmatch(path.name)), None)
    return Folder(LocalRepo(str(run), run)) if run else None


def step_folders(folder: Folder) -> dict[Folder, int]:
    """Return each checkpoint-N in a folder, with its N."""
    return {child: int(step[1]) for child in folder.folders if (step := STEP.fullmatch(child.inside.name))}


def search_path(folder: Folder) -> Iterator[Folder]:
    """Yield a folder and its parents in the repo, and then the training run's folder if the repo is a checkpoint."""
    yield from folder.lineage()
    if run := run_of(Folder(folder.repo)):
        yield run
        if run.path.name == "checkpoints":
            yield Folder(LocalRepo(str(run.path.parent), run.path.parent))
