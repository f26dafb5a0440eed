"""ONNX Runtime GenAI, on a model made by its own builder."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime_genai as genai

from benchmarks.peers.stepping import time_steps


class OnnxGenAI:
    def __init__(self, folder, threads, precision, scratch):
        built = scratch / f"onnx-{precision}"
        if not (built / "genai_config.json").exists():
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
            places = ["-i", folder, "-o", built, "-c", scratch / "onnx-cache"]
            subprocess.run([*command, *places, "--extra_options", "hf_token=false"], check=True, capture_output=True)
        config = genai.Config(str(built))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)

    def time(self, prompts, new_tokens):
        generator = self._generator(len(prompts), len(prompts[0]) + new_tokens + 1)

        def read():
            generator.append_tokens(np.array(prompts, np.int32))
            generator.generate_next_token()

        return time_steps(read, generator.generate_next_token, len(prompts), new_tokens)

    def logits(self, ids):
        generator = self._generator(1, len(ids) + 1)
        generator.append_tokens(np.array([ids], np.int32))
        return generator.get_output("logits")[0]

    def close(self):
        del self._model

    def _generator(self, sequences, length):
        options = genai.GeneratorParams(self._model)
        options.set_search_options(batch_size=sequences, min_length=length, max_length=length, do_sample=False)
        return genai.Generator(self._model, options)
