"""Checks that the stored tensors make the model that the config describes, mostly from the files' headers alone."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout, Shape
from handrail.checkpoint.other_kinds import refuse_head, refuse_own_head
from handrail.core.errors import LoadError
from handrail.models.config import SCORE
from handrail.repo.folder import some
from handrail.repo.stored import FLOATS, Stored, as_float32

# The option in which each quantised format lists the layers that it leaves unquantised.
_SKIP_LISTS = {"bitsandbytes": "llm_int8_skip_modules", "compressed-tensors": "ignore"} | dict.fromkeys(
    ("awq", "fp8", "fbgemm_fp8", "mxfp4", "eetq", "quanto"), "modules_to_not_convert"
)


def with_model_names(tensors: Mapping[str, Stored], layout: Layout, notes: list[str]) -> dict[str, Stored]:
    """Return the tensors under names that transformers will find, without the unused tensors that change no logit."""
    if lora := [name for name in tensors if ".lora_" in name and layout.place(name) not in layout.shapes]:
        raise LoadError(
            f"{tensors[lora[0]].file} holds an adapter's tensors that were not merged ({some(lora, 2)}). Save the "
            "result of merge_and_unload(), or the adapter alone with the peft model's save_pretrained."
        )
    named, claims, unused = {}, dict[str, str](), {}
    for saved, stored in tensors.items():
        name = layout.loadable(saved)
        if not layout.place(name) and (reason := layout.why_unused(saved)):
            unused[saved] = reason
            continue
        if (rival := claims.setdefault(layout.renamer(name)[0], saved)) != saved:
            raise LoadError(f"{saved} is stored twice in {stored.file}, also as {rival}. Save the model again.")
        named[name] = stored
    note_unused(unused, "the model's", notes)
    return named


def note_unused(reasons: Mapping[str, str], whose: str, notes: list[str]) -> None:
    """Add one note for each reason that tensors were left out. `reasons` has the reason for each tensor's name."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    for reason, names in groups.items():
        notes.append(f"Passed over {len(names):,} of {whose} tensors, such as {min(names)}: {reason}.")


def with_both_ends(tensors: dict[str, Stored], layout: Layout) -> dict[str, Stored]:
    """Return the tensors with a tied matrix under the names of both the embeddings and the output layer.

    A file may hold the matrix under either name.
    """
    ends = (layout.embeddings, layout.output)
    shared = next((tensors[name] for name in ends if name in tensors), None)
    return dict.fromkeys(ends, shared) | tensors if shared and layout.tied else tensors


def with_replaced(tensors: Mapping[str, Stored], whole: Mapping[str, Stored], layout: Layout) -> dict[str, Stored]:
    """Return the base's tensors, with any that training saved in `whole` replaced, even under another spelling."""
    saved_as = {layout.renamer(name)[0]: name for name in tensors}
    places = {layout.place(name) for name in whole if not layout.is_converted(name)}

    def is_replaced(name: str) -> bool:
        place = layout.place(name) or name
        packs = place not in layout.shapes and f"{layout.linear_of(place)}.weight" in places
        return place in places or packs

    kept = {name: stored for name, stored in tensors.items() if not is_replaced(name)}
    return kept | {saved_as.get(layout.renamer(name)[0], name): stored for name, stored in whole.items()}


def settle_tie(
    tensors: Mapping[str, Stored], layout: Layout, config: CheckpointConfig, notes: list[str]
) -> tuple[Mapping[str, Stored], CheckpointConfig]:
    """Return the tensors without a tied output layer that equals the embeddings, or an untied config if it differs.

    transformers 4.51 would overwrite a trained output layer that the config calls tied.
    """
    first, last = tensors.get(layout.embeddings), tensors.get(layout.output)
    if not (first and last and layout.tied):
        return tensors, config
    if first is not last and not (first.file.exists() and last.file.exists()):
        return tensors, config  # only the headers are here, so `Checkpoint.download` compares the values
    if first is last or _equal(first, last):
        return {name: stored for name, stored in tensors.items() if name != layout.output}, config
    notes.append("config.json ties the output layer to the embeddings, but they differ. Each is served as saved.")
    return tensors, config.untied()


def _equal(first: Stored, last: Stored) -> bool:
    if first.shape != last.shape:
        return False
    a, b = first.read(), last.read()
    return np.array_equal(a, b) if first.dtype == last.dtype else np.array_equal(as_float32(a), as_float32(b))


