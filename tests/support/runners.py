"""Tiny models behind the runners that take a transformers model, driven by the real engine."""

import functools
import queue
import random
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from handrail.core.settings import Settings
from handrail.engine.engine import Engine
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.build import build_packed_runner
from handrail.runners.packed.self_check import check_kernel
from handrail.service.assembly import choose_runner
from tests.support.models import logits_of, tiny
from tests.support.requests import request_for

VOCABULARY = 96
CONTEXT = 128
WINDOW = 24  # longer than the self-check's reference, so only a test goes past it

_QWEN = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}
_GEMMA = {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 11}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 3},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 12},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"sliding_window": WINDOW},
    "gpt_oss": {"sliding_window": WINDOW, "head_dim": 8, "num_local_experts": 4},  # sinks
    "deepseek_v3": {  # keys and values of different sizes
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}


def small(model_type, **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return tiny(model_type, **{"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT} | options)


@functools.cache
def family(name):
    """Shared between tests: do not change it."""
    return small(name, **FAMILIES.get(name, {}))


def longrope(switch=40):
    factors = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
    return small("phi3", original_max_position_embeddings=switch, rope_scaling=factors)


def settings_with(**settings):
    return Settings(**{"threads": 1, "cache_tokens": 1024} | settings)


def runner_for(model, context=CONTEXT, **settings):
    checkpoint = SimpleNamespace(settings=settings_with(**settings), context_length=context, vocab_size=VOCABULARY)
    checkpoint.adapter_room = checkpoint.settings.max_adapter_bytes
    return choose_runner(checkpoint, model)


def captured_runner(model, capture, **settings):
    settings = settings_with(**{"max_batch_size": 4} | settings)
    return build_packed_runner(model, settings, CONTEXT, Reference.of(model, settings, VOCABULARY, CONTEXT), capture)


@contextmanager
def as_on_a_gpu(check_lora=False):
    """`packed` takes the path that it takes on CUDA, with Triton's interpreter. Yields the names of the launches."""
    from handrail.runners.packed.triton_kernel import TritonKernel
    from tests.support.triton import interpreted

    shorter = functools.partial(check_kernel, steps=[[(0, 1)]])  # the kernel has tests of its own
    with (
        mock.patch.multiple("handrail.runners.packed.kernel_choice", runs_triton=lambda _: True, check_kernel=shorter),
        nullcontext() if check_lora else mock.patch("handrail.runners.packed.kernel_choice.check_lora_kernel"),
        mock.patch.object(TritonKernel, "on", lambda *_: TritonKernel(multiprocessors=1, tensor_cores=True)),
        mock.patch("handrail.runners.gpu.reference.LENGTHS", (9, 3)),  # the interpreter is slow
        mock.patch("handrail.runners.packed.triton_kernel._MOST_SPLITS", 2),
        interpreted() as launches,
    ):
        yield launches


def assert_starts_without_torch(folder):
    serve = "import handrail, sys; handrail.EndpointHandler(sys.argv[1])({'inputs': 'Hi', 'max_new_tokens': 1})"
    code = f"{serve}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(3, VOCABULARY), k=length))


def asking(prompt, count=6, **options):
    return request_for(prompt, count, **{"details": True} | options)


class Reply:
    def __init__(self, request):
        self.request, self.tokens, self._ended = request, [], queue.Queue()

    def on_token(self, token, ending):
        self.tokens.append(token)
        return False

    def on_finish(self, outcome):
        self._ended.put(outcome)

    def wait(self):
        self.ending = self._ended.get(timeout=120)
        return self


def serve(runner, *rounds, **settings):
    """Each round's requests are submitted together. Returns the replies and the engine's totals; closes the runner."""
    engine, replies = Engine(runner, settings_with(**settings)), []
    try:
        for requests in rounds:
            waiting = [Reply(request) for request in requests]
            engine.submit([(reply.request, reply) for reply in waiting])
            replies += [reply.wait() for reply in waiting]
    finally:
        engine.close()
    return replies, engine.stats


def assert_matches(model, replies, stepwise=False):
    """Greedy tokens and logprobs equal those of a plain forward pass; `stepwise`, of one for each new token."""
    for reply in replies:
        assert reply.ending.error is None
        prompt, ids = reply.request.prompt_token_ids, [token.id for token in reply.tokens]
        assert len(ids) == reply.request.params.max_new_tokens
        whole = [*prompt, *ids[:-1]]
        logits = logits_of(model, prompt if stepwise else whole)
        logits = logits[-len(prompt if stepwise else whole) :]  # an adapter may add virtual tokens
        if stepwise:
            later = [logits_of(model, whole[:stop])[-1] for stop in range(len(prompt) + 1, len(whole) + 1)]
            logits = np.concatenate([logits, later])
        expected = torch.from_numpy(logits).log_softmax(-1)
        best = expected[len(prompt) - 1 :].max(-1)
        assert ids == best.indices.tolist()
        np.testing.assert_allclose([token.logprob for token in reply.tokens], best.values, atol=5e-4)
        if reply.request.params.prompt_logprobs:
            scores = expected[range(len(prompt) - 1), list(prompt[1:])]
            np.testing.assert_allclose([token.logprob for token in reply.ending.prefill[1:]], scores, atol=5e-4)


class Operations(TorchDispatchMode):
    """Notes every tensor operation, and the names of those that would make a GPU's host wait."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            self.waits.append(name)
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result


class Recording(Operations):
    """Also notes each launch in Triton's interpreter, with the grid and the arguments that it had."""

    def record_launch(self, launch, args, options):
        self.calls.append((launch, args, options, None))


def record_and_replay(step):
    """What a CUDA graph does, on a CPU: a replay runs none of the step's Python, only what it once launched.

    That is torch's operations and, within `interpreted` or `as_on_a_gpu`, Triton's kernels.
    """
    with Recording() as recording:
        output = step()
    if recording.waits:
        raise RuntimeError(f"operation not permitted when stream is capturing: {recording.waits[0]}")

    @torch.no_grad()
    def replay():
        fresh = {}

        def current(value):
            return fresh.get(id(value), value)

        for operation, args, kwargs, result in recording.calls:
            again = operation(*tree_map(current, args), **tree_map(current, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(again), strict=True)
            fresh |= {id(old): new for old, new in pairs if isinstance(old, torch.Tensor)}
        return output.copy_(current(output))

    return replay
