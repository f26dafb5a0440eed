"""Runs a model's own saved processor on a whole prompt with its images, whatever the family."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import PIL.Image
import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.library import repo_class
from handrail.checkpoint.tower import PROCESSOR_FILES, processor_options
from handrail.core import faults
from handrail.core.errors import LoadError
from handrail.media.processor import (
    RecordingTokenizer,
    as_taken_by,
    build_image_processor,
    build_processor,
    options_digest,
    saved_templates,
)
from handrail.prompts.images import Encode, ImageFormat, at_placeholders
from handrail.repo.folder import Folder

_IMAGE_TOKEN_OPTION = re.compile(r"(image|video|vision|audio|img)\w*_(id|index)")


class DelegatingTokenizer(RecordingTokenizer):
    """The tokenizer that a processor is given. Within a call of the processor, the prompter tokenises in its place.

    So a caller's text is kept from becoming control tokens, and the processor sees the ids that the model will get.
    """

    add_bos_token = True  # a processor that writes the BOS itself sets this to False

    def __call__(self, text: Any, **options: Any) -> Any:
        rows = [self.encode(each, **options) for each in ([text] if isinstance(text, str) else text)]
        values = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        if options.get("return_token_type_ids"):
            values["token_type_ids"] = [[0] * len(row) for row in rows]
        if isinstance(text, str) and not options.get("return_tensors"):
            return transformers.BatchEncoding({name: row for name, [row] in values.items()})
        return transformers.BatchEncoding(values, tensor_type=options.get("return_tensors"))

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        if encode := getattr(self.seen, "encode", None):
            return list(encode(text, add_special_tokens and self.add_bos_token))
        return list(self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


class PromptProcessor:
    """Turns a prompt and its images into the arguments of the model's `generate`. Any thread may call it.

    `places` are the folders that may hold its files, nearest first.
    """

    def __init__(self, places: Sequence[Folder], config: Any, tokenizer: DelegatingTokenizer, trusted: bool) -> None:
        options, image_options = processor_options(places)
        self.digest, self._tokenizer = options_digest(options, image_options), tokenizer
        if kind := _own_class(places, "AutoImageProcessor", trusted):
            image_processor = kind.from_dict(image_options)
        else:
            image_processor = _image_processor(config, image_options)
        kind = _own_class(places, "AutoProcessor", trusted) or _processor_class(places, config)
        self._processor = build_processor(kind, {}, options, image_processor, tokenizer)
        placeholder = self._placeholder(config)
        sample = PIL.Image.new("RGB", (224, 224), "white")
        own_ids = self._ids_without_text(sample)
        self._writes_prompt = bool(own_ids)
        opening, closing = (self._end_token(config, end) for end in ("start", "end"))
        ids = self._run(opening + placeholder + closing, [sample])["input_ids"][0].tolist()
        if opening and ids.count(tokenizer.convert_tokens_to_ids(opening)) > 1:  # the processor writes them itself
            opening = closing = ""
        own, bare = (tokenizer.backend_tokenizer.decode(each, skip_special_tokens=False) for each in (own_ids, ids))
        own = own.removeprefix(tokenizer.bos_token or "")  # the prompter decides on the BOS
        own_prompt = _with_one(placeholder, own) if _words(own) - _words(bare) else ""
        # Such a processor may expand the placeholder only in its own prompt, and take any other text as it is.
        self._leaves_placeholders = bool(own_prompt) and bare.count(placeholder) == 1 < own.count(placeholder)
        controls = self._controls(config, placeholder, [*ids, *own_ids] if own_prompt else ids)
        self.format = ImageFormat(placeholder, opening, closing, controls, saved_templates(places), own_prompt)

    def __call__(self, text: str, images: Sequence[Any], encode: Encode) -> dict[str, Any]:
        """Return the processor's outputs. If the prompt is one image alone, a processor may write its own."""
        format, seen = self.format, self._tokenizer.seen
        is_alone = text == format.opening + format.placeholder + format.closing
        if self._leaves_placeholders and not is_alone:
            text = self._expanded(text, images)
        seen.encode = encode
        try:
            return self._run(None if is_alone and self._writes_prompt else text, images)
        finally:
            seen.encode = None

    def _run(self, text: str | None, images: Sequence[Any]) -> dict[str, Any]:
        taken = [as_taken_by(self._processor, image) for image in images]
        outputs = dict(self._processor(images=taken, text=text and [text], return_tensors="pt"))
        outputs.pop("labels", None)  # for training
        return outputs

    def _ids_without_text(self, image: Any) -> list[int]:
        """Return the prompt that the processor writes for an image without text. Many write none, or refuse."""
        try:
            return list(self._run(None, [image])["input_ids"][0].tolist())
        except Exception:
            return []

    def _expanded(self, text: str, images: Sequence[Any]) -> str:
        """Return the text with each placeholder repeated as often as in the processor's own prompt for that image."""
        placeholder = self.format.placeholder
        token = self.format.controls[placeholder]
        runs = [placeholder * self._run(None, [image])["input_ids"][0].tolist().count(token) for image in images]
        return at_placeholders(text, self.format, runs)

    def _placeholder(self, config: Any) -> str:
        """Return the text that marks an image's place in a prompt. Older processors leave it to the config."""
        names = [getattr(self._processor, name, None) for name in ("image_placeholder_token", "image_token")]
        if name := next(filter(None, names), None) or self._token(config, "image_token_id", "image_token_index"):
            return str(name)
        raise LoadError(f"{type(self._processor).__name__} has no image_token to mark an image's place with.")

    def _end_token(self, config: Any, end: str) -> str:
        """Return the token for the start or the end of an image, or an empty string."""
        named = self._token(config, f"vision_{end}_token_id", f"image_{end}_token_id")
        return named or str(getattr(self._processor, f"image_{end}_token", None) or "")

    def _token(self, config: Any, *options: str) -> str:
        """Return the token whose id is in the first of these options that the config has, or an empty string."""
        ids = (getattr(config, option, None) for option in options)
        token = next((self._tokenizer.backend_tokenizer.id_to_token(id) for id in ids if id is not None), None)
        return token or ""

    def _controls(self, config: Any, placeholder: str, written: Sequence[int]) -> dict[str, int]:
        """Return the placeholder, and each added token that the processor or the config names, or that is `written`.

        A placeholder that is no token gets the id -1.
        """
        names = {str(value) for name, value in vars(self._processor).items() if name.endswith(("_token", "_tag"))}
        ids = [value for name, value in config.to_dict().items() if _IMAGE_TOKEN_OPTION.fullmatch(name)]
        added = self._tokenizer.get_added_vocab()
        controls = {name: id for name, id in added.items() if name in names or id in ids or id in written}
        # A processor may also write line breaks or plain words, which some tokenizers have as added tokens.
        marks = {name: id for name, id in controls.items() if re.search(r"[<\[]", name)}
        return marks | {placeholder: added.get(placeholder, -1)}


