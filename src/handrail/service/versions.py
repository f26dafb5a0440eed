"""Builds what one version needs besides its weights: its prompter, its end tokens, its grammars and its digest."""

import logging
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.checkpoint.fingerprint import description_digest, load_settings, version_digest
from handrail.checkpoint.named_adapter import listed_again, own_values
from handrail.checkpoint.weights import Weights
from handrail.core.draft_table import DraftTable
from handrail.core.engine_request import LoadedAdapter
from handrail.core.errors import InputError, SettingsError
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.request import Grammar
from handrail.core.settings import PromptSettings, Settings
from handrail.media.interface import ImageEncoder
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.grammar import GrammarCompiler
from handrail.prompts.classifier import ClassifierPrompter
from handrail.prompts.privacy import PromptPrivacy
from handrail.prompts.prompter import Prompter
from handrail.protocols.grammars import default_grammar

_READ_BY_PROMPTER = {*PromptSettings.model_fields, "max_images"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedVersion:
    """What `LocalService` keeps in `ModelVersion.loaded`: all that reads a version's requests and its replies."""

    prompter: Prompter
    privacy: PromptPrivacy
    vocabulary: Vocabulary
    eos_token_ids: frozenset[int]
    grammars: GrammarCompiler
    default_grammar: Grammar | None
    vision: ImageEncoder | None
    draft_table: DraftTable | None
    adapter: LoadedAdapter | None = None  # None for the served model itself


class VersionBuilder:
    """Builds the versions of one checkpoint. Those that are alike share a prompter, a vocabulary and a compiler.

    Only one thread at a time may use it.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Mapping[str, Any], vision: ImageEncoder | None) -> None:
        self._checkpoint, self._vision = checkpoint, vision
        self._load_settings = load_settings(checkpoint, plan)
        stored = {**checkpoint.weights.stored, **(checkpoint.tower.stored if checkpoint.tower else {})}
        self._base_digest = Weights(stored).digest(sampled=True)
        self._prompters = WeakValueDictionary[tuple[Any, ...], Prompter]()
        self._vocabularies = WeakValueDictionary[Hashable, Vocabulary]()
        self._compilers = WeakValueDictionary[Hashable, GrammarCompiler]()

    def build(self, name: str, named: NamedAdapter | None, vision: ImageEncoder | None) -> tuple[ModelVersion, str]:
        """Return the version of a named adapter, still without its weights, or with None that of the served model.

        With it comes the digest of its files alone. Raise LoadError if its template or its grammar cannot be used, so
        that the load fails and not each request.
        """
        checkpoint = self._checkpoint
        own = named or checkpoint
        # The protocols see only the settings, so those must say whether images are really taken.
        settings = own.settings.model_copy(update={"images": vision is not None})
        with ThreadPoolExecutor(1) as pool:  # hashing releases the GIL, so it costs no time beside the templates
            hashed = pool.submit(self._digests, named, settings, vision)
            loaded = self._load(own, settings, vision)
        digest, files_digest = hashed.result()
        identity = Identity(name, str(checkpoint.files.base), digest)
        return ModelVersion(identity, settings, loaded, loaded.prompter.has_chat_template), files_digest

    def _load(self, own: Checkpoint | NamedAdapter, settings: Settings, vision: ImageEncoder | None) -> LoadedVersion:
        prompter, vocab_size = self._prompter(own.tokenizer, settings, vision), self._checkpoint.vocab_size
        ends = frozenset(token for token in own.eos_token_ids | prompter.eos_token_ids if 0 <= token < vocab_size)
        vocabulary = self._vocabularies.get(own.tokenizer) or Vocabulary(own.tokenizer)
        self._vocabularies[own.tokenizer] = vocabulary
        markup = prompter.parser_config.markup
        # All versions have the same ids for their tokens, so a grammar's masks differ only by these three.
        compiler = GrammarCompiler(partial(vocabulary.in_reply, markup=markup), vocab_size, ends)
        compiler = self._compilers.setdefault((vocabulary.special, markup, ends), compiler)
        try:
            if grammar := default_grammar(settings):
                compiler.compile(grammar)
        except InputError as error:
            raise SettingsError(f"Setting {error}") from None
        privacy, table = PromptPrivacy(prompter, settings), own.drafts.table if own.drafts else None
        return LoadedVersion(prompter, privacy, vocabulary, ends, compiler, grammar, vision, table)

    def _prompter(self, tokenizer: Any, settings: Settings, vision: ImageEncoder | None) -> Prompter:
        if vision and self._vision and vision.format == self._vision.format:
            vision = self._vision  # each request brings its own encoder, so the prompter needs only the format
        key = (tokenizer, vision, repr([getattr(settings, name) for name in _READ_BY_PROMPTER]))
        if (prompter := self._prompters.get(key)) is None:
            kind = ClassifierPrompter if self._checkpoint.classifier else Prompter
            prompter = self._prompters[key] = kind(tokenizer, settings, vision or self._checkpoint.no_images)
            for warning in prompter.warnings:
                logger.warning("%s", warning)
        return prompter

    def _digests(self, named: NamedAdapter | None, settings: Settings, vision: ImageEncoder | None) -> tuple[str, str]:
        adapter = (named or self._checkpoint).adapter
        parts = (
            adapter.digest() if adapter else None,
            vision.digest if vision else None,
            description_digest(listed_again(self._checkpoint), named.folder if named else None),
        )
        return (
            version_digest(self._base_digest, (*parts, self._load_settings), settings),
            version_digest(self._base_digest, parts, Settings.model_construct(**own_values(named or self._checkpoint))),
        )
