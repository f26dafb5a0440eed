"""Runs `check --verify`, which compares the served token ids and logprobs with plain transformers' and peft's.

The reference is loaded from the user's folders by the libraries alone, because it could not reveal a fault in any step
that it shared with Handrail's own loading.
"""

from handrail.check.verify.samples import Served, run_prompts
from handrail.check.verify.verdict import Verification, compare

__all__ = ["Served", "Verification", "compare", "run_prompts"]
