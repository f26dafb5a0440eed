"""The prompts that a verification uses, and what the served model makes of them."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import PIL.Image
import torch

from handrail.check.verify.token_ids import Tokenized, tokenize_samples
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.classifier import Classification
from handrail.core.errors import InputError
from handrail.core.output import RequestOutput
from handrail.core.prompt import Image, Prompt, RawText, Text, TokenIds
from handrail.core.prompt_template import field_names
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.prompts.images import IMAGE_FIELDS
from handrail.service.local import LocalService
from handrail.service.prepared import PreparedRequest

NEW_TOKENS, TOP_TOKENS = 16, 5
POSITIONS = 256  # how many positions are compared at the end of each sequence; the reference keeps only their logits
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
    """A prompt and its reply as token ids, with the served model's scores.

    Each score is a position, a token that could follow it, and the served logprob. A classifier has no reply, and each
    of its scores has a label's number and a logit in place of the token and the logprob.
    """

    ids: tuple[int, ...]
    scores: tuple[tuple[int, int, float], ...]
    has_image: bool = False  # the prompt holds the image that `sample_image` draws
    image_inputs: Mapping[str, Any] | None = None  # on the generic route, what the processor made of these very ids


@dataclass(frozen=True, slots=True)
class Served:
    """The served model's results. They hold no reference to the model, so that its memory can be freed."""

    samples: tuple[Sample, ...]
    tokenized: tuple[Tokenized, ...]
    prompt_tokens: tuple[int, ...]
    plan: Mapping[str, Any]
    warnings: tuple[str, ...]
    fault: str | None = None  # why the model refused the sample image, though it should take images


