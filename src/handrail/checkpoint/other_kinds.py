"""Models that Handrail does not serve. A refusal says what each one is, and what does serve it."""

from collections.abc import Mapping
from typing import Any

from handrail.checkpoint import library
from handrail.core.errors import LoadError
from handrail.models import is_described
from handrail.repo.folder import Folder, read_text

_TEI = "Text Embeddings Inference (TEI)"
_PIPELINE = "Hugging Face's default handler, with no handler.py, or transformers' pipeline"
# What a model is and what serves it, by the ending of its class's name in `architectures` or by peft's task_type.
_HEADS = {
    ("ForSequenceClassification",): ("a classifier that is no decoder", f"{_TEI}, {_PIPELINE}"),
    ("ForTokenClassification", "TOKEN_CLS"): ("a token classifier", _PIPELINE),
    ("ForQuestionAnswering", "QUESTION_ANS"): ("an extractive question-answering model", _PIPELINE),
    ("FEATURE_EXTRACTION",): ("an embedding model", f"sentence-transformers or {_TEI}"),
    ("SEQ_2_SEQ_LM",): ("an encoder-decoder model", _PIPELINE),
}


def not_served(place: object, kind: str, server: str) -> LoadError:
    return LoadError(f"{place} holds {kind}. Handrail serves causal language models. Serve this one with {server}.")


def refuse_head(place: object, name: str) -> None:
    """Raise LoadError if `name`, a model's class or an adapter's task_type, is of a kind that is not served."""
    for endings, (kind, server) in _HEADS.items():
        if name.endswith(endings):
            raise not_served(place, kind if name in endings else f"{kind} ({name})", server)


def refuse_own_head(place: object) -> None:
    """Raise LoadError for a classifier whose head is not transformers' single `score` layer."""
    raise LoadError(
        f"{place} holds a classifier or reward model with a head of its own. Handrail serves the one layer, `score`, "
        "of transformers' ...ForSequenceClassification classes, and config.json must name that class in "
        f"`architectures`. Serve this one with {_PIPELINE}."
    )


def refuse_other_libraries(folder: Folder) -> None:
    """Raise LoadError if the folder was saved by diffusers, sentence-transformers or MLX.

    These libraries keep a transformers model, or something like one, among files of their own.
    """
    if "model_index.json" in folder:
        raise not_served(folder, "a diffusion pipeline (model_index.json)", "diffusers")
    if "modules.json" in folder and "Pooling" in read_text(folder.file("modules.json")):
        kind = "a sentence-transformers embedding model (if it also generates text, delete its modules.json)"
        raise not_served(folder, kind, f"sentence-transformers or {_TEI}")
    if "adapters.safetensors" in folder and not any(name.startswith("adapter_model.") for name in folder.files):
        raise LoadError(
            f"{folder} holds an MLX adapter (adapters.safetensors), which mlx_lm.server serves. For Handrail, merge "
            "it into its base with `mlx_lm.fuse --dequantize`, and upload the result."
        )


def refuse_other_architectures(folder: Folder, saved: Mapping[str, Any], family: str, is_encoder_decoder: bool) -> None:
    """Raise LoadError for an encoder or an encoder-decoder. `saved` holds config.json's values."""
    if is_encoder_decoder:
        raise not_served(folder, f"an encoder-decoder model ({family})", _PIPELINE)
    if is_described(family):
        return
    decodes = any(saved.get(flag) for flag in ("is_decoder", "causal", "auto_map"))
    if library.is_masked_lm(family) and not decodes:
        for name in saved.get("architectures") or ():
            refuse_head(folder, str(name))
        raise not_served(folder, f"an encoder ({family}), which reads text and writes none", f"{_TEI}, {_PIPELINE}")
