"""`check --verify`: the served model's token ids and logprobs against those of plain transformers and peft.

The reference is loaded from the user's folders by the libraries alone. It could not check any step that it
shared with Handrail's own loading.
"""

from handrail.check.verify.samples import Served, run_prompts
from handrail.check.verify.verdict import Verification, compare

__all__ = ["Served", "Verification", "compare", "run_prompts"]
