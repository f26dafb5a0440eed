"""What the prefix cache compares, to decide whether two sequences may share their keys and values."""

import hashlib

from handrail.core.engine_request import EngineRequest


class CacheKeys:
    """One number for each of a sequence's tokens, read by slices. Nearly all of them are the token's own id.

    An image's tokens all have the same id, so they get a number for its content. The first token of a cache division
    gets a number for its owner. The cache matches only whole prefixes, so that one number hides all that follows it.
    """

    def __init__(self, request: EngineRequest, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # the sequence's own list, which grows
        self._images = [(span.start, span.stop, _number(span.digest)) for span in request.image_spans]
        self._divisions = request.cache_divisions

    def __len__(self) -> int:
        return len(self._token_ids)

    def __getitem__(self, part: slice) -> list[int]:
        start, stop, _ = part.indices(len(self))
        keys = self._token_ids[start:stop]
        for first, end, number in self._images:
            if (low := max(first, start)) < (high := min(end, stop)):
                keys[low - start : high - start] = [number] * (high - low)
        for division in self._divisions:
            if start <= division.start < stop:
                keys[division.start - start] = _number(f"{keys[division.start - start]} {division.owner}")
        return keys


def _number(text: str) -> int:
    """Negative, so that it is no token's id."""
    return -1 - int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest())
