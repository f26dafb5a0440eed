"""A service whose model wants to write a given text. All but the logits is real: engine, sampler, grammar, text."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from handrail.core.runner import RunnerCapabilities
from handrail.core.settings import Settings
from handrail.outputs.detokenizer import Vocabulary
from handrail.runners.sampling.host import sample
from handrail.service.local import LocalService
from tests.support.uploads import opened, small, upload


class ScriptedRunner:
    """Prefers the longest token that goes on with `script`, then the end token. Off the script it is random."""

    capabilities = RunnerCapabilities("scripted", num_blocks=512, max_batched_tokens=4096)

    def __init__(self, tokenizer, vocab_size):
        self.script, self.favourites, self.steps = "", [], 0
        self._end = tokenizer.eos_token_id
        vocabulary = Vocabulary(tokenizer)
        self._bytes = [vocabulary.utf8(token) for token in range(vocab_size)]

    def run(self, works):
        self.steps += 1
        return [sample(work, self._rows(work)) for work in works]

    def _rows(self, work):
        reply = [*work.token_ids[len(work.request.prompt_token_ids) :], *work.draft]
        rows = [self._row(reply[: len(reply) - back]) for back in reversed(range(work.logit_rows))]
        return np.array(rows, np.float32).reshape(-1, len(self._bytes))

    def _row(self, reply):
        row = np.random.default_rng(len(reply)).random(len(self._bytes))
        row[self.favourites] += 5
        written, script = b"".join(self._bytes[token] for token in reply), self.script.encode()
        if script.startswith(written):
            rest = script[len(written) :]
            row += [30 + len(utf8) if utf8 and rest.startswith(utf8) else 0 for utf8 in self._bytes]
        row[self._end] += 3 if written != script or not script else 30
        return row

    def release(self, sequence):
        pass

    def close(self):
        pass


@functools.cache
def _any_checkpoint():
    folder = tempfile.TemporaryDirectory()
    upload(small(), Path(folder.name))
    return opened(folder.name), folder


def scripted(tokenizer, **settings):
    """The service, which the caller closes, and its runner. The embeddings are padded."""
    size = len(tokenizer) + 5
    checkpoint = replace(
        _any_checkpoint()[0],
        name="scripted",
        settings=Settings(**settings),
        tokenizer=tokenizer,
        eos_token_ids=frozenset(),
        vocab_size=size,
        context_length=4096,
    )
    runner = ScriptedRunner(tokenizer, size)
    return LocalService(checkpoint, runner, {}), runner