def run_prompts(service: LocalService, checkpoint: Checkpoint, question: str) -> Served:
    """Run the sample prompts through the served model in one batch, and return its results.

    The long prompt runs twice, with and without scores for its own tokens, as a scored prompt is cut into smaller
    chunks.
    """
    room = min(service.info.max_input_tokens, max(1, service.info.context_length - NEW_TOKENS))
    saved = saved_config(checkpoint)
    windows = {*_windows(saved), *_windows(checkpoint.config.for_transformers().to_dict())}
    window = max((size for size in windows if size < checkpoint.context_length - 1), default=0)
    length = min(room, max(window + POSITIONS, service.engine.capabilities.max_batched_tokens + POSITIONS // 4))
    long, code = (
        TokenIds(tuple(checkpoint.tokenizer.encode(text, verbose=False)[:length])) for text in (_ledger(length), _CODE)
    )
    warnings, fault = [], None
    if service.info.classifier:  # a text gives few logits, so there are more texts
        prompts = [long.ids, *(code.ids[:stop] for stop in range(len(code.ids), 0, -max(1, len(code.ids) // 16)))]
        samples = _classified(service, prompts)
    else:
        needs_image = service.prompter.sample_images or not question
        asked = code if needs_image else Text(question)
        queries = [_query(asked, True), _query(code, True), _query(long, False), _query(long, True)]
        if not service.engine.capabilities.causal:  # one pass over such a prompt and its reply is no reference
            queries = [_query(code, False, 1), _query(long, False, 1)]
        prepared = [one for query in queries for one in service.prepare([query])]
        if checkpoint.tower is not None:
            try:
                shown = _image_prompt(service, question)
                prepared += service.prepare([_query(shown, False, 1 if checkpoint.generic_images else NEW_TOKENS)])
            except InputError as error:
                fault = f"Not verified: the sample image was refused. {error} To serve only text, set images = false."
        prompts = [request.prompt_token_ids for request in prepared]
        samples = tuple(map(_sample, prepared, sorted(service.outputs(prepared), key=lambda output: output.index)))
    if length <= window:
        warnings.append(f"Only {length:,} tokens fit in a prompt here, so the window of {window:,} was not passed.")
    tokenized, lengths = tokenize_samples(service, checkpoint), tuple(map(len, prompts))
    return Served(samples, tokenized, lengths, service.info.plan, tuple(warnings), fault)


def _image_prompt(service: LocalService, question: str) -> Prompt:
    """Return a prompt with the sample image, in a form that the model's template takes."""
    images, template = (Image(sample_image()),), service.settings.prompt_template
    if len(service.prompter.sample_images) > 1:  # the template needs several images, and only one is compared
        return RawText(question, images)
    takes_no_text = template is not None and set(field_names(template)) <= set(IMAGE_FIELDS)
    return Text("" if takes_no_text or service.prompter.uses_processor_prompt else question, images=images)


def _query(prompt: Prompt, scored: bool, new_tokens: int = NEW_TOKENS) -> Request:
    parameters = {"max_new_tokens": new_tokens, "do_sample": False, "ignore_eos": True, "stop": [], "details": True}
    scores = {"top_n_tokens": TOP_TOKENS, "decoder_input_details": scored}
    return Request(prompt, SamplingParams.parse(parameters | scores), field="prompt")


def _classified(service: LocalService, prompts: Sequence[tuple[int, ...]]) -> tuple[Sample, ...]:
    """Return a sample for each prompt, with the served classifier's raw logit for every label."""
    assert service.info.classifier
    numbered = Classification("none", labels=tuple(map(str, range(len(service.info.classifier.labels)))))
    requests = (Request(TokenIds(ids), field="prompt", classification=numbered) for ids in prompts)
    prepared = [
        replace(one, engine_request=replace(one.engine_request, classification=numbered))
        for request in requests
        for one in service.prepare([request])
    ]
    outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
    scores = (tuple((0, int(each["label"]), each["score"]) for each in output.labels) for output in outputs)
    return tuple(map(Sample, prompts, scores))


def _ledger(tokens: int) -> str:
    """Return a text of at least `tokens` tokens.

    Its lines recur at all distances, so that a model's predictions depend on how far back it can see.
    """
    chance = random.Random(0)
    towns = ("Lisbon", "Oslo", "Nairobi", "Lima", "Osaka", "Perth", "Quebec", "Tunis")
    lines = [
        f"Parcel {number} went to {chance.choice(towns)} and weighed {chance.randrange(10, 99)} kg.\n"
        for number in chance.sample(range(10**5, 10**6), tokens // 50 + 1)
    ]
    return "".join(chance.choices(lines, k=tokens // 5 + 1))


def sample_image() -> PIL.Image.Image:
    """Draw a test image. Each colour has its own pattern and no two sides are alike, so any mix-up changes it."""
    ramp = PIL.Image.linear_gradient("L")
    colours = (ramp, ramp.rotate(60), PIL.Image.effect_mandelbrot(ramp.size, (-2, -1, 1, 1.5), 50))
    return PIL.Image.merge("RGB", colours).resize((256, 96))


def saved_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the base's config.json, or an empty dict if it is not strict JSON. Loading the reference reports that."""
    try:
        return dict(json.loads((checkpoint.files.base.path / "config.json").read_bytes()))
    except ValueError:
        return {}


def _windows(config: Any) -> Iterator[int]:
    """Yield the sizes of the attention windows in a config's values, for the text model and for single layers."""
    if isinstance(config, dict) and config.get("use_sliding_window") is not False:
        for name, value in config.items():
            if name in _WINDOW_NAMES:
                yield from (size for size in (value if isinstance(value, list) else [value]) if type(size) is int)
            elif name not in ("vision_config", "audio_config"):
                yield from _windows(value)


def _sample(request: PreparedRequest, reply: RequestOutput) -> Sample:
    """Return a request's tokens, with the served logprobs at its last `POSITIONS` positions."""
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
    inputs = request.engine_request.image_inputs
    has_image = bool(request.engine_request.image_spans or inputs)
    return Sample(ids, tuple(scores), has_image, inputs.values if inputs else None)
