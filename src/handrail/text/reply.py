"""One reply's tokens, turned into text as they come."""

import codecs
from collections.abc import Sequence

from handrail.core.events import Piece
from handrail.text.holdback import Finder, Stripper
from handrail.text.vocabulary import Vocabulary


class Reply:
    """Runs on the engine's thread: a push costs the same however long the reply is."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], *, stops: Sequence[str], strip: bool) -> None:
        self.stopped = False
        self._vocabulary = vocabulary
        self._stops = Finder(stops)
        self._stripper = Stripper() if strip else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt given as ids may end inside a character, which the reply then completes.
        self._decoder.decode(b"".join(vocabulary.token(id).utf8 for id in prompt_ids[-3:]))

    def push(self, token_id: int) -> Piece:
        token = self._vocabulary.token(token_id)
        if self.stopped or token.special:
            return Piece()
        text, stop, _ = self._stops.push(self._decoder.decode(token.utf8))
        self.stopped = stop is not None
        return self._piece(text)

    def finish(self) -> Piece:
        """What was held back. The bytes of a character that the token limit cut short are dropped."""
        return self._piece(self._stops.flush())

    def _piece(self, text: str) -> Piece:
        return Piece(self._stripper.push(text) if self._stripper else text)
