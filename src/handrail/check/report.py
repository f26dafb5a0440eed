"""Runs the steps of `handrail check` and collects their findings in a `Report`, which `cli.check` prints."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.check.training.findings import DataReport
from handrail.check.training.run import TrainingCheck, TrainingData
from handrail.checkpoint.best_checkpoint import best_checkpoint_warning
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.tower import processor_home
from handrail.core.classifier import Classification
from handrail.core.errors import HandrailError, InputError, LoadError
from handrail.core.prompt import Chat, Image, Message, RawText, Text
from handrail.core.prompt_template import field_names, text_field
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.handler.file import unused_warning
from handrail.handler.opening import ModelWithHandler
from handrail.opening.config_alone import open_config_alone
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.grammar import GrammarCompiler
from handrail.planning.cache_layout import Capacity
from handrail.planning.hardware import PACKAGES, Hardware, named_hardware
from handrail.planning.plan import Plan
from handrail.prompts.classifier import ClassifierPrompter
from handrail.prompts.images import with_image_field
from handrail.prompts.prompter import Prompter
from handrail.protocols.grammars import default_grammar
from handrail.protocols.handler import reply_text, to_payload
from handrail.protocols.images import with_images
from handrail.service.assembly import machine_for, plan_for, processor_prompt, start

if TYPE_CHECKING:
    from handrail.check.verify import Served
    from handrail.service.interface import Service
    from handrail.service.local import LocalService

QUESTION = "What is the capital of France?"
IMAGE_QUESTION = "What is in the image?"
SAMPLE_TOKENS = 24


@dataclass
class Report:
    """The findings of `handrail check`. They are filled in order, so after a fault the later parts stay empty."""

    model: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    prompt: dict[str, Any] | None = None
    end_tokens: list[dict[str, Any]] = field(default_factory=list)
    hardware: str | None = None
    plan: dict[str, Any] | None = None
    ladder: list[dict[str, Any]] = field(default_factory=list)
    at_once: dict[str, Any] | None = None  # how many requests of the data's lengths the plan has room for
    requirements: list[str] = field(default_factory=list)  # lines for requirements.txt, beyond Handrail itself
    generation: dict[str, Any] | None = None
    not_generated: str | None = None
    verification: dict[str, Any] | None = None
    data: DataReport | None = None
    fault: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.fault is None} | asdict(self)


def check_model(
    path: str,
    arguments: Mapping[str, Any],
    hardware: str | None = None,
    generate: bool = True,
    question: str = QUESTION,
    planned: Callable[[Report], None] = lambda _: None,
    verify: bool = False,
    settings_text: str | None = None,
    handler: Path | None = None,
    images: tuple[Image, ...] = (),
    adapter_id: str | None = None,
    data: TrainingData | None = None,
    config_suffices: bool = False,
) -> Report:
    """Open, plan and try a model, and return the findings. A fault is reported, not raised.

    `hardware` names a machine to plan for in place of this one. `planned` is called once the plan is made, before any
    weights are downloaded or loaded. With `verify`, the model that answered is compared with plain transformers, and it
    is a fault if that cannot be done. With `data`, it is a fault if callers get another prompt than those rows had.
    With `config_suffices`, a config.json without weights gets its plan, and is no fault.
    """
    report = Report()
    try:
        target = named_hardware(hardware) if hardware else None
        arguments = {**arguments, "reveal_prompt": True, "fixed": ()}  # limits on callers do not bind the operator
        model = ModelWithHandler(path, arguments, handler)
        alone = open_config_alone(*model.arguments) if config_suffices else None
        checkpoint = alone or model.open_checkpoint(settings_text)
        report.model, report.notes = _describe(checkpoint), list(checkpoint.notes)
        if not handler and settings_text is None and (warning := unused_warning(path)):
            report.warnings.append(warning)
        if warning := best_checkpoint_warning(checkpoint.files.folder):
            report.warnings.append(warning)
        if alone:
            report.not_generated = "Only config.json was planned for. No weights were read, so none were checked."
        if checkpoint.tokenizer is not None:
            question = _add_question(report, checkpoint, question, images, adapter_id)
            _check_grammar(checkpoint)
        plan = _add_plan(report, checkpoint, target or machine_for(checkpoint))
        here = (_plan_here(report, checkpoint) if target else plan) if generate and not alone else None
        if data and checkpoint.tokenizer is None:
            raise LoadError(
                "--data needs the model's tokenizer to count the rows' tokens. Put its tokenizer.json, "
                "tokenizer_config.json and any chat_template.jinja beside config.json, or give the model's Hub id with "
                "--no-generate."
            )
        training = TrainingCheck(checkpoint, data, adapter_id) if data else None
        if training and (capacity := plan.usable[0].capacity):
            _add_requests_at_once(report, capacity, training)
        if training and not (handler and here):  # a handler's hooks exist only once its model has loaded
            report.data = training.compare(skips_hooks=bool(handler))
        planned(report)
        if here:
            checkpoint = checkpoint.download()
            tokens = arguments.get("max_new_tokens", SAMPLE_TOKENS)
            with closing(start(checkpoint, here)) as service:
                hooked = model.with_hooks(service)
                _add_generation(
                    report, hooked, Text(question, images=images or service.prompter.sample_images), tokens, adapter_id
                )
                if training:
                    report.data = report.data or training.compare(hooked)
                    training.measure_loss(report.data, service)
                served = _run_prompts(service, checkpoint, question) if verify else None
            del service, hooked  # frees the served model's memory for the reference
            if training and report.data:
                training.measure_base_loss(report.data, checkpoint)
            if served:
                _add_verification(report, checkpoint, served)
        elif verify:
            report.fault = "Not verified: the model was not run here. Verify it on the machine that will serve it."
        report.fault = report.fault or (report.data.fault if report.data else None)
    except HandrailError as error:
        report.fault = str(error)
    return report


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    files, draft = checkpoint.files, checkpoint.draft
    parts = [part for part in (checkpoint.weights, checkpoint.tower) if part is not None]
    quantized = checkpoint.config.quantization
    processor = None if checkpoint.tower is None else processor_home(files.places)
    return {
        "name": checkpoint.name,
        "revision": checkpoint.revision,
        "folder": str(checkpoint.folder),
        "family": checkpoint.config.model_type,
        "parameters": None if quantized else sum(math.prod(part.shape(name)) for part in parts for name in part),
        "weight_bytes": sum(part.nbytes for part in parts),
        "images": checkpoint.tower is not None,
        "processor": str(processor) if processor else None,
        "context_length": checkpoint.context_length,
        "vocab_size": checkpoint.vocab_size,
        "labels": checkpoint.classifier and list(checkpoint.classifier.labels),
        "adapter": files.adapter_config and {"kind": files.adapter_config.peft_type, "base": str(files.base)},
        "adapters": [
            {
                "name": name,
                "kind": each.adapter.config.peft_type,
                "weight_bytes": each.adapter.weights.nbytes,
                "folder": str(each.folder),
            }
            for name, each in checkpoint.adapters.items()
        ],
        "draft": draft and {"name": draft.name, "revision": draft.revision, "folder": str(draft.folder)},
    }


def _add_question(
    report: Report, checkpoint: Checkpoint, question: str, images: tuple[Image, ...], adapter_id: str | None
) -> str:
    """Add the prompt of a question to the report, and return the text to ask the model."""
    versions = {name: _with_own_settings(checkpoint, name, report) for name in checkpoint.adapters}
    version = versions.get(adapter_id or "", checkpoint)
    sample = _sample(question, images, version.settings.prompt_template)
    own_prompt = processor_prompt(version) if images and question in ("", QUESTION, IMAGE_QUESTION) else ""
    _add_prompt(report, version, Text(own_prompt) if own_prompt else sample)
    return "" if own_prompt else sample.text


def _sample(question: str, images: tuple[Image, ...], template: str | None) -> Text:
    """Return the input that `check` asks the model, fitted to the prompt template.

    A template's image field gets its own name in brackets. If the template has no field for our default question, each
    of its other fields gets its name in brackets too.
    """
    samples = {name: f"({name})" for name in field_names(template)}
    chat = Chat((with_images(Message(role="user", content=question), images),))
    image_fields = {name: samples.pop(name) for name in with_image_field(chat, template).fields}
    if question in (QUESTION, IMAGE_QUESTION) and template and not text_field(template, image_fields):
        question = json.dumps(samples) if samples else ""
    return Text(question, image_fields)


def _add_prompt(report: Report, checkpoint: Checkpoint, question: Text) -> None:
    """Add the prompt's text and the end tokens to the report, with any other text that other routes would send."""
    settings = checkpoint.settings.model_copy(update={"images": checkpoint.tower is not None})
    prompter = (ClassifierPrompter if checkpoint.classifier else Prompter)(checkpoint.tokenizer, settings)
    report.notes += prompter.notes
    encoded = prompter.encode(question, checkpoint.context_length - 1, False, "prompt")
    report.warnings += prompter.warnings
    if checkpoint.classifier:  # a classifier has one form of prompt, and no end tokens
        report.prompt = {"text": encoded.text, "tokens": len(encoded.ids), "other_routes": []}
        return
    chat = Chat((Message(role="user", content=question.text),), fields=question.fields)
    others: list[tuple[str, str, Chat | RawText]] = [
        ("As a chat", "messages, /v1/chat/completions, handrail chat", chat)
    ]
    if checkpoint.settings.prompt_template:
        others.append(("Raw", "/generate and /v1/completions add no template", RawText(question.text)))
    other_routes = []
    for title, routes, prompt in others:
        with suppress(InputError):  # a note says that the model takes no chats
            if (text := prompter.encode(prompt, checkpoint.context_length - 1, False, "prompt").text) != encoded.text:
                other_routes.append({"title": title, "routes": routes, "text": text})
    report.prompt = {"text": encoded.text, "tokens": len(encoded.ids), "other_routes": other_routes}
    ends = sorted(token for token in checkpoint.eos_token_ids | prompter.eos_token_ids if token < checkpoint.vocab_size)
    report.end_tokens = [{"id": token, "text": checkpoint.tokenizer.convert_ids_to_tokens(token)} for token in ends]
    if not ends:
        report.notes.append("No file names an end token, so every reply runs to its limit. Set stop.")


