"""`check --verify`: the served model's token ids and logprobs against those of plain transformers and peft.

The reference is loaded from the user's folders by the libraries alone. Whatever it shared with `loading`, it could
not check.
"""

from handrail.check.verify.samples import Served, run_prompts
from handrail.check.verify.verdict import Verification, compare

__all__ = ["Served", "Verification", "compare", "run_prompts"]
