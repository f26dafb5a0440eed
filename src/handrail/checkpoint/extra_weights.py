"""Accounts for the files of weights beside a model: each is applied, passed over for a reason, or refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from handrail.checkpoint.layout import NOT_FOR_TEXT, Layout
from handrail.checkpoint.places import ModelFiles, run_of
from handrail.checkpoint.tensor_check import with_both_ends, with_replaced
from handrail.checkpoint.tower import in_tower
from handrail.checkpoint.trainer import read_trainer_record
from handrail.checkpoint.weights import read_headers
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.repo.folder import Folder, read_start, some
from handrail.repo.stored import FLOATS, Stored
from handrail.repo.tensor_files import format_of
from handrail.repo.weight_files import adapter_file, passed_over, trained_files, unknown_files, value_head_file

# A pickle names the type of each tensor's storage before any values, so its start shows whether it holds weights.
_FLOAT_STORAGE = re.compile(rb"(Float|Half|BFloat16|Double|Untyped)Storage")
_PICKLE_START = 1 << 22
_WRONG_MODEL = "Check that it was saved with these weights. For an adapter, check base_model."


def account_for_files(files: ModelFiles, full_weights: Collection[str], layout: Layout, notes: list[str]) -> None:
    """Raise LoadError for a file of weights that would be ignored for no known reason. Note the other unused files."""
    folder, base = files.folder, files.base
    used = [*(full_weights if folder == base else ()), *([adapter_file(folder) or ""] if files.adapter_config else ())]
    reasons = _account(folder, used, layout)
    if _has_unserved_adapter(files):
        reasons |= dict.fromkeys(trained_files(folder), "a part of the adapter that is not served")
    elif files.adapter_config:
        _check_run_has_no_more(folder)
    if folder != base:
        beside = {*unknown_files(base), *trained_files(base), *filter(None, [value_head_file(base)])}
        names = (f"{base}/{name}" for name in beside.difference(full_weights))
        reasons |= dict.fromkeys(names, "no part of the base as transformers loads it for training an adapter")
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    notes += [f"Passed over {some(names)}: {reason}." for reason, names in groups.items()]


def read_trained(
    files: ModelFiles, full_weights: Collection[str], trusted: bool, notes: list[str]
) -> dict[str, Stored]:
    """Return the tensors that were trained in full and saved in files of their own."""
    names = [name for name in trained_files(files.folder) if files.adapter_config or name not in full_weights]
    if _has_unserved_adapter(files):
        return {}
    tensors = _read(files.folder, names, trusted, merged=files.adapter_config is None)
    if tensors:
        notes.append(f"Applied the {len(tensors):,} tensors that training saved in {some(names)}.")
    return tensors


def trained_tower(folder: Folder, trusted: bool) -> dict[str, Stored]:
    """Return the vision tower's tensors that were trained in full beside an adapter."""
    return {name: stored for name, stored in _read(folder, trained_files(folder), trusted).items() if in_tower(name)}


def with_trained_towers(
    saved: Mapping[str, Stored], trained: Mapping[str, Stored], layout: Layout
) -> dict[str, Stored]:
    """Return the saved tensors, with each tower's tensor replaced by its fully trained version if there is one.

    The tensors keep the names that the model was saved with.
    """
    tensors, saved_as = dict(saved), {tower_key(name): name for name in saved}
    for name, stored in trained.items():
        if _text_place(name, layout):
            continue
        if (own := saved_as.get(tower_key(name))) is None:
            if layout.why_unused(name) in (None, NOT_FOR_TEXT):
                raise _no_place(name, stored)
        elif saved[own].dtype in FLOATS:
            _check_shape(name, stored, saved[own].shape)
            tensors[own] = stored
        else:  # the base's tensor is quantised, so its scales are dropped with it
            tensors = {other: each for other, each in tensors.items() if not other.startswith(f"{own}.")}
            tensors[own] = stored
    return tensors


def with_trained_text(
    tensors: Mapping[str, Stored], trained: Mapping[str, Stored], layout: Layout
) -> dict[str, Stored]:
    """Return the model's tensors, with each of the text model's replaced by its fully trained version, if any."""
    return with_replaced(tensors, with_both_ends(_text_tensors(trained, layout), layout), layout)


def beside_named_adapter(folder: Folder, layout: Layout, settings: Settings) -> dict[str, Stored]:
    """Check the files beside a named adapter, and return the text model's tensors that were trained in full.

    Raise LoadError if the files show that the adapter cannot share the served base.
    """
    _account(folder, [adapter_file(folder) or ""], layout)
    _check_run_has_no_more(folder)
    if read_trainer_record(folder).is_reward_model:
        raise LoadError(f"{folder} cannot share a base, as it is a reward model. Serve it as a model of its own.")
    trained = _read(folder, trained_files(folder), settings.trust_remote_code)
    for name, stored in trained.items():
        has_place = _text_place(name, layout) or (in_tower(name) and layout.why_unused(name))
        if not has_place and layout.why_unused(name) in (None, NOT_FOR_TEXT):
            raise _no_place(name, stored)
    return _text_tensors(trained, layout)


