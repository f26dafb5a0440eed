"""The settings, by group: their names, types, defaults and descriptions."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    create_model,
    field_validator,
)

from handrail.core.errors import suggest
from handrail.core.prompt_template import field_names
from handrail.core.sampling import SamplingParams
from handrail.core.validation import Integer, Labels, Number, Positive, Strings, TokenIdList, brief, first_problem

ENV_PREFIX = "HANDRAIL_"

# Annotates a setting that grants trust, or holds a key or an address: a repo's own file may not set it.
OPERATOR_ONLY = "operator only"


class Group(BaseModel):
    """A group's docstring is its title. A field's description is its help text and its row in docs/settings.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # only `Settings` ever validates


# The sampling params that are also settings. As settings they are optional, so that unset differs from the default.
SAMPLING_SETTINGS = {name: field for name, field in SamplingParams.model_fields.items() if field.description}

if TYPE_CHECKING:
    _OptionalParams = Group
else:
    _OptionalParams = create_model(
        "OptionalParams",
        __base__=Group,
        **{
            name: (Annotated[field.annotation | None, *field.metadata, Field(description=field.description)], None)
            for name, field in SAMPLING_SETTINGS.items()
        },
    )


class GenerationSettings(_OptionalParams):
    """Generation"""

    grammar: dict[str, Any] | None = Field(
        None, description='What a reply must match, as in `{"type": "regex", "value": "[0-9]+"}`.'
    )
    candidate_labels: Labels = Field((), description="The reply is the likeliest of these, and each gets a score.")
    eos_token_id: TokenIdList = Field((), description="Ids of tokens that end a reply, beside the model's own.")
    return_full_text: bool | None = Field(
        None, description="Put the prompt before the reply, on the handler's and TGI's routes."
    )

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling settings that are set, by name. They fill in the params that a request leaves out."""
        return {name: value for name in SAMPLING_SETTINGS if (value := getattr(self, name)) is not None}


class PromptSettings(Group):
    """Prompts"""

    prompt_format: Literal["auto", "chat", "raw"] = Field(
        "auto",
        description="Says whether a string becomes a user's turn in the chat template. With `auto` it does, unless it"
        " is formatted already.",
    )
    system_prompt: str | None = Field(
        None, description="The system prompt for every request that brings none of its own."
    )
    prompt_template: str | None = Field(
        None,
        description="A text format to use in place of the model's chat template. `{input}` stands for the caller's "
        "text, and `{name}` for a field.",
    )
    wrap_chats: bool = Field(
        True, description="`prompt_template` also wraps a chat's user turns, and not only strings."
    )
    chat_template: str | None = Field(
        None, description="Jinja text, in place of the model's own chat template. The flag also takes a file."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description='Variables for the chat template, as in `{"enable_thinking": false}`.'
    )
    prompt_markers: Strings = Field(
        (), description="A string that holds one of these, in any case, is formatted already."
    )
    bos_tokens: Integer | None = Field(
        None,
        ge=0,
        le=2,
        description="How many beginning-of-sequence tokens start a prompt. 0 turns that token off. By default the "
        "template and the tokenizer decide, and there is at most one.",
    )
    reveal_prompt: bool = Field(
        False, description="Let callers read back what the settings and `preprocess` add to their prompts."
    )
    max_input_tokens: Positive | None = Field(
        None, description="The most tokens that a prompt may have. The default is one less than the model's context."
    )
    overflow: Literal["refuse", "truncate"] = Field("refuse", description="What happens to a prompt that is too long.")

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place_for_the_input(cls, template: str | None) -> str | None:
        if template is not None and not field_names(template):
            raise ValueError("should hold {input}, where the caller's text goes, or fields such as {question}")
        return template

    @field_validator("chat_template")
    @classmethod
    def _is_jinja(cls, template: str | None) -> str | None:
        if template is not None and "{{" not in template and "{%" not in template:
            raise ValueError("should be a Jinja template's own text. Save a file in the repo as chat_template.jinja")
        return template

    @field_validator("prompt_markers")
    @classmethod
    def _no_empty_marker(cls, markers: tuple[str, ...]) -> tuple[str, ...]:
        if "" in markers:
            raise ValueError("should not hold an empty string, which every prompt would match")
        return markers


class LoadingSettings(Group):
    """Loading"""

    subfolder: str | None = Field(
        None,
        description="The folder inside the repo that holds the model, such as `checkpoint-500`. By default Handrail "
        "searches for it.",
    )
    base_model: str | None = Field(
        None,
        description="The base for an adapter, as a folder or a Hub id. The default is the one that the adapter names.",
    )
    use_adapter: bool | None = Field(
        None,
        description="If a folder has both full weights and an adapter, true serves the adapter on its base, and false"
        " serves the weights.",
    )
    adapters: dict[str, str] = Field(
        {}, description='Adapters that a request may choose, by name: `{"acme": "FOLDER or HUB/ID"}`.'
    )
    max_adapter_bytes: Positive | None = Field(
        None,
        description="The most memory that all named adapters may take. The default is explained in docs/adapters.md.",
    )
    served_name: str | None = Field(None, min_length=1, description="The model's name in replies, logs and metrics.")
    images: bool = Field(True, description="Load the vision tower of a model that has one, and take images.")
    trust_remote_code: Annotated[bool, OPERATOR_ONLY] = Field(False, description="Run the repo's own Python code.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The number type that the model computes in."
    )
    quantize: Literal["auto", "none", "int8", "int4"] = Field(
        "auto", description="Rounds the weights to fewer bits as they load, which saves memory and can change answers."
    )
    fallback: bool | None = Field(
        None,
        description="Says what Handrail may fall back on if the model does not fit or run. By default that is 8 bits,"
        " the CPU or `sequential`. True also allows 4 bits, and false allows none of them.",
    )

    @field_validator("adapters", mode="before")
    @classmethod
    def _names_and_paths(cls, given: Any) -> Any:
        texts = given if isinstance(given, list) else [given]  # NAME=PATH, as in vLLM's --lora-modules
        if all(isinstance(text, str) for text in texts):
            pairs = [pair.partition("=") for text in texts for pair in text.split(",")]
            given = {name.strip(): path.strip() for name, _, path in pairs}
            if len(given) < len(pairs):
                raise ValueError("should have each name only once")
        if not isinstance(given, Mapping) or not all(given.values()):
            raise ValueError('should give a folder or a Hub id for each name, as in acme=./acme or {"acme": "./acme"}')
        return {check_adapter_name(name): str(path) if isinstance(path, Path) else path for name, path in given.items()}


def check_adapter_name(name: object) -> str:
    """Return an adapter's name, or raise ValueError if it is unsafe in URLs, logs, metrics or a bundle's paths."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)?", name) or len(name) > 128:
        raise ValueError(f"has {brief(name)} for a name, which should be up to 128 letters, digits and . _ - : @ + /")
    return name


