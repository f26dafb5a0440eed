"""The interface of a model's image encoder. It is kept apart from `encoder.py`, which imports torch."""

from typing import Protocol, Self

from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.core.engine_request import EngineRequest
from handrail.prompts.images import ImageReader
from handrail.prompts.truncation import TokenizedPrompt
from handrail.repo.folder import Folder


class ImageEncoder(ImageReader, Protocol):
    """Reads a request's images and turns them into a runner's inputs. Any thread may call it."""

    @property
    def digest(self) -> str:
        """A digest of the processor's options and of the tower's adapter."""

    @property
    def nbytes(self) -> int:
        """The bytes that the tower's adapter takes."""

    def with_adapter(self, folder: Folder, config: AdapterConfig) -> Self:
        """Return an encoder that shares this tower and applies a named adapter to it."""

    def with_salt(self, salt: str) -> Self:
        """Return an encoder that shares cached images only with encoders that have the same salt."""

    def encode(self, request: EngineRequest, prompt: TokenizedPrompt) -> EngineRequest:
        """Return the request with all that the runner needs of its prompt's images."""

    def close(self) -> None:
        """Free the tower and the caches."""
