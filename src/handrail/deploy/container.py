"""Inference Endpoints' default container: its libraries, the requirements.txt that adds to them, and warnings."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from handrail.core.errors import BundleError
from handrail.service.worker.libraries import TRANSFORMERS

# The versions in huggingface-inference-toolkit 0.5.6. It does not pin Starlette, and cannot start on Starlette 1.0.
PINS = {"torch": "2.5.1", "transformers": "4.51.3", "huggingface-hub": "0.30.2", "peft": "0.15.1"}
# The container does not download a file whose whole path in the repo matches one of these.
SKIPPED = ("tf*", "flax*", "rust*", "pytorch*", "*onnx*", "*openvino*", "*ckpt", "*mlmodel", "*tflite", "*tar.gz")
# The causal language models that the container's transformers knows.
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
# The other models that it knows which read images and write text.
VISION_FAMILIES = """
    aria aya_vision blip blip-2 chameleon idefics idefics2 idefics3 instructblip kosmos-2 llava llava_next
    llava_onevision mistral3 paligemma pix2struct pixtral qwen2_5_vl qwen2_vl shieldgemma2 smolvlm udop vipllava
    vision-encoder-decoder
"""
_OWN_IMAGE = "Use a custom container, built from Handrail's docker/ folder"

REQUIREMENTS = "requirements.txt"
# The packages that Handrail needs and the hosts lack. None depends on anything that a host pins. They are installed
# afresh at every start, so each has an upper bound: a new release must not take a running endpoint down.
NEEDED = (
    "json-with-comments>=1.3,<2",
    "llguidance>=1.9,<2",
    "llvmlite>=0.45,<0.51",
    "prometheus-client>=0.20,<1",
    "pydantic>=2.8,<3",
    "pydantic-settings>=2.7,<3",
    "xxhash>=3,<5",
)
# 0.50 is the fastest, as it reads 4-bit weights directly for a whole batch, on a T4 too. A later release may ask for a
# newer torch, and pip would fetch it.
BITSANDBYTES = "bitsandbytes>=0.45,<0.51"

_OPEN, _CLOSE = "# Handrail's lines. `handrail bundle` rewrites them, so put yours outside.", "# End of Handrail's."
_BLOCK = re.compile(rf"^{re.escape(_OPEN)}\n(.*?)^{re.escape(_CLOSE)}$\n?", re.DOTALL | re.MULTILINE)
_NAME = r"[A-Za-z0-9][\w.-]*"


def model_warnings(root: Path, model: Mapping[str, Any], trusted: bool) -> Iterator[str]:
    """Yield warnings of what the default container may lack for a model. `model` is `Report.model`, from the check."""
    if trusted:
        yield "The repo's own code runs only if you set HANDRAIL_TRUST_REMOTE_CODE=true on the endpoint."
    elif model["family"] not in (*FAMILIES.split(), *VISION_FAMILIES.split()):
        yield (
            f"The default container has transformers {PINS['transformers']}, which does not know the family "
            f"{model['family']}. There the bundle installs transformers {TRANSFORMERS} for itself, if needed. "
            f"If the family is newer than that too: {_OWN_IMAGE}, or hf-serve."
        )
    if (base := _local_base(model)) and not base.is_relative_to(root):
        yield f"The adapter's base is the folder {base}, which the endpoint lacks. Set --base-model to its Hub id."
    if (draft := _local_draft(model)) and not draft.is_relative_to(root):
        yield f"draft_model is the folder {draft}, which the endpoint lacks. Name a Hub id, or a folder in the repo."


def download_warnings(paths: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each file or folder in `paths`, from the bundle's root, that the container would skip."""
    skipped = {}
    for path in sorted(paths):
        if pattern := next((each for each in SKIPPED if fnmatchcase(path, each)), None):
            folder = path.rpartition("/")[0]
            skipped[f"the folder {folder}" if fnmatchcase(f"{folder}/", pattern) else path] = pattern
    for what, pattern in skipped.items():
        yield f"The default container does not download paths that match {pattern}. Rename {what}."


def _local_draft(model: Mapping[str, Any]) -> Path | None:
    return Path(model["draft"]["folder"]) if model["draft"] and not model["draft"]["revision"] else None


