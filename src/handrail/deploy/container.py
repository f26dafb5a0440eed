"""What Inference Endpoints' default container has and does, and how a model that works here could fail there."""

import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

# Those of huggingface-inference-toolkit 0.5.6. It names no Starlette, and cannot start on 1.0.
PINS = {"torch": "2.5.1", "transformers": "4.51.3", "huggingface-hub": "0.30.2", "peft": "0.15.1"}
# Matched against a file's whole path in the repo.
SKIPPED = ("tf*", "flax*", "rust*", "pytorch*", "*onnx*", "*openvino*", "*ckpt", "*mlmodel", "*tflite", "*tar.gz")
# The causal language models of its transformers.
FAMILIES = """
    aria_text bamba bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot blenderbot-small bloom
    camembert code_llama codegen cohere cohere2 cpmant ctrl data2vec-text dbrx deepseek_v3 diffllama electra emu3
    ernie falcon falcon_mamba fuyu gemma gemma2 gemma3 gemma3_text git glm glm4 got_ocr2 gpt-sw3 gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_neox_japanese gptj granite granitemoe granitemoeshared helium jamba jetmoe llama llama4
    llama4_text mamba mamba2 marian mbart mega megatron-bert mistral mixtral mllama moshi mpt musicgen musicgen_melody
    mvp nemotron olmo olmo2 olmoe open-llama openai-gpt opt pegasus persimmon phi phi3 phi4_multimodal phimoe plbart
    prophetnet qdqbert qwen2 qwen2_moe qwen3 qwen3_moe recurrent_gemma reformer rembert roberta roberta-prelayernorm
    roc_bert roformer rwkv speech_to_text_2 stablelm starcoder2 transfo-xl trocr whisper xglm xlm xlm-prophetnet
    xlm-roberta xlm-roberta-xl xlnet xmod zamba zamba2
"""
_OWN_IMAGE = "Use a custom container, built from Handrail's docker/ folder"


def surprises(root: Path, model: Mapping[str, Any], trusted: bool) -> Iterator[str]:
    """`model` is the check's description of the model in `root`."""
    if trusted:
        yield "The repo's own code runs only if you set HANDRAIL_TRUST_REMOTE_CODE=true on the endpoint."
    elif model["family"] not in FAMILIES.split():
        yield (
            f"The default container has transformers {PINS['transformers']}, which does not know the family "
            f"{model['family']}. {_OWN_IMAGE}, or hf-serve."
        )
    if (base := _local_base(model)) and not base.is_relative_to(root):
        yield f"The adapter's base is the folder {base}, which the endpoint lacks. Set --base-model to its Hub id."
    for inside in (folder.relative_to(root).as_posix() for folder in model_folders(root, model) if folder != root):
        if pattern := next((each for each in SKIPPED if fnmatchcase(f"{inside}/config.json", each)), None):
            yield f"The default container does not download paths that match {pattern}. Rename the folder {inside}."


def model_folders(root: Path, model: Mapping[str, Any]) -> list[Path]:
    """Those within `root` that are served: the model's, and an adapter's base if the repo carries it."""
    return [folder for folder in (Path(model["folder"]), _local_base(model)) if folder and folder.is_relative_to(root)]


def _local_base(model: Mapping[str, Any]) -> Path | None:
    if not model["adapter"] or not (base := Path(model["adapter"]["base"]).expanduser()).is_dir():
        return None
    return Path(os.path.abspath(base))  # noqa: PTH100 (drops "..", and unlike resolve follows no link)


def unmet(requirement: str) -> str:
    return (
        f"The model needs {requirement}, which is not added to requirements.txt, as installing it may move the default "
        f"container's torch or transformers. Add a version that suits them. Or: {_OWN_IMAGE}."
    )
