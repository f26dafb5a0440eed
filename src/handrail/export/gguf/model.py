"""Writes the model as a GGUF file with a Modelfile, and checks the prompts that their readers would make."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import ExportError
from handrail.core.json_values import Json
from handrail.export.gguf.architecture import Value, describe_architecture
from handrail.export.gguf.encoding import EncodedWeights
from handrail.export.gguf.modelfile import CARRIED, Markup, modelfile
from handrail.export.gguf.vocabulary import GGUFVocabulary, describe_vocabulary
from handrail.export.report import ExportReport
from handrail.export.samples import Sample, compare_prompts, turns
from handrail.export.served import ServedModel
from handrail.export.template import exported_templates
from handrail.prompts import sandbox
from handrail.prompts.templates import JinjaRenderer

__all__ = ["CARRIED", "FILE", "check_possible", "write_model"]

FILE = "model.gguf"
# The variables that llama-server gives every template unasked, with examples of their values.
_SERVER_VARIABLES = {"enable_thinking": True, "date_string": "01 Jan 2000"}


def check_possible(served: ServedModel) -> None:
    """Raise ExportError if the package is missing, or the model's family or tokenizer cannot be written."""
    if not importlib.util.find_spec("gguf"):
        raise ExportError("Writing a GGUF needs the gguf package. Install it: pip install 'handrail[gguf]'.")
    describe_architecture(served.checkpoint)
    describe_vocabulary(served, [])


def write_model(folder: Path, served: ServedModel, samples: Sequence[Sample], report: ExportReport) -> Checkpoint:
    """Write and check both files. Return a checkpoint whose weights are rounded as the file's are."""
    from handrail.export.gguf.file import write_file

    checkpoint = served.checkpoint
    templates = {name: _for_server(served, source) for name, source in exported_templates(served).items()}
    architecture = describe_architecture(checkpoint)
    vocabulary = describe_vocabulary(served, [(served.prompt(each.messages).text, each.ids) for each in samples])
    weights = EncodedWeights(checkpoint, architecture)
    keys: dict[str, Value] = {
        "general.name": vocabulary.model_name,
        **_sampling_keys(served, architecture.context_length),
    }
    keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.keys.items()}
    keys |= {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in templates.items()}
    write_file(folder / FILE, architecture, weights, keys)
    markup = Markup.of(served, vocabulary.bos)
    (folder / "Modelfile").write_bytes(modelfile(served, FILE, markup, report).encode())

    report.written.append(_describe_weights(checkpoint, weights))
    report.warnings += [*architecture.warnings, *vocabulary.warnings]
    _check_prompts(served, samples, vocabulary, templates.get("default"), markup, report)
    if checkpoint.config.has_vision_tower:
        report.left_behind.append("The vision tower is not written, so the file takes only text.")
    if served.templates.for_chats and served.templates.for_chats.supports.tools:
        report.left_behind.append("The Modelfile's template has no tools. The one in the GGUF file has, for llama.cpp.")
    if served.params.stop or served.max_new_tokens:
        report.left_behind.append("Only the Modelfile holds stop and max_new_tokens. Send them to llama.cpp yourself.")
    return weights.as_checkpoint()


def _for_server(served: ServedModel, source: str) -> str:
    """Return a template that ignores each of llama-server's own variables which would change the prompt."""

    def rendered(variables: Json) -> str | None:
        try:
            return JinjaRenderer(served.checkpoint.tokenizer, source).render(
                [*map(dict, turns("Hi"))], None, True, variables
            )
        except Exception:  # a template is the model's own code, and the check of the prompts reports a failure
            return None

    names = (name for name, value in _SERVER_VARIABLES.items() if rendered({name: value}) != rendered({}))
    return "".join(f"{{%- set {name} = never_defined %}}\n" for name in names) + source


def _sampling_keys(served: ServedModel, context_length: int) -> dict[str, Value]:
    params = served.params
    values: dict[str, Value] = {"temp": float(params.temperature), "top_k": params.top_k, "top_p": float(params.top_p)}
    values |= {"min_p": float(params.min_p), "penalty_repeat": float(params.repetition_penalty)}
    if params.repetition_penalty != 1:
        values["penalty_last_n"] = context_length
    return {f"general.sampling.{key}": value for key, value in values.items()}


def _describe_weights(checkpoint: Checkpoint, weights: EncodedWeights) -> str:
    counts = Counter(weights.types[source.name] for source in weights.sources if not source.is_exact)
    kinds = " and ".join(f"{count:,} in {kind}" for kind, count in counts.most_common())
    if weights.keeps_integers:
        how = "their integers, with scales rounded to float16" if weights.rounded_scales else "their exact values"
        return f"Of the matrices, {kinds}. Those that were stored as integers keep {how}."
    merged = " The adapter is merged." if checkpoint.adapter else ""
    expanded = " The stored format is expanded." if checkpoint.config.quantization else ""
    return f"The matrices are in {weights.float_type}.{merged}{expanded}"


def _check_prompts(
    served: ServedModel,
    samples: Sequence[Sample],
    vocabulary: GGUFVocabulary,
    source: str | None,
    markup: Markup | None,
    report: ExportReport,
) -> None:
    """Compare the prompts by those programs' rules, without running either."""
    tokenizer = served.checkpoint.tokenizer
    template = sandbox.compile_template(source) if source else None

    def by_file(sample: Sample) -> list[int]:
        if template is None:
            return vocabulary.encode(sample.messages[-1]["content"])
        variables = {
            "bos_token": tokenizer.bos_token or "",
            "eos_token": tokenizer.eos_token or "",
            **_SERVER_VARIABLES,
        }
        text = sandbox.render(template, {"messages": sample.as_json, "add_generation_prompt": True, **variables})
        return vocabulary.encode(text.removeprefix(vocabulary.bos))

    def by_modelfile(sample: Sample) -> list[int]:
        return vocabulary.encode(markup.render(sample.messages) if markup else sample.messages[-1]["content"])

    compare_prompts(served, samples, "By llama.cpp's rules, the GGUF file", by_file, report)
    compare_prompts(served, samples, "By Ollama's rules, the Modelfile", by_modelfile, report)
    if source and "strftime_now" in source:
        report.warnings.append("If the chat template writes today's date, the Modelfile keeps the date of this export.")