def _local_base(model: Mapping[str, Any]) -> Path | None:
    if not model["adapter"] or not (base := Path(model["adapter"]["base"]).expanduser()).is_dir():
        return None
    return Path(os.path.abspath(base))  # noqa: PTH100 (drops "..", and unlike resolve follows no link)


def unmet_warning(requirement: str) -> str:
    return (
        f"The model needs {requirement}, which is not added to requirements.txt, as installing it may move the default "
        f"container's torch or transformers. Add a version that suits them. Or: {_OWN_IMAGE}."
    )


def merge_requirements(text: str, bitsandbytes: bool) -> str:
    """Return the requirements `text` with Handrail's block up to date, and any user's lines moved out of that block."""
    found = _BLOCK.search(text)
    ours = {_name(line) for line in (*NEEDED, BITSANDBYTES)}
    inside = found[1].splitlines() if found else []
    own = _BLOCK.sub("", text).splitlines() + [line for line in inside if _name(line) not in ours]
    # Once added, bitsandbytes stays: an earlier run may have planned for smaller hardware.
    bitsandbytes |= any(_name(line) == "bitsandbytes" for line in inside)
    theirs = [parsed for line in own if (parsed := _parse(line))]
    needed = (*NEEDED, BITSANDBYTES) if bitsandbytes else NEEDED
    lines = [line for line in needed if not _is_covered(Requirement(line), theirs)]
    return "".join(f"{line}\n" for line in (*own, _OPEN, *lines, _CLOSE))


def requirement_warnings(text: str) -> Iterator[str]:
    """Yield a warning for each of the user's requirements that would break the endpoint. Such lines are still kept."""
    for line in text.splitlines():
        name, parsed = _name(line), _parse(line)
        has = PINS.get(name) or ("0.999" if name == "starlette" else None)
        if name == "handrail":
            yield (
                f"{REQUIREMENTS} asks for handrail, which is on no index and is in the bundle already. "
                "Remove that line."
            )
        elif has and (parsed.url or has not in parsed.specifier if parsed else "git+" in line):
            version = PINS.get(name, "below 1")
            yield (
                f"`{line.strip()}` in {REQUIREMENTS} would replace the default container's {name} {version}. Remove it."
            )
    if "--hash" in text:
        yield (
            f"{REQUIREMENTS} has hashes, so pip will demand them of Handrail's lines too. "
            "Add them, or remove the others."
        )


def _is_covered(ours: Requirement, theirs: list[Requirement]) -> bool:
    """Return whether a user's requirement replaces Handrail's. Raise BundleError if no version satisfies both."""
    same = [one for one in theirs if canonicalize_name(one.name) == ours.name]
    for one in same:
        if not _admits_any(one.specifier & ours.specifier):
            raise BundleError(f"{REQUIREMENTS} has `{one}`, and Handrail needs `{ours}`. Change or remove that line.")
    # The container comes with an older llvmlite, which a loose line would leave in place.
    return bool(same) and ours.name != "llvmlite"


def _admits_any(specifier: SpecifierSet) -> bool:
    """Return whether any version satisfies `specifier`. If one does, so does a bound or a version just above one."""
    bounds = [found[0] for clause in specifier if (found := re.match(r"\d+(\.\d+)*", clause.version))]
    exact = [clause.version for clause in specifier if clause.operator == "==" and "*" not in clause.version]
    return any(specifier.contains(v, prereleases=True) for v in (*exact, *bounds, *(f"{b}.0.0.1" for b in bounds)))


def _parse(line: str) -> Requirement | None:
    """Parse a line of requirements.txt. Return None for a comment, an option, a bare URL or a line with a marker."""
    try:
        parsed = Requirement(re.split(r"(?:^|\s)#|\s--|\\$", line)[0].strip())
    except InvalidRequirement:
        return None
    return None if parsed.marker else parsed


def _name(line: str) -> str:
    found = re.match(rf"\s*(?:-e\s+)?git\+\S*?/({_NAME}?)(?:\.git)?(?:[@#]\S*)?(?:\s|$)|\s*({_NAME})", line)
    return canonicalize_name(found[1] or found[2]) if found else ""