def with_skipped_layers(config: CheckpointConfig, tensors: Mapping[str, Stored], layout: Layout) -> CheckpointConfig:
    """Return a config whose list of unquantised layers has every layer that is stored unquantised.

    The saved list has the names of the version of transformers that wrote it, which may differ from this one's.
    """
    stored = config.quantization
    if not (option := _SKIP_LISTS.get(stored.get("quant_method", ""))):
        return config
    plain = {
        place.removesuffix(".weight")
        for name, tensor in tensors.items()
        if (place := layout.place(name)) and tensor.dtype in FLOATS and tensor.shape == layout.shapes.get(place)
    }
    listed = () if stored["quant_method"] == "bitsandbytes" else stored.get(option) or ()
    skipped = (plain | {layout.output.removesuffix(".weight")} if layout.tied else plain) & layout.linears
    return config.with_quantization({option: [*listed, *sorted(skipped.difference(listed))]})


def compare(tensors: Mapping[str, Stored], layout: Layout, quantized: bool, place: str) -> None:
    """Raise LoadError unless the tensors have the layout's names and shapes.

    Use it only for tensors that transformers does not join or split as it loads them.
    """
    expected, found = layout.shapes, set(tensors)
    if quantized:
        # Each format packs a layer's weight, and names its parts, in its own way.
        parts = {name: layer for name in found if (layer := layout.linear_of(name)) and not name.endswith(".bias")}
        found = (found - parts.keys()) | {f"{layer}.weight" for layer in parts.values()}
        found -= {f"{layer}.bias" for layer in layout.linears} - expected.keys()
        found -= {name for name in found if name.endswith((".k_scale", ".v_scale"))}  # for a quantised KV cache
        if packed := _packed(found - expected.keys()):
            raise LoadError(
                f"{place} has quantised tensors that belong to no linear layer of config.json: {some(packed, 2)}. "
                "Quantise the model again without its embeddings, and upload the config.json that is saved with it."
            )
    wrong = {
        name: (stored.shape, expected[name])
        for name, stored in tensors.items()
        if name in expected and stored.shape != expected[name] and not (quantized and len(expected[name]) == 2)
    }
    refuse_differences(expected.keys() - found, found - expected.keys(), wrong, place)
    if not quantized and (packed := [name for name, stored in tensors.items() if stored.dtype not in FLOATS]):
        raise _undeclared(packed, place)


def _packed(names: Collection[str]) -> list[str]:
    return [name for name in names if name.endswith((".absmax", ".SCB", ".qweight", ".weight_scale"))]


def _undeclared(names: Collection[str], place: str) -> LoadError:
    return LoadError(
        f"{place} holds quantised tensors ({some(names, 2)}), but config.json has no quantization_config. Upload the "
        "config.json that was saved with them."
    )


def refuse_differences(
    missing: Collection[str], left_over: Collection[str], wrong: Mapping[str, tuple[Shape, Shape]], place: str
) -> None:
    """Raise LoadError for missing, left-over or misshapen tensors. `wrong` has stored and expected shapes."""
    if packed := _packed(left_over):
        raise _undeclared(packed, place)
    if any(name.startswith(("score.", "classifier.")) for name in left_over):
        refuse_own_head(place)
    if any(name.startswith("qa_outputs.") for name in left_over):
        refuse_head(place, "ForQuestionAnswering")
    if missing:
        unknown = f" It has these instead: {some(left_over)}." if left_over else ""
        raise LoadError(
            f"{place} lacks tensors that config.json calls for: {some(missing)}.{unknown} They would be random. "
            "Save the whole model again, and upload its config.json with it."
        )
    if left_over:
        raise LoadError(
            f"{place} has tensors that config.json has no place for: {some(left_over)}. They would be ignored. "
            "Upload the config.json that was saved with them."
        )
    for name, (stored, expected) in sorted(wrong.items()):
        fix = "Upload the config.json that was saved with the weights."
        if len(stored) < len(expected) or 0 in stored:
            fix = "It was saved while split among processes: gather the DeepSpeed or FSDP weights, and save again."
        raise LoadError(
            f"{name} in {place} has the shape {list(stored)}, and config.json calls for {list(expected)}. {fix}"
        )


def saved_vocab_size(tensors: Mapping[str, Stored], layout: Layout, configured: int) -> int:
    """Return the vocabulary's size by the saved embeddings. It differs from the config's if training resized them."""
    ends = {name: tensors[name].shape for name in (layout.embeddings, layout.output) if name in tensors}
    ends.pop(SCORE, None)
    # Some families have more embeddings than outputs, so the two need only have grown by the same number of rows.
    growths = {
        shape[0] - layout.shapes[name][0]
        for name, shape in ends.items()
        if len(shape) == 2 and shape[1:] == layout.shapes[name][1:]
    }
    if len(growths) > 1:
        raise LoadError(
            f"The embeddings have {ends[layout.embeddings][0]:,} rows and the output layer has "
            f"{ends[layout.output][0]:,}. Save both after resizing: for an adapter, save_pretrained(folder, "
            "save_embedding_layers=True)."
        )
    return configured + sum(growths)
