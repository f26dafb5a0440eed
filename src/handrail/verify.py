"""`check --verify`: the served model's logprobs against those of plain transformers and peft.

The reference is loaded from the user's folders by the libraries alone. Whatever it shared with `loading`, it could
not check.
"""

import json
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import PIL.Image
import torch
import transformers

from handrail.core.classifier import Classification
from handrail.core.errors import InputError, LoadError
from handrail.core.output import RequestOutput
from handrail.core.prompt import Image, Prompt, Text, TokenIds
from handrail.core.request import Request
from handrail.core.resources import available_memory
from handrail.core.sampling import SamplingParams
from handrail.loading import faults, versions
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.config import for_transformers
from handrail.loading.repo import some
from handrail.loading.tower import processor_home
from handrail.loading.transformers_model import bars_only_on_a_terminal, quantization_config
from handrail.models.config import SCORE
from handrail.service import Service
from handrail.vision.processor import Processor, RecordingTokenizer

NEW_TOKENS, TOP_TOKENS = 16, 5
POSITIONS = 256  # compared at the end of each sequence, and so the most rows of logits that the reference holds
FLOAT32_TOLERANCE = 0.01
# In 16 bits, how many times the reference's own rounding noise the mean and the largest difference may be.
MEAN_NOISE_FACTOR, LARGEST_NOISE_FACTOR = 3, 5
# transformers lacks `fused`'s light formats, so the mean difference includes what they lose.
LOSSY_MEAN_TOLERANCES = {"int8": 0.15, "int4": 1.0}

_WINDOW_NAMES = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "attention_window_size",
    "window_size",
)
_CODE = "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"


@dataclass(frozen=True, slots=True)
class Sample:
    """A prompt and its reply. Each score is a position, a token that could follow it, and the served logprob.

    A classifier has no reply. Its scores are of labels, by number, and are logits.
    """

    ids: tuple[int, ...]
    scores: tuple[tuple[int, int, float], ...]
    has_image: bool = False  # the one that `_picture` draws


@dataclass(frozen=True, slots=True)
class Served:
    """All that is kept of the served model, so that it can be freed."""

    samples: tuple[Sample, ...]
    prompt_tokens: tuple[int, ...]
    plan: Mapping[str, Any]
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Verification:
    """Differences are between logprobs, in nats."""

    agrees: bool
    reference: str
    prompt_tokens: tuple[int, ...]
    logprobs: int
    largest_difference: float
    mean_difference: float
    largest_tolerance: float | None
    mean_tolerance: float | None
    lossy: bool
    reference_faults: tuple[str, ...]  # what the libraries left out or misread
    warnings: tuple[str, ...]

    @property
    def fault(self) -> str | None:
        if self.agrees:
            return None
        if self.reference_faults:
            return (
                "Not verified: the logprobs differ, but the reference did not load these files in full, so it may be "
                "the one that is wrong. Save the model again with the installed libraries, and verify that."
            )
        if self.lossy:
            return "The served model differs from the reference by more than its weights should lose. Unset quantize."
        return "The served model disagrees with the reference. Try --runner sequential, or --dtype float32."


@dataclass(frozen=True, slots=True)
class _Reference:
    name: str
    logprobs: torch.Tensor
    noise: torch.Tensor | None  # how far rounding alone moves each of them
    faults: tuple[str, ...]


