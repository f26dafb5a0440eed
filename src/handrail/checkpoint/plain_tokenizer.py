"""Loads tokenizer.json without transformers, wherever `PreTrainedTokenizerFast` would use the file unchanged."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from handrail.checkpoint import versions

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_UNNAMED = "additional_special_tokens"
_SIDES = ("padding_side", "truncation_side")
# The settings that `PlainTokenizer` follows, or that `PreTrainedTokenizerFast` stores without acting on them.
_KNOWN = frozenset({
    *_SIDES, _UNNAMED, "added_tokens_decoder", "extra_special_tokens", "add_prefix_space", "tokenizer_class",
    "clean_up_tokenization_spaces", "do_lower_case", "errors", "fix_mistral_regex", "legacy", "max_length",
    "model_input_names", "name_or_path", "pad_to_multiple_of", "pad_token_type_id", "pretokenize_regex",
    "processor_class", "response_schema", "response_template", "sp_model_kwargs", "spaces_between_special_tokens",
    "special_tokens_map_file", "stride", "truncation_strategy", "use_default_system_prompt", "use_fast", "vocab_size",
})  # fmt: skip


class _UnusualError(Exception):
    """A sign that transformers would change the tokenizer, or that its versions would read the files differently."""


class PlainTokenizer:
    """A stand-in for transformers' tokenizer, with only the attributes and methods that Handrail uses."""

    def __init__(self, backend: Any, named: Mapping[str, str | None], values: Mapping[str, Any]) -> None:
        self.backend_tokenizer = backend
        self.init_kwargs = values
        self.name_or_path = ""
        self.chat_template: str | dict[str, str] | None = None
        self._named, self._unnamed = dict(named), _texts(values.get(_UNNAMED))
        self.SPECIAL_TOKENS_ATTRIBUTES = [*named, *(() if versions.IS_5 else (_UNNAMED,))]

    def __getattr__(self, name: str) -> Any:
        """Return a special token or its id, for an attribute such as `eos_token` or `eos_token_id`."""
        if not re.fullmatch(r"\w+_token(_id)?", name) or (role := name.removesuffix("_id")) not in self._named:
            raise AttributeError(name)
        token = self._named[role]
        return token if token is None or role == name else self.backend_tokenizer.token_to_id(token)

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=True))

    @property
    def vocab_size(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    @property
    def special_tokens_map(self) -> dict[str, Any]:
        unnamed = {_UNNAMED: self._unnamed} if self._unnamed and not versions.IS_5 else {}
        return {role: token for role, token in self._named.items() if token is not None} | unnamed

    @property
    def all_special_tokens(self) -> list[str]:
        return [token for token in dict.fromkeys((*self._named.values(), *self._unnamed)) if token is not None]

    @property
    def all_special_ids(self) -> list[int]:
        return [self.backend_tokenizer.token_to_id(token) for token in self.all_special_tokens]

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: id for id, token in self.added_tokens_decoder.items()}

    def add_special_tokens(self, named: Mapping[str, str]) -> None:
        self._named |= named
        self.backend_tokenizer.add_special_tokens([AddedToken(token, special=True) for token in named.values()])

    def convert_tokens_to_ids(self, token: str) -> Any:
        id = self.backend_tokenizer.token_to_id(token)
        return self.unk_token_id if id is None else id

    def convert_ids_to_tokens(self, id: int) -> Any:
        return self.backend_tokenizer.id_to_token(id)

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        return list(self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def plain_tokenizer(pipeline: str, files: Mapping[str, Mapping[str, Any]]) -> PlainTokenizer | None:
    """Build a tokenizer, or return None if anything is unusual and so needs transformers.

    `pipeline` is the text of tokenizer.json, and `files` has the parsed JSON files beside it, by name.
    """
    try:
        return _read(Tokenizer.from_str(pipeline), files)
    except Exception:  # transformers then loads the files, or names the fault
        return None


def _read(backend: Any, files: Mapping[str, Mapping[str, Any]]) -> PlainTokenizer:
    values = dict(files["tokenizer_config.json"])
    _require(all(name in _KNOWN or name.endswith("_token") or not value for name, value in values.items()))
    _require(all(values.get(side, "left") in ("left", "right") for side in _SIDES))
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):  # in 4.x, the setting overrules the file
        _require(backend.pre_tokenizer.add_prefix_space == bool(values.get("add_prefix_space")))

    if "added_tokens_decoder" in values:
        _add_listed(backend, values["added_tokens_decoder"])
    else:  # only then are the older files read
        older = files.get("special_tokens_map.json", {})
        _require(all(name in (*_ROLES, _UNNAMED) or name.endswith("_token") for name in older))
        _require(_UNNAMED not in values or _texts(values[_UNNAMED]) == _texts(older.get(_UNNAMED, values[_UNNAMED])))
        values |= older
        added = backend.get_added_tokens_decoder()
        _require(all(added[id].content == text for text, id in files.get("added_tokens.json", {}).items()))
    if backend.padding:
        values.setdefault("pad_token", backend.padding["pad_token"])

    # transformers 5 takes any setting whose name ends in _token for a special token.
    others = {name: value for name, value in values.items() if name.endswith("_token") and versions.IS_5 and value}
    named = {role: values.get(role) for role in _ROLES} | others | (values.get("extra_special_tokens") or {})
    unnamed = values.get(_UNNAMED) or []
    held = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for given in (*(each for each in named.values() if each is not None), *unnamed):
        token = held[_text(given)]
        flags = {} if isinstance(given, str) else given.keys() - {"__type", "special"}
        _require(all(getattr(token, flag) == given[flag] for flag in flags))
    return PlainTokenizer(backend, {role: given and _text(given) for role, given in named.items()}, values)


def _add_listed(backend: Any, listed: Mapping[str, Mapping[str, Any]]) -> None:
    """Add the tokens that tokenizer_config.json lists and that tokenizer.json lacks, or has with other flags."""
    held = set(map(repr, backend.get_added_tokens_decoder().values()))
    tokens = (AddedToken(**listed[id]) for id in sorted(listed, key=int))
    if lacking := [token for token in tokens if repr(token) not in held]:
        backend.add_tokens(lacking)


def _text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _texts(tokens: list[Any] | None) -> list[str]:
    return list(map(_text, tokens or ()))


def _require(usual: bool) -> None:
    if not usual:
        raise _UnusualError
