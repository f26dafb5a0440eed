"""ik_llama.cpp, timed by its own `llama-batched-bench`, which samples nothing and makes no text."""

import os
import shutil
import subprocess
import tempfile

from benchmarks.peers.llama_cpp import converted
from handrail.bench.local import Speed

# Repacking into its own interleaved formats, and huge pages, helped in every case that was tried.
_ALWAYS = ("--run-time-repack", "--transparent-huge-pages")
_LIGHT_CACHE = ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")


class IkLlamaCpp:
    def __init__(self, folder, threads, kind, scratch, program):
        program, model = map(os.path.abspath, (shutil.which(program) or program, converted(folder, kind, scratch)))
        self._command = [program, "--model", model, "--threads", threads, *_ALWAYS]
        self._modes = [(), ("--no-flash-attn",) if kind.endswith("F16") else _LIGHT_CACHE]

    def time(self, prompts, new_tokens):
        """Return the better speed of two modes. With rounded weights, the second has an 8-bit KV cache."""
        speeds = [self._time(mode, len(prompts), len(prompts[0]), new_tokens) for mode in self._modes]
        return Speed(min(each.first_token for each in speeds), max(each.decoded_a_second for each in speeds))

    def close(self):
        """Do nothing, as each timing has its own process."""

    def _time(self, mode, sequences, length, new_tokens):
        # A short run comes first, so that the timed one finds its memory in place.
        sizes = ("-c", 4096, "-npp", f"8,{length}", "-ntg", max(1, new_tokens - 1), "-npl", sequences)
        command = [str(word) for word in (*self._command, *mode, *sizes)]
        with tempfile.TemporaryDirectory() as place:  # it writes a log into its working directory
            output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, cwd=place)
        *_, row = (line.split("|")[1:] for line in output.splitlines() if line.startswith("|"))
        return Speed(sequences * length / float(row[5]), float(row[7]))
