"""llama.cpp through its C interface, as llama-cpp-python compiles it for this CPU. For Llama and GraniteMoE only."""

import ctypes
import json

import gguf
import llama_cpp as ll
import numpy as np

from benchmarks.peers.stepping import time_steps
from handrail.repo.stored import as_float32
from handrail.repo.tensor_files import tensors_in

_BATCH = 2048
_SILENCE = ll.llama_log_callback(lambda *_: None)


class LlamaCpp:
    def __init__(self, folder, threads, kind, scratch):
        ll.llama_log_set(_SILENCE, ctypes.c_void_p())
        ll.llama_backend_init()
        self._vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
        self._threads = threads
        self._model = ll.llama_model_load_from_file(
            bytes(_converted(folder, kind, scratch)), ll.llama_model_default_params()
        )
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


def _converted(folder, kind, scratch):
    file = scratch / f"{kind}.gguf"
    if file.exists():
        return file
    if kind == "F16":
        _write_gguf(folder, file)
    else:
        options = ll.llama_model_quantize_default_params()
        options.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if ll.llama_model_quantize(bytes(_converted(folder, "F16", scratch)), bytes(file), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return file


def _write_gguf(folder, file):
    """Convert a checkpoint to an F16 GGUF file. It has no tokenizer, because every system is given token ids."""
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    counts = {
        "vocab_size": "vocab_size",
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }
    family, scales = config["model_type"], {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
    if family == "granitemoe":
        counts |= {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
        scales |= {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
        scales |= {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    out = gguf.GGUFWriter(file, family)
    for key, name in counts.items():
        out.add_uint32(f"{family}.{key}", config[name])
    for key, name in scales.items():
        out.add_float32(f"{family}.{key}", config[name])
    out.add_float32(f"{family}.rope.freq_base", config.get("rope_parameters", config)["rope_theta"])
    out.add_string("tokenizer.ggml.model", "none")

    # RoPE pairs dimension d with d + half a head in transformers, and with its neighbour in llama.cpp.
    paired = np.arange(head_size).reshape(2, -1).T.ravel()
    architecture = gguf.MODEL_ARCH.LLAMA if family == "llama" else gguf.MODEL_ARCH.GRANITE_MOE
    renamed = gguf.TensorNameMap(architecture, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, stored in tensors_in(shard).items():
            array = as_float32(stored.read())
            if ".q_proj." in name or ".k_proj." in name:
                array = array.reshape(-1, head_size, array.shape[1])[:, paired].reshape(array.shape)
            if ".input_linear." in name:  # the experts' gate and up projections, which llama.cpp keeps apart
                names = (f"blk.{name.split('.')[2]}.ffn_{part}_exps" for part in ("gate", "up"))
                parts = dict(zip(names, np.split(array, 2, axis=1), strict=True))
            else:
                parts = {renamed.get_name(name.removesuffix(".weight")): array}
            for target, part in parts.items():
                stays = part.ndim == 1 or ".router." in name
                out.add_tensor(f"{target}.weight", part if stays else part.astype(np.float16))
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        write()
