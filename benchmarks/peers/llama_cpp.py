"""llama.cpp through its C interface, as llama-cpp-python compiles it for this CPU."""

import ctypes

import llama_cpp as ll
import numpy as np

from benchmarks.peers.stepping import time_steps
from handrail.export.gguf.architecture import describe_architecture
from handrail.export.gguf.encoding import EncodedWeights
from handrail.export.gguf.file import write_file
from handrail.opening.checkpoint import open_checkpoint

_BATCH = 4096
_SILENCE = ll.llama_log_callback(lambda *_: None)


class LlamaCpp:
    def __init__(self, folder, threads, kind, scratch):
        file = converted(folder, kind, scratch)
        ll.llama_backend_init()
        self._vocab_size = open_checkpoint(str(folder), {}).vocab_size
        self._threads = threads
        self._model = ll.llama_model_load_from_file(bytes(file), ll.llama_model_default_params())
        self._batch = ll.llama_batch_init(_BATCH, 0, 1)
        self._contexts = {}

    def time(self, prompts, new_tokens):
        """Return the better speed with and without flash attention, which on a CPU wins only some workloads."""
        plain, flash = (self._time(self._context(len(prompts), on), prompts, new_tokens) for on in (False, True))
        return type(plain)(
            min(plain.first_token, flash.first_token), max(plain.decoded_a_second, flash.decoded_a_second)
        )

    def logits(self, ids):
        return self._decode(self._context(1, False), [(0, at, token, True) for at, token in enumerate(ids)]).copy()

    def close(self):
        for context in self._contexts.values():
            ll.llama_free(context)
        ll.llama_batch_free(self._batch)
        ll.llama_model_free(self._model)

    def _time(self, context, prompts, new_tokens):
        length, tokens = len(prompts[0]), []

        def read():
            rows = [(s, at, token, at == length - 1) for s, ids in enumerate(prompts) for at, token in enumerate(ids)]
            tokens[:] = self._decode(context, rows).argmax(axis=1).tolist()

        def step():
            nonlocal length
            rows = [(sequence, length, token, True) for sequence, token in enumerate(tokens)]
            tokens[:] = self._decode(context, rows).argmax(axis=1).tolist()
            length += 1

        return time_steps(read, step, len(prompts), new_tokens)

    def _context(self, sequences, flash):
        """Return a context for this many sequences, with an empty KV cache."""
        if (sequences, flash) not in self._contexts:
            options = ll.llama_context_default_params()
            options.n_ctx, options.n_batch, options.n_seq_max = 4096, _BATCH, sequences
            options.n_threads = options.n_threads_batch = self._threads
            options.flash_attn_type = int(flash)
            self._contexts[sequences, flash] = ll.llama_init_from_model(self._model, options)
        context = self._contexts[sequences, flash]
        ll.llama_memory_clear(ll.llama_get_memory(context), False)
        return context

    def _decode(self, context, rows):
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := ll.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(ll.llama_get_logits(context), (sum(row[3] for row in rows), self._vocab_size))


def converted(folder, kind, scratch):
    """Return the model's GGUF file of this kind, which is written to `scratch` unless it is there."""
    ll.llama_log_set(_SILENCE, ctypes.c_void_p())
    file = scratch / f"{kind}.gguf"
    if file.exists():
        return file
    if kind == "F16":
        _write_gguf(folder, file)
    else:
        options = ll.llama_model_quantize_default_params()
        options.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if ll.llama_model_quantize(bytes(converted(folder, "F16", scratch)), bytes(file), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return file


def _write_gguf(folder, file):
    """Write an F16 file with `handrail export`'s converter, and no tokenizer, as every system is given token ids."""
    checkpoint = open_checkpoint(str(folder), {"dtype": "float16"}).download()
    architecture = describe_architecture(checkpoint)
    write_file(file, architecture, EncodedWeights(checkpoint, architecture), {"tokenizer.ggml.model": "none"})