def _with_own_settings(checkpoint: Checkpoint, name: str, report: Report) -> Checkpoint:
    """Return the checkpoint as a named adapter's requests see it. Raise LoadError if its start would fail."""
    named = checkpoint.adapters[name]
    version = replace(checkpoint, settings=named.settings, tokenizer=named.tokenizer, eos_token_ids=named.eos_token_ids)
    report.warnings += (f"About the adapter {name}: {warning}" for warning in named.warnings)
    try:
        Prompter(version.tokenizer, version.settings)
        _check_grammar(version)
    except HandrailError as error:
        raise LoadError(f"The adapter {name} cannot be served. {error}") from error
    return version


def _check_grammar(checkpoint: Checkpoint) -> None:
    """Compile the default grammar, so that a bad one is reported now and not only after the weights are loaded."""
    if (grammar := default_grammar(checkpoint.settings)) and not checkpoint.classifier:
        ends = checkpoint.eos_token_ids | Prompter(checkpoint.tokenizer, checkpoint.settings).eos_token_ids
        known = sorted(token for token in ends if token < checkpoint.vocab_size)
        GrammarCompiler(Vocabulary(checkpoint.tokenizer).utf8, checkpoint.vocab_size, known).compile(grammar)


def _add_plan(report: Report, checkpoint: Checkpoint, hardware: Hardware) -> Plan:
    report.hardware = str(hardware)
    plan = plan_for(checkpoint, hardware)
    best = plan.usable[0]
    report.notes += plan.notes
    report.plan, report.ladder = best.as_json(), [option.as_json() for option in plan.options]
    if best.capacity and best.capacity.tokens < checkpoint.context_length:
        cut = f"The context would be cut from {checkpoint.context_length:,} tokens to the {best.capacity.tokens:,}"
        report.notes.append(f"{cut} that the KV cache holds.")
    format_used = "bitsandbytes" if best.needs_bitsandbytes else None if best.fused else best.stored_format
    report.requirements = list(PACKAGES.get(format_used or "", {}).values())
    return plan


