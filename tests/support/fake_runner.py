"""A runner with no model. Its next token is a function of all that it reads back from the engine's blocks."""

import queue
import threading

from handrail.core.output import Token
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities, RunnerOutput

POISON = 999


def next_token(token_ids):
    """Often repeats itself, so that some drafts are right, and otherwise depends on every token."""
    mixed = hash(tuple(token_ids))
    return token_ids[-3] if len(token_ids) > 2 and mixed % 4 else mixed % 7


def reply_to(request):
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.params.max_new_tokens):
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in request.eos_token_ids:
            break
    return token_ids[len(request.prompt_token_ids) :]


class FakeRunner:
    def __init__(self, blocks=64, max_batched_tokens=64, **capabilities):
        self.capabilities = RunnerCapabilities("fake", blocks, max_batched_tokens, **capabilities)
        self.cache, self.steps, self.closed = {}, [], False
        self.gate = threading.Semaphore(1_000_000)  # a test may replace it, to let steps through one by one
        self.before_step = lambda works: None

    def run(self, works):
        assert self.gate.acquire(timeout=20)
        self.before_step(works)
        self.steps.append(list(works))
        if any(POISON in work.tokens for work in works):
            raise RuntimeError("poisoned")
        for source, target in (work.copy for work in works if work.copy):
            self.cache[target] = dict(self.cache[source])
        for work in works:
            for position, token in enumerate(work.tokens, work.start):
                # As with real keys, an entry is right only at its own position.
                self.cache.setdefault(work.block_table[position // BLOCK_SIZE], {})[position % BLOCK_SIZE] = (
                    position,
                    token,
                )
        return [self._output(work) for work in works]

    def _output(self, work):
        entries = [
            self.cache[work.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in range(work.start + work.size)
        ]
        assert [position for position, _ in entries] == list(range(len(entries)))
        seen, tokens = [token for _, token in entries], []
        for count, drafted in enumerate((*work.draft, None) if work.samples else ()):
            tokens.append(next_token(seen[: work.stop + count]))
            if tokens[-1] != drafted:
                break
        scores = work.token_ids[work.start + 1 : work.stop + 1] if work.score else ()
        return RunnerOutput(tuple(map(Token, tokens)), tuple(-float(token) for token in scores))

    def release(self, sequence):
        pass

    def close(self):
        self.closed = True


class Collector:
    """A streamer. It asks to stop at its `stop_at`th token."""

    def __init__(self, request, stop_at=None):
        self.request, self.stop_at, self.tokens, self.endings = request, stop_at, [], []
        self._ended = queue.SimpleQueue()

    def on_token(self, token, reason):
        self.tokens.append(token.id)
        return len(self.tokens) == self.stop_at

    def on_finish(self, output):
        self.endings.append(output)
        self._ended.put(output)

    def wait(self):
        return self._ended.get(timeout=20)
