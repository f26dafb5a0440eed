"""A runner with no model. Its next token is a function of all that it reads back from the engine's cache."""

import queue
import threading
from dataclasses import replace

from handrail.core.output import Token
from handrail.core.runner import BLOCK_SIZE, PENDING, DraftModel, RunnerCapabilities, RunnerOutput

POISON = 999


def next_token(token_ids):
    """Often repeats itself, so that some drafts are right, and otherwise depends on every token."""
    mixed = hash(tuple(token_ids))
    return token_ids[-3] if len(token_ids) > 2 and mixed % 4 else mixed % 7


def as_read(request, token_ids):
    """What the model makes of each token, which also depends on the adapter and on the image there."""
    inputs = list(token_ids)
    for span in request.image_spans:
        inputs[span.start : span.stop] = [int(span.digest)] * len(inputs[span.start : span.stop])
    if request.adapter:
        inputs[0] += request.adapter.weights
    return inputs


def reply_to(request):
    token_ids = as_read(request, request.prompt_token_ids)
    for _ in range(request.params.max_new_tokens):
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in request.eos_token_ids:
            break
    return token_ids[len(request.prompt_token_ids) :]


class FakeRunner:
    next_token = staticmethod(next_token)

    def __init__(self, blocks=64, max_batched_tokens=64, **capabilities):
        self.capabilities = RunnerCapabilities("fake", blocks, max_batched_tokens, **capabilities)
        self.cache, self.windows, self.states, self.steps, self.closed = {}, {}, {}, [], False
        self.gate = threading.Semaphore(1_000_000)  # a test may replace it, to let steps through one by one
        self.before_step = lambda works: None
        self.own_caches = {}

    def run(self, works):
        assert self.gate.acquire(timeout=20)
        self.before_step(works)
        self.steps.append(list(works))
        if works[-1].request.image_inputs:
            return [*self._run_paged(works[:-1]), self._run_with_own_cache(works[-1])]
        return self._run_paged(works)

    def _run_with_own_cache(self, work):
        fed = self.own_caches.setdefault(work.sequence, [])
        assert len(fed) == work.start and not work.draft
        assert work.size == (1 if fed else len(work.request.image_inputs.token_ids))
        fed += work.tokens
        return RunnerOutput((Token(self.next_token(as_read(work.request, fed))),) if work.samples else ())

    def _run_paged(self, works):
        assert not any(work.request.image_inputs for work in works)
        for work in works:
            assert not any(s.bidirectional and s.start < work.stop < s.stop for s in work.request.image_spans)
        self._write(self.cache, works, lambda work: (work.block_table, work.copy))
        if self.capabilities.num_window_blocks:
            self._write(self.windows, works, lambda work: (work.window_table, work.window_copy))
        if self.capabilities.num_states:
            self._write_states(works)
        if any(POISON in work.tokens for work in works):  # after the writes, as a real step may fail late
            raise RuntimeError("poisoned")
        return [self._output(work) for work in works]

    @staticmethod
    def _write(cache, works, tables):
        for source, target in filter(None, (tables(work)[1] for work in works)):
            cache[target] = dict(cache[source])
        for work in works:
            token_ids = as_read(work.request, [*work.token_ids[: work.start], *work.tokens])
            for position in range(work.start, len(token_ids)):
                # As with real keys, an entry is right only after the same tokens.
                block = cache.setdefault(tables(work)[0][position // BLOCK_SIZE], {})
                block[position % BLOCK_SIZE] = (hash(tuple(token_ids[:position])), token_ids[position])

    def _write_states(self, works):
        """A state is the tokens that led to it."""
        targets = [slot for work in works for _, slot in work.state_targets]
        assert len(set(targets)) == len(targets)
        sources = [work.state_source for work in works]
        for work in works:
            if work.state_source in targets:
                assert self.capabilities.overwrites_states and sources.count(work.state_source) == 1
                assert work.state_targets == ((work.start + 1, work.state_source),)
        for work in works:
            before = [] if work.state_source is None else self.states[work.state_source]
            assert before == list(work.token_ids[: work.start])
            lengths = [length for length, _ in work.state_targets]
            assert work.start < lengths[0] and lengths == sorted(lengths) and lengths[-1] == work.start + work.size
            for length, slot in work.state_targets:
                self.states[slot] = [*before, *work.tokens][:length]

    def _output(self, work):
        positions = range(work.start + work.size)
        entries = [self.cache[work.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in positions]
        if self.capabilities.num_window_blocks:
            for at in positions[max(0, work.start - self.capabilities.sliding_window + 1) :]:
                assert self.windows[work.window_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] == entries[at]
        seen, tokens = [token for _, token in entries], []
        assert [before for before, _ in entries] == [hash(tuple(seen[:at])) for at in positions]
        for count, drafted in enumerate((*work.draft, None) if work.samples else ()):
            tokens.append(self.next_token(seen[: work.stop + count]))
            if tokens[-1] != drafted:
                break
        scores = work.token_ids[work.start + 1 : work.stop + 1] if work.score else ()
        return RunnerOutput(tuple(map(Token, tokens)), tuple(Token(token, -float(token)) for token in scores))

    def release(self, sequence):
        self.own_caches.pop(sequence, None)

    def close(self):
        self.closed = True


class OverlappingFakeRunner(FakeRunner):
    """Like a GPU, it runs the steps in its queue in order, and as late as it can: when somebody waits for one."""

    def __init__(self, *args, **capabilities):
        super().__init__(*args, overlaps=True, **capabilities)
        self.queue, self.fails = [], lambda stage: False

    def run(self, works):
        assert not self.queue or not self.queue[-1].wanted, "a sampled step was never waited for"
        assert not any(PENDING in work.token_ids for work in works)
        self.drain()
        return super().run(works)

    def launch(self, works, after):
        if any(work.request.image_inputs for work in works):
            return None
        if self.fails("launch") or any(POISON in work.tokens for work in works):
            raise RuntimeError("the launch failed")
        assert after is None or (after.wanted and not any(work.draft for work in after.works))
        self.queue.append(step := _FakeStep(self, works, after))
        return step

    def drain(self, until=None):
        while self.queue and not (until and until.outputs):
            self.queue.pop(0).execute()


class _FakeStep:
    def __init__(self, runner, works, after):
        self.runner, self.given, self.after, self.wanted, self.outputs = runner, works, after, None, None
        self.works = [replace(work, token_ids=list(work.token_ids)) for work in works]

    def execute(self):
        before = zip(self.after.works, self.after.outputs, strict=True) if self.after else ()
        sampled = {work.sequence: output.tokens for work, output in before}
        for work in self.works:
            if work.token_ids[-1] == PENDING:
                [token] = sampled[work.sequence]
                work.token_ids[-1] = token.id
        self.outputs, self.after = FakeRunner.run(self.runner, self.works), None

    def sample(self, wanted):
        assert not any(PENDING in work.token_ids for work, each in zip(self.given, wanted, strict=True) if each)
        if self.runner.fails("sample"):
            raise RuntimeError("the sampler failed")
        self.wanted = wanted

    def wait(self):
        self.runner.drain(until=self)
        return [output if each else RunnerOutput() for output, each in zip(self.outputs, self.wanted, strict=True)], 1.0


class FakeDraftRunner(FakeRunner):
    """Agrees with `FakeRunner` on about four tokens in five."""

    @staticmethod
    def next_token(token_ids):
        return next_token(token_ids) + (hash((*token_ids, 0)) % 5 == 0)


def draft_model_for(target, shares_cache, vocab_size=2000, **capabilities):
    if shares_cache:
        runner = FakeDraftRunner()
        runner.capabilities = target.capabilities
        runner.cache, runner.windows, runner.states = target.cache, target.windows, target.states
    else:
        runner = FakeDraftRunner(**capabilities)
    return DraftModel(runner, shares_cache, vocab_size, 2000, runner.capabilities.num_blocks * BLOCK_SIZE)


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
