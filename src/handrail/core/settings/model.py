"""The one settings object."""

from handrail.core.settings.engine import EngineSettings
from handrail.core.settings.generation import GenerationSettings
from handrail.core.settings.handler import HandlerSettings
from handrail.core.settings.limits import LimitSettings
from handrail.core.settings.loading import LoadingSettings
from handrail.core.settings.prompts import PromptSettings
from handrail.core.settings.server import ServerSettings


class Settings(
    ServerSettings, HandlerSettings, LimitSettings, EngineSettings, LoadingSettings, PromptSettings, GenerationSettings
):
    """Frozen and validated. Names are flat, so each is one keyword, one flag, one variable and one TOML key."""