def _has_unserved_adapter(files: ModelFiles) -> bool:
    return files.adapter_config is None and adapter_file(files.folder) is not None


def _account(folder: Folder, used: Collection[str], layout: Layout) -> dict[str, str]:
    """Return why each unused file of weights can be left out. Raise LoadError for a file without such a reason."""
    reasons = passed_over(folder, used)
    for name in unknown_files(folder, used):
        if not (reason := _why_harmless(folder, name, layout)):
            raise LoadError(
                f"{folder}/{name} holds weights that Handrail does not know how to apply, so it might serve another "
                "model than the one that was trained. If they belong to the model, load them into it and save it "
                "with save_pretrained. If they do not, or your own code reads them, move the file into a subfolder."
            )
        folder.fetch(name)  # cached, so that a later start without a network can examine the file too
        reasons[name] = reason
    return reasons


def _why_harmless(folder: Folder, name: str, layout: Layout) -> str | None:
    """Return why a file with an unknown name can change no answer, or None if it might. Nothing is unpickled."""
    if not name.lower().endswith(".safetensors"):
        return None if _may_hold_weights(folder.file(name)) else "data, with no weights that torch saved"
    reasons = {layout.why_unused(tensor) for tensor in read_headers(folder, [name])[0]}
    return None if reasons & {None, NOT_FOR_TEXT} else min(filter(None, reasons), default="a file without tensors")


def _may_hold_weights(file: Path) -> bool:
    start = read_start(file, _PICKLE_START)
    match format_of(start):
        case "zip" if file.suffix == ".npz" or start[8:10] != b"\0\0":  # NumPy's, or too compressed to search
            return True
        case "zip" | "pickle":
            return _FLOAT_STORAGE.search(start) is not None
        case found:
            return found is not None or file.suffix not in (".bin", ".pkl", ".pickle")


def _check_run_has_no_more(checkpoint: Folder) -> None:
    """Raise LoadError if a training run has fully trained tensors that this checkpoint of the run lacks.

    LLaVA's scripts save such tensors only at the end, and not in each checkpoint.
    """
    if not (run := run_of(checkpoint)) or trained_files(checkpoint) or not adapter_file(run):
        return
    if lacking := [name for name in trained_files(run) if _may_hold_weights(run.file(name))]:
        raise LoadError(
            f"{checkpoint} lacks {some(lacking)}, in which {run} keeps the weights that were trained beside the "
            f"adapter. The checkpoint is only a part of the model. Serve {run} itself."
        )


def _read(folder: Folder, names: list[str], trusted: bool, merged: bool = False) -> dict[str, Stored]:
    """Return the fully trained tensors in the files `names`.

    Some scripts save every tensor of peft's model, so two kinds are left out: packed integers, and peft's copies of
    whole modules, which the adapter's own file has. If the adapter is `merged`, the weights of the layers that it
    wrapped are out of date, and are left out too.
    """
    folder.fetch(*names)
    copies = (".original_module.", ".modules_to_save.", *([".base_layer."] if merged else ()))
    return {
        name.replace(".base_layer.", "."): stored
        for name, stored in read_headers(folder, names, trusted)[0].items()
        if stored.dtype in FLOATS and not any(copy in name for copy in copies)
    }


def _text_place(name: str, layout: Layout) -> str | None:
    """Return the text model's name for a saved tensor, or None if the text model has no such tensor."""
    place = layout.place(layout.loadable(name))
    return place if place in layout.shapes else None


def _text_tensors(trained: Mapping[str, Stored], layout: Layout) -> dict[str, Stored]:
    """Return the trained tensors that belong to the text model. Raise LoadError if one has the wrong shape."""
    ends, tensors = (layout.embeddings, layout.output), {}
    for name, stored in trained.items():
        if place := _text_place(name, layout):
            if not layout.is_converted(loadable := layout.loadable(name)):
                expected = layout.shapes[place]
                _check_shape(name, stored, (*stored.shape[:1], *expected[1:]) if place in ends else expected)
            tensors[loadable] = stored
    return tensors


def tower_key(name: str) -> str:
    """Return a name without the parts that differ between versions of transformers."""
    return re.sub(r"^(model\.)+", "", name).replace("vision_tower.vision_model.", "vision_tower.")


def _check_shape(name: str, stored: Stored, expected: tuple[int, ...]) -> None:
    if stored.shape != expected:
        raise LoadError(
            f"{name} in {stored.file} has the shape {list(stored.shape)}, and the model's is {list(expected)}. "
            + _WRONG_MODEL
        )


def _no_place(name: str, stored: Stored) -> LoadError:
    return LoadError(f"{stored.file} has tensors that the model has no place for, such as {name}. {_WRONG_MODEL}")
