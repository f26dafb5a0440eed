"""Runs the model's own saved processor on images. Its parts for video and sound, and their packages, are not loaded."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import pkgutil
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.tokenizer import processor_templates, staged
from handrail.checkpoint.tower import image_facts, processor_home, processor_options
from handrail.media.files import on_white
from handrail.prompts.images import ImageFormat
from handrail.repo.folder import Folder


@dataclass(frozen=True, slots=True)
class Processed:
    """The processor's result for one image."""

    text: str  # the text that the processor put in place of the image's placeholder
    inputs: Mapping[str, Any]  # the model's inputs for a prompt that holds only this image

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.inputs.values() if isinstance(value, torch.Tensor))


class RecordingTokenizer(transformers.PreTrainedTokenizerFast):  # type: ignore[misc]
    """A copy of the tokenizer that records the text it is given, which is how a processor's expanded text is read.

    It is a copy because processors add tokens to their tokenizer.
    """

    model_input_names = ("input_ids", "attention_mask")

    @classmethod
    def copy_of(cls, tokenizer: Any) -> Any:
        named = {role: str(token) for role, token in tokenizer.special_tokens_map.items() if role.endswith("_token")}
        usual = {role: named.pop(role) for role in cls.SPECIAL_TOKENS_ATTRIBUTES if role in named}
        copy = cls(tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=named, **usual)
        copy.lock, copy.seen = threading.Lock(), threading.local()
        return copy

    def __call__(self, text: Any, **options: Any) -> Any:
        [self.seen.text] = [text] if isinstance(text, str) else text
        with self.lock:
            return super().__call__(text, **options | {"padding": False})


class Processor:
    """Turns an image into the model's inputs. Any thread may call it.

    `places` are the folders that may hold its files, nearest first.
    """

    def __init__(self, places: Sequence[Folder], config: Any, tokenizer: RecordingTokenizer) -> None:
        options, image_options = processor_options(places)
        self.config, self.tokenizer = config, tokenizer
        self.digest = options_digest(options, image_options)
        facts = image_facts(config.model_type)
        image_processor = build_image_processor(config, image_options, facts.image_processor)
        kind, defaults = processor_class(config.model_type), facts.processor_defaults(config)
        self._processor = build_processor(kind, defaults, options, image_processor, tokenizer)
        self.token_id: int = getattr(config, "image_token_id", None) or config.image_token_index
        ends = (getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end"))
        opening, closing = ("" if id is None else tokenizer.convert_ids_to_tokens(id) for id in ends)
        placeholder = str(self._processor.image_token)
        names = (placeholder, opening, closing, tokenizer.convert_ids_to_tokens(self.token_id))
        controls = {name: tokenizer.convert_tokens_to_ids(name) for name in filter(None, names)}
        self.format = ImageFormat(placeholder, opening, closing, controls, saved_templates(places))

    def __call__(self, image: Any) -> Processed:
        """Return the model's inputs for an image."""
        image = as_taken_by(self._processor, image)
        opening = self.format.opening  # by which transformers 4 finds where an image's positions start
        inputs = self._processor(images=[image], text=[opening + self.format.placeholder], return_tensors="pt")
        return Processed(self.tokenizer.seen.text.removeprefix(opening), dict(inputs))


class _ImagesOnly(transformers.ProcessorMixin):  # type: ignore[misc]
    """A base class that skips `ProcessorMixin.__init__`, which would insist on a processor's video and sound parts."""

    def __init__(self, *parts: Any, **named: Any) -> None:
        pass


def options_digest(options: Mapping[str, Any], image_options: Mapping[str, Any]) -> bytes:
    return hashlib.sha256(json.dumps([options, image_options], sort_keys=True).encode()).digest()


def saved_templates(places: Sequence[Folder]) -> tuple[str, ...]:
    """Return the chat templates that the processor may have been saved with, likeliest first."""
    return tuple(processor_templates(places[: places.index(processor_home(places) or places[-1]) + 1]))


def as_taken_by(processor: Any, image: Any) -> Any:
    """Return the image for a processor, which handles transparency as it did in training.

    If the processor is not set to convert images to RGB, the image is put on white.
    """
    return image if getattr(processor.image_processor, "do_convert_rgb", False) else on_white(image)


def build_processor(
    kind: Any, defaults: Mapping[str, Any], saved: Mapping[str, Any], image_processor: Any, tokenizer: Any
) -> Any:
    """Build a processor of the class `kind` from its saved options, without any parts for video and sound."""
    # Some processors read options from their video processor, which is never called. The image processor has the same.
    parts = {"image_processor": image_processor, "video_processor": image_processor, "tokenizer": tokenizer}
    taken = inspect.signature(kind.__init__).parameters
    absent = dict.fromkeys(name for name in taken if name.endswith(("_processor", "feature_extractor")))
    options = {**defaults, **{name: value for name, value in saved.items() if value is not None}} | absent | parts
    # The parts are attributes of the class, as a processor may read them once it has called its base's `__init__`.
    attributes = {name: None for name in absent if not hasattr(kind, name)} | parts
    return type(kind.__name__, (kind, _ImagesOnly), attributes)(
        **{name: options[name] for name in taken if name in options}
    )


def processor_class(family: str) -> Any:
    """Return transformers' processor class for a family, even if torchvision is not installed."""
    facts = image_facts(family)
    module, package = facts.package, f"transformers.models.{facts.package}"
    if facts.imports_torchvision and versions.IS_5 and not importlib.util.find_spec("torchvision"):
        # The processor's module imports one helper from the image processor for torchvision, so it cannot be imported
        # here, and transformers' public name for the class is a placeholder that raises. The image processor for
        # Pillow has the same helper. transformers has no interface to choose it, so it is put under the other's name.
        with_pillow = importlib.import_module(f"{package}.image_processing_pil_{module}")
        sys.modules.setdefault(f"{package}.image_processing_{module}", with_pillow)
    return getattr(importlib.import_module(f"{package}.processing_{module}"), f"{facts.processor}Processor")


def build_image_processor(config: Any, saved: Mapping[str, Any], default: str = "") -> Any:
    """Build the image processor that transformers would choose. Its Auto class may be unusable without torchvision.

    `default` is the class's name without the ending ImageProcessor, for options that name none.
    """
    values = versions.image_options_for_this_version(saved)
    if versions.IS_5 and importlib.util.find_spec("torchvision"):
        with staged({"preprocessor_config.json": json.dumps(values).encode()}) as stage:
            return transformers.AutoImageProcessor.from_pretrained(stage, config=config, trust_remote_code=False)
    named = values.get("image_processor_type") or values.get("feature_extractor_type") or ""
    name = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", named) or default
    packages = {each.name.replace("_", ""): each.name for each in pkgutil.iter_modules(transformers.models.__path__)}
    module = packages.get(name.lower().replace("_", ""), name.lower())
    pil = "_pil" if versions.IS_5 else ""
    found = importlib.import_module(f"transformers.models.{module}.image_processing{pil}_{module}")
    return getattr(found, f"{name}ImageProcessor{'Pil' if pil else ''}").from_dict(values)
