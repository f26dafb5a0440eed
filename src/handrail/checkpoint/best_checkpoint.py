"""Warns when the trainer's evaluations favoured another checkpoint than the one that is served."""

import filecmp
from contextlib import suppress
from pathlib import PurePosixPath

from handrail.checkpoint.places import STEP, step_folders
from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, LocalRepo
from handrail.repo.weight_files import (
    ADAPTER_WEIGHTS,
    FULL_WEIGHTS,
    has_weights,
)

_STATE = "trainer_state.json"


def best_checkpoint_warning(served: Folder) -> str | None:
    """Return a warning if the run's latest trainer_state.json names another checkpoint as the best."""
    is_step = bool(served.inside.parts and STEP.fullmatch(served.inside.name))
    run = Folder(served.repo, served.inside.parent) if is_step else served
    steps = sorted(step_folders(run).items(), key=lambda step: -step[1])
    states = []
    for place in [run, *(folder for folder, _ in steps if _STATE in folder)][:2]:
        with suppress(LoadError):  # the file only leads to a warning, so a damaged one is ignored
            states.append(place.json(_STATE))
    state = max(states, key=lambda each: step if isinstance(step := each.get("global_step"), int) else -1, default={})
    name = PurePosixPath(str(state.get("best_model_checkpoint")).replace("\\", "/")).name
    if not (best := STEP.fullmatch(name)) or name == served.path.name:
        return None
    kept = has_weights(run / name)
    if STEP.fullmatch(served.path.name):
        fact = f"{served.path.name} is served"
    elif int(best[1]) == state.get("global_step"):
        return None
    elif kept and isinstance(served.repo, LocalRepo):
        if _same_weights(served, run / name):
            return None
        fact = "the weight files that are served differ from its own"
    else:
        fact = "the weights that are served are those only if training ran with load_best_model_at_end"
    metric = f" (best_metric {value:.4g})" if isinstance(value := state.get("best_metric"), int | float) else ""
    fix = f"Set subfolder to {run.inside / name}, or compare them with `handrail eval --against`."
    found = f"{_STATE} names {name} as the best checkpoint{metric}, and {fact}."
    return f"{found} {fix}" if kept else f"{found} {name} is not in this repo."


def _same_weights(one: Folder, other: Folder) -> bool:
    names = [name for name in one.files if name in ADAPTER_WEIGHTS or FULL_WEIGHTS.fullmatch(name)]
    return len(filecmp.cmpfiles(one.path, other.path, names, shallow=False)[0]) == len(names)
