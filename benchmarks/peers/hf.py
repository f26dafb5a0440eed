"""Plain transformers: `generate` in float32."""

import time

import torch
import transformers

from handrail.bench.local import Speed


class Transformers:
    def __init__(self, folder, threads):
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()

    def time(self, prompts, new_tokens):
        clock, ids = _Clock(), torch.tensor(prompts)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
        began, first, *rest = clock.moments
        return Speed(first - began, len(prompts) * len(rest) / (rest[-1] - first) if rest else 0.0)

    @torch.no_grad()
    def logits(self, ids):
        return self._model(torch.tensor([ids])).logits[0].numpy()

    def close(self):
        del self._model


class _Clock:
    """A streamer that records when `generate` hands it the prompt, and then each step's tokens."""

    def __init__(self):
        self.moments = []

    def put(self, _tokens):
        self.moments.append(time.perf_counter())

    def end(self):
        pass
