from typing import Literal

from pydantic import Field

from handrail.core.settings.group import Group
from handrail.core.validation import Positive


class EngineSettings(Group):
    """Engine"""

    runner: Literal["auto", "fused", "packed", "sequential"] = Field("auto", description="What runs the model.")
    threads: Positive | None = Field(None, description="CPU threads. Unset: the cores that the CPU quota allows.")
    compile: bool = Field(False, description="Add `torch.compile` to the `packed` runner's decoding step.")
    max_batch_size: Positive = Field(64, description="Most sequences generating at once.")
    max_queue: Positive = Field(1024, description="Most sequences waiting their turn. More are refused as overload.")
    cache_tokens: Positive | None = Field(None, description="Size of the KV cache. Unset: from the free memory.")
    prefix_cache: bool = Field(True, description="Compute a shared start of prompts once.")
    prefix_cache_tokens: Positive | None = Field(
        None, description="Most tokens kept from finished requests. Unset: 8,192 on a CPU, the whole cache on a GPU."
    )
    speculation: bool = Field(True, description="Check drafted tokens several at a time. Changes no answer.")
