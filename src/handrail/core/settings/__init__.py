"""Settings: one file for each group, and `sources` for where their values come from."""

from handrail.core.settings.model import Settings
from handrail.core.settings.sources import FILE_NAME, FORMAT_VERSION, resolve_settings

__all__ = ["FILE_NAME", "FORMAT_VERSION", "Settings", "resolve_settings"]