def run_prompts(service: Service, checkpoint: Checkpoint, question: str) -> Served:
    """All in one batch. The long prompt goes twice, as a prompt that is scored is cut into smaller chunks."""
    room = min(service.max_input_tokens, max(1, service.context_length - NEW_TOKENS))
    saved = _saved_config(checkpoint)
    windows = {*_windows(saved), *_windows(for_transformers(checkpoint.config).to_dict())}
    window = max((size for size in windows if size < checkpoint.context_length - 1), default=0)
    length = min(room, max(window + POSITIONS, service.engine.capabilities.max_batched_tokens + POSITIONS // 4))
    long, code = (
        TokenIds(tuple(checkpoint.tokenizer.encode(text, verbose=False)[:length])) for text in (_ledger(length), _CODE)
    )
    warnings = []
    if service.classifier:  # a text gives few logits, so there are more texts
        prompts = [long.ids, *(code.ids[:stop] for stop in range(len(code.ids), 0, -max(1, len(code.ids) // 16)))]
        samples = _classified(service, prompts)
    else:
        queries = [_query(Text(question), True), _query(code, True), _query(long, False), _query(long, True)]
        prepared = [one for query in queries for one in service.prepare([query])]
        if service.takes_images:
            try:
                prepared += service.prepare([_query(Text(question, images=(Image(_picture()),)), False)])
            except InputError as error:
                warnings.append(f"No image was compared. {error}")
        prompts = [request.prompt_token_ids for request in prepared]
        samples = tuple(map(_sample, prepared, sorted(service.outputs(prepared), key=lambda output: output.index)))
    if length <= window:
        warnings.append(f"Only {length:,} tokens fit in a prompt here, so the window of {window:,} was not passed.")
    return Served(samples, tuple(map(len, prompts)), service.plan, tuple(warnings))


def compare(checkpoint: Checkpoint, served: Served) -> Verification:
    """Call it once the service is closed and dropped. Raises LoadError if the libraries cannot run the files."""
    plan, reference = served.plan, _best_reference(checkpoint, served)
    found = torch.tensor([logprob for sample in served.samples for _, _, logprob in sample.scores])
    differences = _differences(found, reference.logprobs)
    largest, mean = float(differences.max()), float(differences.mean())
    largest_tolerance: float | None = FLOAT32_TOLERANCE
    mean_tolerance, warnings = None, list(served.warnings)
    if plan["fused"] and plan["quantize"] != "none":
        largest_tolerance, mean_tolerance = None, LOSSY_MEAN_TOLERANCES[plan["quantize"]]
        warnings.append(
            f"The weights are lossy ({plan['quantize']}) and the reference's are not, so only a gross fault would "
            "show. For a strict test, add --quantize none."
        )
    else:
        if reference.noise is not None:
            largest_tolerance = max(FLOAT32_TOLERANCE, LARGEST_NOISE_FACTOR * float(reference.noise.max()))
            mean_tolerance = max(FLOAT32_TOLERANCE / 10, MEAN_NOISE_FACTOR * float(reference.noise.mean()))
        if plan["quantize"] != "none":
            warnings.append(
                f"The weights are lossy ({plan['quantize']}). The reference's are quantised in the same way, so what "
                "that loses is not measured."
            )
    limits = ((largest, largest_tolerance), (mean, mean_tolerance))
    return Verification(
        agrees=all(limit is None or difference <= limit for difference, limit in limits),
        reference=reference.name,
        prompt_tokens=served.prompt_tokens,
        logprobs=len(found),
        largest_difference=largest,
        mean_difference=mean,
        largest_tolerance=largest_tolerance,
        mean_tolerance=mean_tolerance,
        lossy=plan["quantize"] != "none",
        reference_faults=reference.faults,
        warnings=tuple(warnings),
    )


def _query(prompt: Prompt, scored: bool) -> Request:
    parameters = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "ignore_eos": True, "stop": [], "details": True}
    scores = {"top_n_tokens": TOP_TOKENS, "decoder_input_details": scored}
    return Request(prompt, SamplingParams.parse(parameters | scores), field="prompt")


def _classified(service: Service, prompts: Sequence[tuple[int, ...]]) -> tuple[Sample, ...]:
    assert service.classifier
    numbered = Classification("none", labels=tuple(map(str, range(len(service.classifier.labels)))))
    requests = (Request(TokenIds(ids), field="prompt", classification=numbered) for ids in prompts)
    prepared = [replace(one, classification=numbered) for request in requests for one in service.prepare([request])]
    outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
    scores = (tuple((0, int(each["label"]), each["score"]) for each in output.labels) for output in outputs)
    return tuple(map(Sample, prompts, scores))


def _ledger(tokens: int) -> str:
    """At least that many tokens. Its lines recur at any distance, so a model's guesses depend on how far it sees."""
    chance = random.Random(0)
    towns = ("Lisbon", "Oslo", "Nairobi", "Lima", "Osaka", "Perth", "Quebec", "Tunis")
    lines = [
        f"Parcel {number} went to {chance.choice(towns)} and weighed {chance.randrange(10, 99)} kg.\n"
        for number in chance.sample(range(10**5, 10**6), tokens // 50 + 1)
    ]
    return "".join(chance.choices(lines, k=tokens // 5 + 1))


def _picture() -> PIL.Image.Image:
    """Each colour has a pattern of its own, and no side is like another."""
    ramp = PIL.Image.linear_gradient("L")
    colours = (ramp, ramp.rotate(60), PIL.Image.effect_mandelbrot(ramp.size, (-2, -1, 1, 1.5), 50))
    return PIL.Image.merge("RGB", colours).resize((256, 96))


def _saved_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Empty if it is not plain JSON, which the reference will report."""
    try:
        return dict(json.loads((checkpoint.files.base.path / "config.json").read_bytes()))
    except ValueError:
        return {}


def _windows(config: Any) -> Iterator[int]:
    """Those of the text model, and of any layer that has options of its own."""
    if isinstance(config, dict) and config.get("use_sliding_window") is not False:
        for name, value in config.items():
            if name in _WINDOW_NAMES:
                yield from (size for size in (value if isinstance(value, list) else [value]) if type(size) is int)
            elif name not in ("vision_config", "audio_config"):
                yield from _windows(value)


def _sample(request: Request, reply: RequestOutput) -> Sample:
    prompt = request.prompt_token_ids
    ids = (*prompt, *(token.id for token in reply.tokens[:-1]))
    given = [(position, [token]) for position, token in enumerate(reply.prefill[1:])]
    made = [(position, [token, *token.top]) for position, token in enumerate(reply.tokens, len(prompt) - 1)]
    scores = {
        (position, token.id, torch.nan if token.logprob is None else token.logprob): None
        for position, tokens in (*given, *made)
        for token in tokens
        if position >= len(ids) - POSITIONS
    }
    return Sample(ids, tuple(scores), bool(request.image_spans))


def _differences(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Some models rule a token out with a huge negative number, whose size means nothing. NaN agrees with nothing."""
    return (first.clamp_min(-100) - second.clamp_min(-100)).abs().nan_to_num(nan=100.0)


def _best_reference(checkpoint: Checkpoint, served: Served) -> _Reference:
    """The class that config.json names. Or the Auto class, if only that loads all: an adapter may be trained on it."""
    auto, saved = transformers.AutoModelForCausalLM, _saved_config(checkpoint)
    named: Any = getattr(transformers, str((saved.get("architectures") or [""])[0]), None)
    own_code = checkpoint.settings.trust_remote_code and "auto_map" in saved
    generates = isinstance(named, type) and issubclass(named, transformers.GenerationMixin)
    kinds = [named] if generates and not own_code else []
    if not kinds or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kinds[0].config_class, None) is not named:
        kinds.append(auto)
    if any(sample.has_image for sample in served.samples):
        kinds = [transformers.AutoModelForImageTextToText]
    if checkpoint.classifier:
        kinds = [transformers.AutoModelForSequenceClassification]
    incomplete, problems = [], []
    for kind in kinds:
        faults.free_memory()
        try:
            reference = _run_reference(kind, checkpoint, served)
        except Exception as error:
            problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        else:
            if not reference.faults:
                return reference
            incomplete.append(reference)
    if incomplete:
        return incomplete[0]
    raise LoadError(
        f"Not verified: Handrail serves these files, but plain {_libraries(checkpoint)} cannot load or run them as "
        f"they are, so there is nothing to compare with. {problems[0]}"
    )


def _libraries(checkpoint: Checkpoint) -> str:
    return f"transformers {versions.VERSION}" + (
        f" with peft {peft.__version__}" if checkpoint.files.adapter_config else ""
    )


def _run_reference(kind: Any, checkpoint: Checkpoint, served: Served) -> _Reference:
    options = _load_options(checkpoint, served.plan)
    head = checkpoint.classifier if checkpoint.adapter else None
    if head:  # as its training script built the model, before peft put the trained head in
        options |= {"num_labels": len(head.labels), "ignore_mismatched_sizes": True}
    with _without_adapter(checkpoint.files.base.path) as folder, bars_only_on_a_terminal():
        model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    missing, unexpected = found["missing_keys"], found["unexpected_keys"]
    if head:
        model.config.get_text_config().pad_token_id = head.pad_token_id
        missing = [name for name in missing if name != SCORE]
        unexpected = [name for name in unexpected if not {"lm_head", "embed_out"} & set(name.split("."))]
    problems = list(_left_out("transformers", missing, unexpected))
    saved = _saved_config(checkpoint)
    if not versions.IS_5 and "rope_parameters" in (saved.get("text_config") or saved):
        problems.append(f"transformers {versions.VERSION} ignores the rope_parameters that version 5 saved.")
    dtype = options[versions.DTYPE_ARGUMENT]
    name = f"{type(model).__name__} in {str(dtype).removeprefix('torch.')}, by {_libraries(checkpoint)}"
    # Quantised layers compute in 16 bits or fewer, whatever the rest does.
    coarsest = torch.bfloat16 if getattr(model, "is_quantized", False) else dtype
    if checkpoint.files.adapter_config:
        model = _with_adapter(model, checkpoint, problems)
    image = _image_inputs(checkpoint) if any(sample.has_image for sample in served.samples) else {}
    measure = _head_logits if checkpoint.classifier else partial(_logprobs, image=image)
    logprobs = measure(model.eval(), served.samples)
    noise = None
    if coarsest != torch.float32:
        with _jittered(model.get_input_embeddings(), torch.finfo(coarsest).eps):
            noise = _differences(measure(model, served.samples), logprobs)
    return _Reference(name, logprobs, noise, tuple(problems))


def _load_options(checkpoint: Checkpoint, plan: Mapping[str, Any]) -> dict[str, Any]:
    """The served model's device, type and quantisation, and nothing else of Handrail's."""
    dtype, gpus = getattr(torch, plan["dtype"]), plan["gpus"]
    if plan["fused"]:
        # It computes in float32 on weights of 16 bits or fewer, which transformers cannot. A fifth is to work in.
        count = sum(torch.Size(checkpoint.weights.shape(name)).numel() for name in checkpoint.weights)
        count += checkpoint.tower.nbytes // 2 if checkpoint.tower else 0
        free = available_memory() / 1.2
        if 2 * count > free:
            raise MemoryError("The reference does not fit in this machine's memory, even in 16 bits.")
        dtype = torch.float32 if 4 * count <= free else torch.bfloat16
    options = {
        versions.DTYPE_ARGUMENT: dtype,
        "device_map": "balanced" if len(gpus) > 1 else {"": gpus[0] if gpus else plan["device"]},
        "trust_remote_code": checkpoint.settings.trust_remote_code,
        **versions.NO_HUB_KERNELS,
    }
    if len(gpus) > 1:
        options["max_memory"] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    saved = _saved_config(checkpoint)
    if plan["attention"] == "eager" or (saved.get("text_config") or saved).get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the default, sdpa, leaves out a soft cap
    if plan["quantize"] != "none" and not plan["fused"]:
        options["quantization_config"] = quantization_config(plan["quantize"], plan["weight_only_int8"], dtype)
    return options


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would apply an adapter that lies beside the weights, whatever `use_adapter` says."""
    if not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(view, file.name).symlink_to(file.resolve())
        yield Path(view)


def _with_adapter(model: Any, checkpoint: Checkpoint, problems: list[str]) -> Any:
    if model.config.get_text_config().vocab_size != checkpoint.vocab_size:
        model.resize_token_embeddings(checkpoint.vocab_size, mean_resizing=False)  # as peft asks of its callers
    # peft does not return what it could not place, but torch tells a hook.
    loads: list[Any] = []
    with model.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)):
        adapted = peft.PeftModel.from_pretrained(model, str(checkpoint.folder), torch_device="cpu")
    for keys in loads:
        problems += _left_out("peft", [name for name in keys.missing_keys if ".default" in name], keys.unexpected_keys)
    return adapted


def _left_out(library: str, missing: Sequence[str], unexpected: Sequence[str]) -> Iterator[str]:
    if missing:
        yield f"Plain {library} finds no values for {some(missing, 2)}, and leaves them untrained."
    if unexpected:
        yield f"Plain {library} finds no place for {some(unexpected, 2)}, and drops them."


def _image_inputs(checkpoint: Checkpoint) -> dict[str, Any]:
    """From the saved processor. Where plain transformers cannot load that, for want of torchvision say, from ours."""
    config = for_transformers(checkpoint.config)
    ours = Processor(checkpoint.files.places, config, RecordingTokenizer.copy_of(checkpoint.tokenizer))
    home = processor_home(checkpoint.files.places) or checkpoint.files.base
    try:
        processor = transformers.AutoProcessor.from_pretrained(home.path, trust_remote_code=False)
        return dict(processor(images=[_picture()], text=[ours.format.placeholder], return_tensors="pt"))
    except Exception:
        return dict(ours(_picture()).inputs)


def _with_image(ids: torch.Tensor, image: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """`image` holds the inputs for a prompt of the image alone. Those with a value for each token are made anew."""
    dtype = model.get_input_embeddings().weight.dtype
    inputs = {name: value.to(ids.device, dtype if value.is_floating_point() else None) for name, value in image.items()}
    is_image = ids == (getattr(model.config, "image_token_id", None) or model.config.image_token_index)
    return inputs | {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}


@torch.inference_mode()
def _logprobs(model: Any, samples: Sequence[Sample], image: Mapping[str, Any]) -> torch.Tensor:
    """One pass for each sample, with no cache. The hook does what `logits_to_keep` does, which not all models have."""
    found, device = [], model.get_input_embeddings().weight.device
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, -POSITIONS:]):
        for sample in samples:
            ids = torch.tensor([sample.ids], device=device)
            inputs = _with_image(ids, image, model) if sample.has_image else {}
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            logits = model(**inputs, use_cache=False, return_dict=True).logits
            rows = logits[0, -POSITIONS:].float().log_softmax(-1)
            positions, tokens, _ = zip(*sample.scores, strict=True)
            found.append(rows[[position - len(sample.ids) for position in positions], list(tokens)].cpu())
    return torch.cat(found)


@torch.inference_mode()
def _head_logits(model: Any, samples: Sequence[Sample]) -> torch.Tensor:
    found, device = [], model.get_input_embeddings().weight.device
    for sample in samples:
        logits = model(input_ids=torch.tensor([sample.ids], device=device), use_cache=False, return_dict=True).logits
        found.append(logits[0, [label for _, label, _ in sample.scores]].float().cpu())
    return torch.cat(found)


def _jittered(embeddings: torch.nn.Module, step: float) -> Any:
    """Moves each embedded number by up to one rounding step, after which every later rounding falls anew."""
    chance = torch.Generator().manual_seed(0)

    def jitter(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        factors = torch.empty(output.shape).uniform_(1 - step, 1 + step, generator=chance)
        return (output * factors.to(output.device)).to(output.dtype)

    return embeddings.register_forward_hook(jitter)