def _add_requests_at_once(report: Report, capacity: Capacity, training: TrainingCheck) -> None:
    lengths = training.lengths
    report.at_once = {
        "mean_tokens": round(sum(lengths) / len(lengths)),
        "requests": capacity.requests(lengths),
        "longest_tokens": max(lengths),
        "longest_requests": capacity.requests([max(lengths)]),
    }
    if too_long := sum(length > capacity.tokens for length in lengths):
        problem = (
            f"{too_long:,} of {len(lengths):,} sampled rows are longer than the {capacity.tokens:,} tokens that the KV "
            "cache holds, so such requests would be refused or cut short. Set quantize, raise cache_tokens if it is "
            "set, or use a machine with more memory."
        )
        if too_long == len(lengths):
            raise LoadError(problem)
        report.warnings.append(problem)
    if training.has_images:
        report.warnings.append("The rows' lengths leave out their images' tokens, so fewer requests may fit at once.")


def _plan_here(report: Report, checkpoint: Checkpoint) -> Plan | None:
    """Return the plan for this machine. If the model cannot run here, note why in the report and return None."""
    try:
        return plan_for(checkpoint)
    except LoadError as error:
        report.not_generated = str(error)  # no fault of the model: it is meant for other hardware
        return None


def _add_generation(report: Report, service: "Service", question: Text, tokens: int, adapter_id: str | None) -> None:
    parameters = {} if service.info.classifier else {"max_new_tokens": tokens, "do_sample": False}
    request = Request(question, SamplingParams.parse(parameters), field="prompt", adapter_id=adapter_id)
    assert report.prompt
    if service.custom:
        text = reply_text(service.custom.run(to_payload(request)))
        made = {"prompt": report.prompt["text"], "text": text, "finish_reason": None, "tokens": None}
    else:
        [prepared] = service.prepare(
            [replace(request, classification=service.info.classifier and Classification(top_k=5))]
        )
        [reply] = service.outputs([prepared])
        made = {
            "prompt": prepared.prompt_text,
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "tokens": len(reply.tokens),
            "labels": list(reply.labels),
        }
    report.generation = made | {
        "adapter": adapter_id,
        "runner": service.info.plan["runner"],
        "loaded_as": service.info.plan["summary"],
    }


def _run_prompts(service: "LocalService", checkpoint: Checkpoint, question: str) -> "Served":
    from handrail.check.verify import run_prompts  # imports peft, which takes seconds

    return run_prompts(service, checkpoint, question)


def _add_verification(report: Report, checkpoint: Checkpoint, served: "Served") -> None:
    from handrail.check.verify import compare

    verification = compare(checkpoint, served)
    report.verification, report.fault = asdict(verification), verification.fault or served.fault
