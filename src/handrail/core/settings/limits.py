from pydantic import Field

from handrail.core.settings.group import Group
from handrail.core.validation import Positive


class LimitSettings(Group):
    """Limits on one call"""

    max_inputs: Positive = Field(256, description="Most replies that one call may ask for.")
    max_best_of: Positive = Field(8, description="Highest `best_of`.")
    max_stop_sequences: Positive = Field(32, description="Most stop strings, each of up to 256 characters.")
    max_top_tokens: Positive = Field(
        1_000_000, description="Most `top_logprobs` or `top_n_tokens` entries, summed over a call's replies."
    )