class EngineSettings(Group):
    """Engine"""

    runner: Literal["auto", "fused", "packed", "sequential"] = Field(
        "auto", description="The code that executes the model."
    )
    threads: Positive | None = Field(
        None,
        description="The number of CPU threads. By default Handrail picks one from the cores and the model's size.",
    )
    disk_cache_bytes: Annotated[Integer, Field(ge=0)] = Field(
        20 * 10**9,
        description="The most disk space for the packed weights and compiled kernels that make `fused` start sooner. "
        "0 turns that cache off.",
    )
    compile: bool = Field(False, description="Add `torch.compile` to the `packed` runner's decoding step.")
    max_batch_size: Positive = Field(64, description="The most replies that are generated at once.")
    max_queue: Positive = Field(
        1024, description="The most replies that may wait for their turn. Further requests are refused as overload."
    )
    cache_tokens: Positive | None = Field(
        None, description="The number of tokens that the KV cache holds. The default follows from the free memory."
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "int8"] = Field(
        "auto",
        description="The number type of the KV cache on `fused`. By default it follows `quantize`.",
    )
    prefix_cache: bool = Field(True, description="Compute a shared start of prompts once.")
    prefix_cache_tokens: Positive | None = Field(
        None,
        description="The most tokens that are kept from finished requests. The default is 8,192 on a CPU, and the "
        "whole cache on a GPU.",
    )
    speculation: bool = Field(
        True, description="Guess the next tokens, and check several in one step. This changes no answer."
    )
    learn_drafts: bool = Field(
        False,
        description="Also guess from the same caller's earlier replies, pieces of which are then kept in memory. "
        "`batch`, `eval` and `map` always do so with their own rows.",
    )
    draft_model: str | None = Field(
        None,
        description="A model that guesses the next tokens, to speed up replies. Give a smaller one with the same "
        "vocabulary, or `self` for a 4-bit copy.",
    )


_FIXABLE = (
    *("system_prompt", "prompt_template", "prompt_format", "chat_template_kwargs"),
    *("grammar", "candidate_labels", "tools"),
    *(name for name in SamplingParams.model_fields if name not in ("seed", "return_full_text")),
)


