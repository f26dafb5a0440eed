"""An actor's share of its machine."""

from collections.abc import Mapping
from typing import Any

import ray

from handrail.core.resources import available_cores
from handrail.core.settings import resolve_settings


def with_threads(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Ray counts CPUs and does not enforce them, so each copy of the model would start a thread for every core."""
    cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
    threads = resolve_settings(settings).threads or max(1, min(cpus, available_cores()))
    return {**settings, "threads": threads}
