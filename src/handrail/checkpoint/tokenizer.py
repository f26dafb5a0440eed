"""Loads a model's tokenizer and chat template, checks that they fit the model, and finds its end tokens."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from handrail.checkpoint import library, versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.places import own_places
from handrail.checkpoint.plain_tokenizer import plain_tokenizer
from handrail.checkpoint.tokenizer_versions import (
    SETTINGS,
    adds_bos_in_4,
    rules_of_5,
    saved_by_5,
    splitting_of,
    trained_under,
)
from handrail.core.errors import LoadError, OutdatedError, SettingsError
from handrail.core.validation import brief
from handrail.repo.folder import Folder, read_json, read_start, read_text, some

_SPECIAL_TOKENS = "special_tokens_map.json"
_SIDE_FILES = (_SPECIAL_TOKENS, "added_tokens.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json")


def load_tokenizer(folders: Sequence[Folder], config: CheckpointConfig, trusted: bool, notes: list[str]) -> Any:
    """Load the tokenizer from the first of `folders` that has one: the model's own, its parents, then its base's."""
    home = next((folder for folder in folders if has_vocabulary(folder)), None)
    if home is None and any("tekken.json" in folder for folder in folders):
        raise LoadError(
            f"{folders[0]} has only tekken.json, the tokenizer of mistral-common, which vLLM serves. For Handrail, add "
            "tokenizer.json, tokenizer_config.json and the chat template from the base's repo in transformers' format."
        )
    if home is None:
        raise LoadError(
            f"{folders[0]} has no tokenizer (tokenizer.json, tokenizer.model, or vocab.json with merges.txt). "
            "Upload the one that the model was trained with: tokenizer.save_pretrained(folder)."
        )
    if home != folders[0]:
        notes.append(f"The tokenizer comes from {home}.")
    nearer = folders[: folders.index(home) + 1]
    described = next((folder for folder in nearer if SETTINGS in folder), home)
    # A tokenizer.json that training saved under transformers 5 already has that version's rules for splitting text.
    is_saved = home in own_places(folders[0]) and saved_by_5(home.json(SETTINGS))
    as_in_5 = not is_saved and trained_under(folders) == 5
    try:
        tokenizer = _build(home, described, config, trusted, as_in_5, notes)
    except LoadError:
        raise
    except Exception as error:
        if "tokenizer.json" in home:
            home.json("tokenizer.json")  # if the JSON is invalid, this raises an error that names the line
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise OutdatedError(
            f"The tokenizer in {home} cannot be loaded: {cause}. Save it again with "
            "tokenizer.save_pretrained(folder), which writes tokenizer.json and tokenizer_config.json."
        ) from error
    tokenizer.name_or_path = str(home)
    # The template's file is easily left out of an upload. Training starts with the base's template, so that is used.
    source, template = next(((f, found) for f in folders if (found := chat_template_in(f))), (home, None))
    tokenizer.chat_template = template
    if source not in nearer:
        notes.append(f"The chat template comes from {source}.")
    return tokenizer


def has_vocabulary(folder: Folder) -> bool:
    return any(name in folder for name in _VOCABULARIES) or any(name.endswith(".tiktoken") for name in folder.files)


def _build(
    home: Folder, described: Folder, config: CheckpointConfig, trusted: bool, as_in_5: bool, notes: list[str]
) -> Any:
    """Build the tokenizer from the vocabulary in `home` and the settings in `described`.

    transformers reads only clean files in its own version's format, so it is given corrected copies. `as_in_5` asks for
    text to be split by the rules of transformers 5.
    """
    saved = described.json(SETTINGS)
    values = versions.tokenizer_config_for_this_version(saved)
    for name in ("chat_template", "model_max_length"):  # that length is often the one trained on, not a limit
        values.pop(name, None)
    own_code = trusted and bool(values.get("auto_map"))
    parsed = {name: described.json(name) for name in _SIDE_FILES if name in described}
    if _SPECIAL_TOKENS in parsed:
        parsed[_SPECIAL_TOKENS] = versions.special_tokens_for_this_version(parsed[_SPECIAL_TOKENS])
    if "tokenizer.json" in home and not own_code:
        # A family's own class would split text by the rules of the installed version, and not of the one that trained.
        for name in ("auto_map", "tokenizer_file", "add_bos_token", "add_eos_token"):
            values.pop(name, None)
        parsed[SETTINGS] = values | {"tokenizer_class": "PreTrainedTokenizerFast"}
        return _from_pipeline(parsed, home.file("tokenizer.json"), saved, config, as_in_5, notes)
    if values.get("auto_map") and not trusted:
        raise LoadError(
            f"{described}/{SETTINGS} needs the repo's own Python code. Read that code, and if you trust it, set "
            "trust_remote_code where the model runs (HANDRAIL_TRUST_REMOTE_CODE=true)."
        )
    files = _encoded(parsed | {SETTINGS: values})
    wanted = (*_VOCABULARIES, "merges.txt", ".tiktoken", *((".py", ".txt", ".model") if own_code else ()))
    for file in home.fetch(*(name for name in home.files if name.endswith(wanted))):
        files[file.name] = read_text(file).encode() if file.suffix in (".json", ".txt") else read_start(file)
    with staged(files) as stage:
        return library.auto_tokenizer(stage, config.for_transformers(), own_code)


def _encoded(parsed: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: json.dumps(values).encode() for name, values in parsed.items()}


@contextmanager
def staged(files: Mapping[str, bytes]) -> Iterator[Path]:
    """Write `files` into a temporary folder, and yield its path."""
    with ExitStack() as stack:
        try:
            stage = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="handrail-")))
            for name, data in files.items():
                (stage / name).write_bytes(data)
        except OSError as error:
            raise LoadError(
                f"The model cannot be loaded: temporary files cannot be written to {tempfile.tempdir or 'any disk'} "
                f"({error.strerror}). Free some disk space, or set TMPDIR to a writable folder with room."
            ) from error
        yield stage


def _from_pipeline(
    parsed: Mapping[str, Any],
    file: Path,
    saved: dict[str, Any],
    config: CheckpointConfig,
    as_in_5: bool,
    notes: list[str],
) -> Any:
    """Build a tokenizer that runs the tokenizer.json at `file`. `parsed` has the JSON files beside it, by name."""

    def load(pipeline: str) -> Any:
        if (plain := plain_tokenizer(pipeline, parsed)) is not None:
            return plain
        with staged(_encoded(parsed) | {"tokenizer.json": pipeline.encode()}) as stage:
            return library.fast_tokenizer(stage)

    try:
        tokenizer = load(read_text(file))
    except LoadError:
        raise
    except Exception:
        # Our JSON parser is more lenient. It is tried second, because parsing megabytes twice would slow every start.
        tokenizer = load(json.dumps(read_json(file)))
    adds_bos = adds_bos_in_4(saved)
    if as_in_5:
        splitting, adds_bos = rules_of_5(tokenizer.backend_tokenizer, saved, config.model_type)
        if splitting != splitting_of(tokenizer.backend_tokenizer):
            tokenizer = load(json.dumps(splitting.written_into(read_json(file))))
            notes.append(
                "Text is split as in transformers 5, which trained the model by the look of its files. If version 4 "
                "did, put the tokenizer beside the model with that version's tokenizer.save_pretrained(folder)."
            )
    # Trainers save truncation and padding switched on, which would cut or pad a prompt.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    for role in ("bos_token", "eos_token"):
        # Old repos, such as GPT-2's, leave these to the family's class. config.json has the same ids.
        if role in saved or getattr(tokenizer, role) is not None:
            continue
        if (number := config.token_id(f"{role}_id")) in range(len(tokenizer)):
            tokenizer.add_special_tokens({role: tokenizer.convert_ids_to_tokens(number)})
    if adds_bos is not None:
        _set_bos(tokenizer, adds_bos)
    return tokenizer


def _set_bos(tokenizer: Any, wanted: bool) -> None:
    """Make the tokenizer start each text with its BOS token, or stop it from doing so."""
    from tokenizers.processors import TemplateProcessing

    bos = tokenizer.bos_token_id
    if bos is not None and (tokenizer.encode("a")[:1] == [bos]) != wanted:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="bos $A" if wanted else "$A",
            special_tokens=[{"id": "bos", "ids": [bos], "tokens": [tokenizer.bos_token]}],
        )


def splits_alike(one: Any, other: Any) -> bool:
    """Return whether two tokenizers with the same vocabulary give the same ids for every text."""
    backends = [getattr(tokenizer, "backend_tokenizer", None) for tokenizer in (one, other)]
    same_rules = None in backends or splitting_of(backends[0]) == splitting_of(backends[1])
    return same_rules and one.encode("a")[:1] == other.encode("a")[:1]


def template_source(folders: Sequence[Folder]) -> str | None:
    """Return the path of the file that `load_tokenizer` takes the chat template from, or None."""
    if (folder := next(filter(chat_template_in, folders), None)) is None:
        return None
    if "chat_template.jinja" in folder and read_text(folder.file("chat_template.jinja")).strip():
        return f"{folder}/chat_template.jinja"
    holding = (name for name in (SETTINGS, "chat_template.json") if folder.json(name).get("chat_template"))
    return f"{folder}/{next(holding, 'additional_chat_templates')}"


def processor_templates(folders: Sequence[Folder]) -> Iterator[str]:
    """Yield the default chat templates in `folders`, in the order in which a processor would prefer them.

    Unlike a tokenizer, a processor prefers chat_template.json to tokenizer_config.json.
    """
    for folder in folders:
        own = None if "chat_template.jinja" in folder else folder.json("chat_template.json").get("chat_template")
        for found in (own, chat_template_in(folder)):
            if template := _named(found, f"{folder}/chat_template.json").get("default"):
                yield template


def chat_template_in(folder: Folder) -> str | dict[str, str] | None:
    """Return a folder's chat template, or its templates by name if it has several, or None.

    As in transformers, a .jinja file is preferred to the template in tokenizer_config.json.
    """
    extra = folder / "additional_chat_templates"
    named = {
        name.removesuffix(".jinja"): read_text(extra.file(name)) for name in extra.files if name.endswith(".jinja")
    }
    if "chat_template.jinja" in folder:
        named["default"] = read_text(folder.file("chat_template.jinja"))
    for name in (SETTINGS, "chat_template.json"):
        if not named.get("default", "").strip():
            named.pop("default", None)
            named = _named(folder.json(name).get("chat_template"), f"{folder}/{name}") | named
    named = {name: text for name, text in named.items() if text.strip()}
    if not named and "chat_template.jinja" in folder:
        raise LoadError(f"{folder}/chat_template.jinja is empty. Upload it again, or delete it.")
    return named["default"] if named.keys() == {"default"} else named or None


def _named(value: Any, file: str) -> dict[str, str]:
    """Return the templates in a `chat_template` value by name. A plain string gets the name "default"."""
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = {each.get("name"): each.get("template") for each in value}
    named = value if isinstance(value, dict) else {"default": value or ""}
    if not all(isinstance(text, str) for pair in named.items() for text in pair):
        raise LoadError(f"chat_template in {file} must be a string, or a list of objects with a name and a template.")
    return named


def check_vocabulary(tokenizer: Any, rows: int, notes: list[str]) -> None:
    """Raise LoadError if a prompt could hold a token beyond the model's `rows` embeddings.

    Other added tokens without an embedding, such as a pad token, are common and harmless, and only get a note.
    """
    beyond = [str(token) for number, token in tokenizer.added_tokens_decoder.items() if number >= rows]
    templates = str(tokenizer.chat_template or "")
    needed = [token for token in beyond if token in templates or token in (tokenizer.bos_token, tokenizer.eos_token)]
    if tokenizer.vocab_size - len(beyond) > rows:
        raise LoadError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has embeddings "
            f"for {rows:,}. Upload the tokenizer that the model was trained with."
        )
    if needed:
        raise LoadError(
            f"The tokenizer of {tokenizer.name_or_path} adds {some(needed)}, for which the model has no embeddings. "
            "Save the model after resize_token_embeddings: for an adapter, with save_embedding_layers=True."
        )
    if beyond:
        notes.append(f"The model has no embeddings for the added tokens {some(beyond)}.")
    if len(tokenizer) < rows * 0.9:  # padding for speed adds a few per cent at most
        notes.append(
            f"The tokenizer has only {len(tokenizer):,} tokens for {rows:,} embeddings. Check that it is this model's."
        )


def eos_token_ids(
    tokenizer: Any, config: CheckpointConfig, generation: Mapping[str, Any], added: Sequence[int] = ()
) -> frozenset[int]:
    """Return the end tokens that the tokenizer, config.json and generation_config.json name, and those in `added`.

    `added` is the setting `eos_token_id`. An id that the model lacks is an error there, and is left out elsewhere.
    """
    rows = config.vocab_size
    if beyond := [token for token in added if token >= rows]:
        raise SettingsError(f"Setting eos_token_id has {beyond[0]}, and the model's ids end at {rows - 1}. Correct it.")
    sources = {
        "the tokenizer": [tokenizer.eos_token_id],
        "config.json": list(config.saved_eos_tokens),
        "generation_config.json": [generation.get("eos_token_id")],
    }
    found = {
        _token_id(each, tokenizer, source)
        for source, values in sources.items()
        for value in values
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None
    }
    return frozenset(token for token in (*found, *added) if 0 <= token < rows)


def _token_id(value: Any, tokenizer: Any, source: str) -> int:
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, str) and value in tokenizer.get_added_vocab():
        return int(tokenizer.convert_tokens_to_ids(value))
    raise LoadError(f"{source} has a bad value: eos_token_id holds {brief(value)}, which is no token's id. Correct it.")