class LimitSettings(Group):
    """Limits on one call"""

    fixed: Strings = Field(
        (), description='Settings that callers may not change, as in `["system_prompt", "candidate_labels"]`.'
    )
    max_inputs: Positive = Field(256, description="Most replies that one call may ask for.")
    max_best_of: Positive = Field(8, description="Highest `best_of`.")
    max_stop_sequences: Positive = Field(32, description="Most stop strings, each of up to 256 characters.")
    max_top_tokens: Positive = Field(
        1_000_000, description="Most `top_logprobs` or `top_n_tokens` entries, summed over a call's replies."
    )
    max_images: Positive = Field(16, description="Most images in one prompt.")
    max_image_bytes: Positive = Field(20_000_000, description="Largest image file.")
    max_image_pixels: Positive = Field(64_000_000, description="Most pixels in one image.")
    image_hosts: Annotated[Strings, OPERATOR_ONLY] = Field(
        (), description="Hosts from which an image's `http` or `https` address is fetched. Unset: none."
    )

    @field_validator("fixed")
    @classmethod
    def _names_that_a_request_can_change(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name for text in given for name in text.replace(",", " ").split())
        if unknown := next((name for name in names if name not in _FIXABLE), None):
            hint = suggest(unknown, _FIXABLE).rstrip("?") or f" It takes {', '.join(_FIXABLE)}"
            raise ValueError(f"names {brief(unknown)}, which cannot be fixed.{hint}")
        return names

    @field_validator("image_hosts")
    @classmethod
    def _bare_hosts(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        hosts = tuple(host for text in given for host in text.replace(",", " ").split())
        if any("/" in host or "*" in host for host in hosts):
            raise ValueError("should be whole names of hosts, such as cdn.example, with no scheme, path or *")
        return hosts


REPLY_KEYS = ("generated_text", "finish_reason", "generated_tokens", "input_length", "output_length", "labels")
_NUMBERS = tuple(name for name, field in SAMPLING_SETTINGS.items() if type(field.default) in (int, float))


class HandlerSettings(Group):
    """Handler"""

    extend_host: bool = Field(False, description="Add Handrail's routes to the host's app that loads `handler.py`.")
    reply_format: Literal["objects", "object", "string", "json"] = Field(
        "objects",
        description="The shape of the reply to one input: a list of one object, that object, its text, or its text "
        "parsed as JSON.",
    )
    reply_keys: tuple[str, ...] | dict[str, str] = Field(
        (),
        description="The keys to keep in a reply, which always keeps `details`. A table also renames them, as in "
        '`{"generated_text": "answer"}`.',
    )
    strip_reply: bool = Field(True, description="Drop the whitespace around the handler's `generated_text`.")
    error_format: Literal["raise", "error", "error_and_text", "text"] = Field(
        "raise",
        description="Says whether the handler raises an error or returns it. It can return it under `error`, under "
        "`error` beside an empty text, or as the text.",
    )
    ignore_unknown_parameters: bool = Field(
        False, description="The handler passes over parameters that it does not know or support."
    )
    clamp: dict[str, tuple[Number, Number]] = Field(
        {}, description='Moves a parameter into a range, as in `{"max_new_tokens": [1, 1024]}`.'
    )

    @property
    def reply_names(self) -> dict[str, str]:
        """A map from each key that the handler's reply keeps to the name that the key gets in the reply."""
        if self.reply_keys and isinstance(self.reply_keys, dict):
            return self.reply_keys
        return {key: key for key in self.reply_keys or REPLY_KEYS}

    def clamped(self, name: str, value: Any) -> Any:
        """Return `value` moved into the range that `clamp` sets for the param `name`.

        A value that is not a number is returned unchanged, for validation to refuse.
        """
        if name not in self.clamp or isinstance(value, bool):
            return value
        low, high = self.clamp[name]
        try:
            number = float(value) if isinstance(value, str) else value
            return low if number < low else high if number > high else value
        except (TypeError, ValueError):
            return value

    @field_validator("reply_keys", mode="before")
    @classmethod
    def _keys_of_a_reply(cls, given: Any) -> Any:
        keys = [given] if isinstance(given, str) else given
        if not isinstance(keys, Collection) or any(key not in REPLY_KEYS for key in keys):
            raise ValueError(f"should be a list or a table with some of the keys {', '.join(REPLY_KEYS)}")
        if keys and "generated_text" not in keys and "labels" not in keys:
            raise ValueError("should include generated_text or labels")
        names = list(keys.values()) if isinstance(keys, Mapping) else []
        if any(
            not isinstance(name, str) or name in ("", "details", "error") or names.count(name) > 1 for name in names
        ):
            raise ValueError("should give each key a name of its own, and neither details nor error")
        return keys

    @field_validator("clamp")
    @classmethod
    def _ranges_of_valid_values(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        return {name: _range(name, *ends) for name, ends in ranges.items()}


def _range(name: str, low: float, high: float) -> tuple[float, float]:
    """Validate one range of `clamp`, and return its ends in the param's type, so that a count stays an integer."""
    if name not in _NUMBERS:
        raise ValueError(f"names {brief(name)}, which is none of {', '.join(_NUMBERS)}")
    if low > high:
        raise ValueError(f"should give the lowest {name} first")
    try:
        ends = [getattr(GenerationSettings.model_validate({name: end}), name) for end in (low, high)]
    except ValidationError as error:
        raise ValueError(f"has a range for {name}, which {first_problem(error)[1].partition(';')[0]}") from None
    return ends[0], ends[1]


class ServerSettings(Group):
    """Server"""

    host: Annotated[str, OPERATOR_ONLY] = Field(
        "127.0.0.1", min_length=1, description="The address to listen on. `0.0.0.0` lets other machines in."
    )
    port: Annotated[Integer | None, OPERATOR_ONLY] = Field(
        None,
        ge=0,
        le=65535,
        description="The port to listen on, or 0 for any free one. The default is the hosting platform's port, or "
        "8080.",
    )
    api_key: Annotated[tuple[Annotated[SecretStr, Field(min_length=1)], ...] | None, OPERATOR_ONLY] = Field(
        None,
        min_length=1,
        description="The key that callers must send on every route but the health checks. Separate several keys with "
        "commas.",
    )
    require_key: Annotated[bool, OPERATOR_ONLY] = Field(
        False,
        description="Refuse to serve without `api_key`, except on SageMaker and Vertex AI. The Docker images set this.",
    )
    admin_key: Annotated[SecretStr | None, OPERATOR_ONLY] = Field(
        None,
        min_length=1,
        description="Turns on the routes that change adapters and versions, which take only this key.",
    )
    adapter_sources: Annotated[Strings, OPERATOR_ONLY] = Field(
        (),
        description="Where those routes may load from: folders by their absolute paths, and Hub owners by name. The "
        "default is the working directory, and the served model's parent folder or its owner.",
    )
    versions_file: Annotated[str | None, OPERATOR_ONLY] = Field(
        None, min_length=1, description="A file that keeps what those routes change, so that it survives a restart."
    )
    capture_dir: Annotated[str | None, OPERATOR_ONLY] = Field(
        None, min_length=1, description="A folder in which to record requests, replies and feedback. Unset: none are."
    )
    capture_rate: Annotated[Number, OPERATOR_ONLY] = Field(
        1, ge=0, le=1, description="The part of the requests that is recorded, from 0 to 1."
    )
    capture_max_bytes: Annotated[Integer, OPERATOR_ONLY] = Field(
        10**9, ge=10**6, description="The most that the recorded files may take. Beyond it, the oldest are deleted."
    )
    cors_origins: Annotated[Strings, OPERATOR_ONLY] = Field(
        (), description="Sites whose pages may call the server, such as `https://app.example`. `*`: any."
    )
    log_format: Annotated[Literal["text", "json"], OPERATOR_ONLY] = Field(
        "text", description="The format of the server's log. `json` writes each line as one object."
    )
    tgi_compat: bool = Field(False, description="`POST /` takes raw prompts and answers as TGI does.")
    max_body_bytes: Positive = Field(4_000_000, description="Largest request body.")
    request_timeout: Number = Field(600, gt=0, description="Seconds that a request may take in all.")
    client_timeout: Number = Field(
        30,
        gt=0,
        description="Seconds that a caller may take over its headers, or stall in its body or its reply.",
    )
    drain_timeout: Number = Field(25, ge=0, description="Seconds that running requests get to finish after a signal.")

    @field_validator("api_key", mode="before")
    @classmethod
    def _one_key_or_several(cls, given: Any) -> Any:
        """Split a string of keys at its commas. A list's items are not split, so a key in a list may hold a comma."""
        text = given.get_secret_value() if isinstance(given, SecretStr) else given
        return [key.strip() for key in text.split(",")] if isinstance(text, str) else given

    @field_validator("adapter_sources")
    @classmethod
    def _folders_or_owners(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        sources = tuple(source.strip() for text in given for source in text.split(","))
        if not all(Path(source).is_absolute() or re.fullmatch(r"\w[\w.-]*", source) for source in sources):
            raise ValueError("should be absolute paths of folders, or Hub owners such as acme")
        return sources

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        """Return the origins spelt as browsers send them: in lower case, without a final slash or a default port.

        Origins are compared as strings, so any other spelling would never match.
        """
        origins = [origin.lower().removesuffix("/") for text in given for origin in text.replace(",", " ").split()]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+", origin) for origin in origins):
            raise ValueError("should be * or origins such as https://app.example, with a scheme and without a path")
        return tuple(re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins)


class Settings(
    ServerSettings, HandlerSettings, LimitSettings, EngineSettings, LoadingSettings, PromptSettings, GenerationSettings
):
    """All settings, validated and frozen.

    Names are flat, so each setting is one keyword, one flag, one environment variable and one TOML key.
    """

    model_config = ConfigDict(defer_build=False)


# The groups of settings by their titles, in the order in which help texts and the docs show them.
GROUPS = {str(group.__doc__): group for group in reversed(Settings.__bases__) if issubclass(group, Group)}