def _words(text: str) -> set[str]:
    """Return the words of a prompt, apart from tags such as <s> and [IMG]."""
    return set(re.findall(r"\w+", re.sub(r"<[^<>\s]+>|\[[^\[\]\s]+\]", " ", text)))


def _with_one(placeholder: str, text: str) -> str:
    """Return the text with each run of the placeholder cut to one."""
    return re.sub(f"(?:{re.escape(placeholder)})+", lambda _: placeholder, text)


def _own_class(places: Sequence[Folder], auto_class: str, trusted: bool) -> Any:
    """Return the class of the repo's own code that an Auto class would load, or None."""
    for folder in places if trusted else ():
        for saved in map(folder.json, PROCESSOR_FILES):
            for values in (saved, saved.get("image_processor") or {}):
                if reference := (values.get("auto_map") or {}).get(auto_class):
                    folder.fetch(*(name for name in folder.files if name.endswith(".py")))
                    return repo_class(reference, folder.path)
    return None


def _processor_class(places: Sequence[Folder], config: Any) -> Any:
    """Return the class of transformers that the saved files name, or else the family's."""
    files = (*PROCESSOR_FILES, "tokenizer_config.json")
    saved = (folder.json(file).get("processor_class") for folder in places for file in files)
    usual = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES.get(config.model_type)
    name = next(filter(None, saved), usual)
    if not (str(name).endswith("Processor") and hasattr(transformers, name)):
        raise LoadError(
            f"transformers {versions.VERSION} has no {name or f'processor for {config.model_type}'}. If that is the "
            "repo's own code, set trust_remote_code."
        )
    return getattr(transformers, name)


def _image_processor(config: Any, saved: dict[str, Any]) -> Any:
    try:
        return build_image_processor(config, saved)
    except (ImportError, AttributeError) as error:
        if importlib.util.find_spec("torchvision"):
            raise
        raise LoadError(
            f"transformers has no {saved.get('image_processor_type', 'image processor')} that works without "
            f"torchvision ({faults.describe(error)}). Install the release of torchvision that matches torch."
        ) from error
