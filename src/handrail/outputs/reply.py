"""One reply's tokens, turned into text as they come."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import replace

from handrail.core.output import RequestOutput, ToolCall
from handrail.core.request import OutputFormat
from handrail.outputs.forms import markup_of
from handrail.outputs.holdback import Finder, Stripper
from handrail.outputs.reasoning import Reasoning
from handrail.outputs.tools.reader import CallReader
from handrail.outputs.vocabulary import Vocabulary

_FREE_TEXT = OutputFormat()


class Reply:
    """Runs on the engine's thread: a push costs the same however long the reply is.

    Bytes become characters; reasoning and then tool calls are taken out; stop strings and stripping see what is left.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        *,
        stops: Sequence[str],
        strip: bool,
        form: OutputFormat = _FREE_TEXT,
    ) -> None:
        self.stopped, self.stop_string = False, ""
        self._vocabulary = vocabulary
        self._markup = markup_of(form)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reasoning = Reasoning(form.reasoning == "opened") if form.reasoning else None
        self._calls = CallReader(form.tool_use, form.calls) if form.tool_use else None
        self._one_call = form.tool_use is not None and not form.tool_use.parallel and form.grammar is None
        # A stop string would end a reply that its grammar calls unfinished.
        self.stop_strings = () if form.grammar else stops
        self._stops = Finder(self.stop_strings)
        self._stripper = Stripper() if strip and not form.exact else None
        if form.grammar is None:
            # A prompt given as ids may end inside a character, which the reply then completes.
            self._decoder.decode(b"".join(vocabulary.token(id).utf8 for id in prompt_ids[-3:]))

    def push(self, token_id: int) -> RequestOutput:
        token = self._vocabulary.token(token_id)
        if self.stopped or (token.special and token.text not in self._markup):
            return RequestOutput()
        text = self._decoder.decode(token.utf8)
        thought, text = self._reasoning.push(text) if self._reasoning else ("", text)
        return self._piece(thought, self._calls.push(text) if self._calls else (text,))

    def finish(self) -> RequestOutput:
        """What was held back. The bytes of a character that the token limit cut short are dropped."""
        if self.stopped:
            return RequestOutput(text=self._stripped(self._stops.flush()))
        thought, text = self._reasoning.flush() if self._reasoning else ("", "")
        piece = self._piece(thought, (*self._calls.push(text), self._calls.flush()) if self._calls else (text,))
        return replace(piece, text=piece.text + self._stripped(self._stops.flush()))

    def _piece(self, thought: str, parts: Iterable[str | ToolCall]) -> RequestOutput:
        text, calls = "", []
        for part in parts:
            if isinstance(part, str):
                before, stop, _ = self._stops.push(part)
                text, self.stopped, self.stop_string = text + before, stop is not None, stop or ""
            else:
                calls.append(part)
                self.stopped = self._one_call
            if self.stopped:
                break
        return RequestOutput(text=self._stripped(text), reasoning=thought, tool_calls=tuple(calls))

    def _stripped(self, text: str) -> str:
        return self._stripper.push(text) if self._stripper else text
