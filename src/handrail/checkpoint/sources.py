"""Describes, for the log, which files a checkpoint was put together from."""

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.run_settings import settings_home
from handrail.checkpoint.tokenizer import template_source
from handrail.checkpoint.tower import processor_home
from handrail.core.settings_format import FILE_NAME
from handrail.repo.folder import Folder


def describe_sources(checkpoint: Checkpoint) -> str:
    files, settings = checkpoint.files, checkpoint.settings
    home = settings_home(Folder(files.folder.repo))
    template = template_source(files.places)
    if settings.prompt_template is not None:
        template = (
            f"the setting prompt_template, and for chats {template}" if template else "the setting prompt_template"
        )
    sources = {
        "Base": _with_revision(files.base),
        "Adapter": _with_revision(files.folder) if files.adapter_config else None,
        "Template": template,
        "Settings file": f"{home}/{FILE_NAME}" if home else None,
    }
    if checkpoint.tower is not None:
        sources["Image processor"] = str(processor_home(files.places))
    return " ".join(f"{name}: {source or 'none'}." for name, source in sources.items())


def _with_revision(folder: Folder) -> str:
    return f"{folder} at {folder.repo.revision}" if folder.repo.revision else str(folder)
