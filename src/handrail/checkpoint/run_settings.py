"""Finds a model's files of settings: its own or, for one checkpoint of a training run, the run's."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from handrail.checkpoint.places import own_places
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import SettingsSources
from handrail.repo.folder import Folder, read_text, some

# The settings that say which model to serve.
LOCATORS = ("subfolder", "base_model", "use_adapter", "adapters")


def generation_config(places: Iterable[Folder]) -> dict[str, Any]:
    """Return the values of the first generation_config.json in `places`, or an empty dict if there is none."""
    return next((place.json("generation_config.json") for place in places if "generation_config.json" in place), {})


def settings_home(root: Folder) -> Folder | None:
    """Return the folder whose handrail.toml applies to the model that was given as `root`."""
    return next((place for place in own_places(root) if FILE_NAME in place), None)


def settings_file_of(root: Folder, notes: list[str]) -> Path | str | None:
    """Return the path of the model's own handrail.toml, or the text of its training run's, or None.

    The run's text comes without the settings that say which model to serve, since the user has named a checkpoint.
    """
    if (home := settings_home(root)) is None:
        return None
    file = home.file(FILE_NAME)
    if home == root:
        return file
    import tomlkit  # a bundle's host lacks this package, but never gets here, as a bundle has its own file

    SettingsSources.empty().with_file(file)  # so that a fault is reported with the file's path
    document = tomlkit.parse(read_text(file))
    locators = LOCATORS if document.get("draft_model") == "self" else (*LOCATORS, "draft_model")
    left_out = [name for name in locators if name in document]
    for name in left_out:
        del document[name]
    rest = f", apart from {some(left_out, 5)}" if left_out else ""
    notes.append(f"The settings come from {home}/{FILE_NAME}{rest}.")
    return tomlkit.dumps(document)
