"""The names that a request may choose, and the versions behind each, which can change while the engine runs."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.checkpoint.checkpoint import SPARE_ADAPTER_BYTES, Checkpoint
from handrail.core.errors import InputError, LoadError, UnknownModelError, suggest
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.resources import available_memory
from handrail.core.rollout import Role, Rollout, Routing, VersionSource
from handrail.core.runner import Runner
from handrail.core.settings import check_adapter_name
from handrail.core.validation import brief
from handrail.media.interface import ImageEncoder
from handrail.repo.folder import some
from handrail.service.adapter_loader import AdapterLoader, ServedVersion

# What Hugging Face's clients send as `model` when their user gave none.
_NO_MODEL = ("", "tgi", "dummy")

logger = logging.getLogger(__name__)


class AdapterRegistry:
    """The registry of the served model's name and the named adapters, with the versions of each.

    Each request keeps the version that it was given, so a version can be replaced at any time. `Service` documents the
    methods.
    """

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, plan: Mapping[str, Any], vision: ImageEncoder | None
    ) -> None:
        settings = checkpoint.settings
        self._name = settings.served_name or checkpoint.name
        self._own_names = (self._name, checkpoint.name)
        self._has_full_weights = checkpoint.files.adapter_config is None
        self._loader = AdapterLoader(checkpoint, runner, plan, vision)
        self._started = self._loader.served_model(self._name)
        # The model that the service was started with. Its weights stay loaded, even while another version is live.
        self.default = self._started.version
        # These two are replaced and never changed, so that readers need no lock.
        self._rollouts: dict[str, Rollout[ServedVersion]] = {}
        self._sources: dict[str, Rollout[VersionSource]] = {}  # kept ready, as a server reads it for each request
        self._store(Rollout(self._name, self._started))
        # A load can take minutes, and has a lock of its own so that no rollback waits for it.
        self._loading, self._changing = threading.Lock(), threading.Lock()
        self._checks_names = bool(settings.adapters or settings.admin_key)
        logger.info("Serving %s, with the digest %s.", self._name, self.default.identity.digest)
        spare = available_memory() // 2 if plan.get("device", "cpu") == "cpu" else SPARE_ADAPTER_BYTES
        self._max_bytes = settings.max_adapter_bytes or max(checkpoint.adapter_room, spare)
        for name, found in checkpoint.adapters.items():
            self._check_is_adapter(name)
            self._put(Rollout(name, self._loader.load(name, found, self._room_check(name))))

    def rollouts(self) -> list[Rollout[VersionSource]]:
        return list(self._sources.values())

    def find(self, adapter_id: str | None, model: str | None, routing: Routing = "live") -> ModelVersion:
        if adapter_id and model != adapter_id and model != self._name and model in self._rollouts:
            raise InputError("adapter_id", "names one adapter, and model another. Send one of them.")
        rollout = self._choose("adapter_id", adapter_id) if adapter_id else self._choose("model", model or "")
        if (candidate := rollout.candidate) is None or routing == "live":
            return rollout.live.version
        if routing == "shadow":
            return (candidate if rollout.shadow else rollout.live).version
        # Each candidate starts at another place, so that it is not always the same users who try a new version first.
        start = int(candidate.source.files_digest[:8], 16) / 16**8
        return (candidate if (routing + start) % 1 < rollout.share else rollout.live).version

    def expect_grammars(self) -> None:
        """Prepare each version's vocabulary for grammars now, and that of a later adapter as it loads."""
        self._loader.expects_grammars = True
        for rollout in self._rollouts.values():
            for served in rollout.versions.values():
                served.version.loaded.grammars.tokenizer_info()

    def load(self, name: str, path: str, on_hub: bool = False) -> Identity:
        _check_name(name)
        self._check_is_adapter(name)
        with self._loading:
            served = self._loader.load(name, self._loader.read(path, on_hub), self._room_check(name))
            self._put(Rollout(name, served))
        return served.version.identity

    def unload(self, name: str) -> Identity:
        if name == self._name:
            raise InputError("name", "is that of the model itself. Only a named adapter can be unloaded.")
        with self._loading, self._changing:
            if (gone := self._rollouts.get(name)) is None:
                raise self._unknown("name", name)
            self._rollouts = {other: rollout for other, rollout in self._rollouts.items() if other != name}
            self._sources = {other: self._sources[other] for other in self._rollouts}
        logger.info("Unloaded the adapter %s.", name)
        return gone.live.version.identity

    def load_candidate(self, name: str, path: str, on_hub: bool, share: float, shadow: bool) -> Rollout[VersionSource]:
        name = self._name if name in self._own_names else name
        with self._loading:
            if (before := self._rollouts.get(name)) is None:
                _check_name(name)
                if shadow or 0 < share < 1:
                    raise self._unknown("name", name)
            kept = [before.live] if before else []
            served = self._loader.load(name, self._loader.read(path, on_hub), self._room_check(name, kept))
            if before is None:
                return self._put(Rollout(name, served))
            return self._change(name, lambda rollout: self._with_candidate(rollout, served, share, shadow))

    def promote(self, name: str, share: float) -> Rollout[VersionSource]:
        return self._change(name, lambda rollout: rollout.promoted(share))

    def roll_back(self, name: str) -> Rollout[VersionSource]:
        return self._change(name, Rollout.rolled_back)

    def restore(self, saved: Rollout[VersionSource]) -> None:
        name, loaded = saved.name, dict[Role, ServedVersion]()
        with self._loading:
            for role, source in saved.versions.items():
                try:
                    loaded[role] = self._load_again(name, source, list(loaded.values()))
                except LoadError as error:
                    if role == "live":
                        raise LoadError(f"The live version of {name} cannot be loaded again. {error}") from error
                    logger.warning("The %s version of %s cannot be loaded again, and is dropped. %s", role, name, error)
            rollout = Rollout(name, loaded["live"], previous=loaded.get("previous"))
            if candidate := loaded.get("candidate"):
                rollout = replace(rollout, candidate=candidate, share=saved.share, shadow=saved.shadow)
            _logged(self._put(rollout))

    def close(self) -> None:
        self._rollouts = {self._name: Rollout(self._name, self._started)}  # frees the adapters' weights

    def _load_again(self, name: str, source: VersionSource, kept: Sequence[ServedVersion]) -> ServedVersion:
        """Return the version with the files that `source` describes, or raise LoadError if they have changed."""
        now = self._rollouts.get(name)
        if now and now.live.source.has_same_files(source):  # the service was started with it
            return now.live
        changed = LoadError(f"{source.path} no longer holds what it held as version {source.identity.digest[:12]}.")
        if self._has_full_weights and source.path == self._started.source.path:
            raise changed
        served = self._loader.load(name, self._loader.read(source.path, source.on_hub), self._room_check(name, kept))
        if not served.source.has_same_files(source):
            raise changed
        return served

    def _with_candidate(
        self, rollout: Rollout[ServedVersion], served: ServedVersion, share: float, shadow: bool
    ) -> Rollout[ServedVersion]:
        if served.version.identity == rollout.live.version.identity:
            raise InputError("path", f"holds the version of {rollout.name} that is live already. Give a new one.")
        rollout = rollout.with_candidate(served, shadow)
        rollout = rollout.promoted(share) if share else rollout
        if self._bytes_beside(rollout.name, list(rollout.versions.values())) <= self._max_bytes:
            return rollout
        logger.warning("The previous version of %s is dropped to keep within max_adapter_bytes.", rollout.name)
        return replace(rollout, previous=None)

    def _change(
        self, name: str, step: Callable[[Rollout[ServedVersion]], Rollout[ServedVersion]]
    ) -> Rollout[VersionSource]:
        with self._changing:
            name = self._name if name in self._own_names else name
            if name not in self._rollouts:
                raise self._unknown("name", name)
            return _logged(self._store(step(self._rollouts[name])))

    def _put(self, rollout: Rollout[ServedVersion]) -> Rollout[VersionSource]:
        with self._changing:
            self._checks_names |= rollout.name != self._name
            return self._store(rollout)

    def _store(self, rollout: Rollout[ServedVersion]) -> Rollout[VersionSource]:
        sources = rollout.map(lambda served: served.source)
        self._rollouts = self._rollouts | {rollout.name: rollout}
        self._sources = self._sources | {rollout.name: sources}
        return sources

    def _room_check(self, name: str, kept: Sequence[ServedVersion] = ()) -> Callable[[int], None]:
        """Return a function that refuses a size which does not fit beside the other names' versions and `kept`."""

        def check(nbytes: int) -> None:
            if (others := self._bytes_beside(name, kept)) + nbytes > self._max_bytes:
                raise LoadError(
                    f"The adapter {name} takes {nbytes / 1e6:,.1f} MB beside the others' {others / 1e6:,.1f}, and the "
                    f"limit (max_adapter_bytes) is {self._max_bytes / 1e6:,.1f} MB. Unload one, or raise the setting."
                )

        return check

    def _bytes_beside(self, name: str, kept: Sequence[ServedVersion]) -> int:
        others = (each for other in self._rollouts.values() if other.name != name for each in other.versions.values())
        return sum(each.nbytes for each in (*others, *kept))

    def _check_is_adapter(self, name: str) -> None:
        if name in self._own_names:
            raise LoadError(
                f"{name} is the name of the model itself. Give the adapter another, or replace the model with "
                "`handrail load`."
            )

    def _choose(self, field: str, name: str) -> Rollout[ServedVersion]:
        rollouts = self._rollouts
        if rollout := rollouts.get(name):
            return rollout
        if name in self._own_names or (field == "model" and (name in _NO_MODEL or not self._checks_names)):
            return rollouts[self._name]
        if not self._checks_names:
            raise InputError(field, f"is {brief(name)}, and no adapters are set up here. Remove it.")
        raise self._unknown(field, name)

    def _unknown(self, field: str, name: str) -> UnknownModelError:
        known = list(self._rollouts)
        hint = suggest(name, known) or f" Choose from {some(known, 8)}."
        return UnknownModelError(field, f"is {brief(name)}, which is not served here.{hint}")


def _check_name(name: str) -> None:
    try:
        check_adapter_name(name)
    except ValueError as error:
        raise InputError("name", str(error)) from None


def _logged(rollout: Rollout[VersionSource]) -> Rollout[VersionSource]:
    roles = ", ".join(f"{role} {each.identity.digest[:12]}" for role, each in rollout.versions.items())
    traffic = "is in shadow mode" if rollout.shadow else f"answers {rollout.share * 100:g}% of the requests"
    logger.info(
        "The versions of %s: %s.%s", rollout.name, roles, f" The candidate {traffic}." if rollout.candidate else ""
    )
    return rollout
