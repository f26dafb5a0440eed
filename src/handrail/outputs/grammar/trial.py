"""Tries a large grammar in another process first.

llguidance recurses over a grammar, and a stack overflow in it (2,500 chained $refs will do) ends the whole process.
"""

import os
import subprocess
import sys

from handrail.core.errors import EngineError, InputError

SAFE_LENGTH = 8192  # characters: too few to nest deep enough
SECONDS = 10
# Its stack is half of what a thread gets on Linux, so a grammar that passes has room to spare.
_PROGRAM = """
import sys, threading
from llguidance import LLMatcher, LLTokenizer
source = sys.stdin.buffer.read().decode()
threading.stack_size(4 << 20)
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()).start()
"""


def try_apart(source: str, field: str) -> None:
    """Raises only if compiling crashes or takes too long. Any other fault is left for the real compilation to name."""
    if len(source) <= SAFE_LENGTH:
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        ended = subprocess.run(command, input=source.encode(), capture_output=True, timeout=SECONDS, env=environment)
    except subprocess.TimeoutExpired:
        raise InputError(field, f"has a grammar that takes over {SECONDS} s to compile. Simplify it.") from None
    except OSError as error:
        raise EngineError(f"A large grammar is tried in a new process, and none could be started: {error}.") from None
    if ended.returncode:
        raise InputError(field, "has a grammar too deep or too large to compile. Use fewer $refs or properties.")
