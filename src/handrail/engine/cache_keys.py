"""What the prefix cache compares, to decide whether two sequences may share their keys and values."""

import hashlib

from handrail.core.engine_request import EngineRequest


class CacheKeys:
    """The numbers by which the prefix cache compares a sequence's tokens: one for each token, read by slices.

    A token's number is its id, with two exceptions. An image's tokens all have the same id, so they get a hash of the
    image's content. The first token of a `CacheDivision` gets a hash of its id and the division's owner. The cache
    matches only whole prefixes, so that one number hides all later tokens from other owners.
    """

    def __init__(self, request: EngineRequest, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # the sequence's own list, which grows
        self._images = [(span.start, span.stop, _number(span.digest)) for span in request.image_spans]
        self._divisions = request.cache_divisions

    def __len__(self) -> int:
        return len(self._token_ids)

    def __getitem__(self, part: slice) -> list[int]:
        if not self._images and not self._divisions:
            return self._token_ids[part]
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
    """Hash `text` to a negative number, which cannot collide with a token id."""
    return -1 - int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest())
