import pytest

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import LoadError
from handrail.core.runner import BLOCK_SIZE, RunnerCapabilities
from handrail.core.settings import Settings
from handrail.engine.cache_manager import Allocation, CacheManager
from handrail.planning.cache_layout import CacheLayout, Capacity

pytestmark = pytest.mark.once


def test_the_cache_takes_what_fits_and_no_more_than_it_could_use():
    assert CacheLayout(1000).size_for(1_600_000, Settings(), 8192) == (100, 0, 0)
    assert CacheLayout(1000).size_for(10**9, Settings(max_batch_size=2), 160) == (20, 0, 0)
    with pytest.raises(LoadError, match="needs 1,000 MB, and 2 MB"):
        CacheLayout(1000).size_for(2_000_000, Settings(cache_tokens=10**6), 8192)


def test_sliding_layers_cost_what_their_windows_need():
    gemma = CacheLayout(8 * 8192, 40 * 8192, sliding_window=1024)  # Gemma 3 12B in 16 bits
    alone = gemma.least_size(131_072, 131_072, max_batch_size=1)
    assert 1024 < alone.num_window_blocks * BLOCK_SIZE < 2048
    size = gemma.size_for(4 << 30, Settings(), 131_072)
    assert gemma.bytes_of(size) <= 4 << 30
    assert size.num_blocks > 2.5 * CacheLayout(48 * 8192).size_for(4 << 30, Settings(), 131_072).num_blocks


@pytest.mark.parametrize("layout", [CacheLayout(64), CacheLayout(16, 48, 100), CacheLayout(64, state_bytes=30_000)])
@pytest.mark.parametrize("length", [40, 333, 1500])
def test_as_many_requests_as_are_said_to_fit_all_run_to_their_end_together(layout, length):
    settings = Settings(speculation=False, prefix_cache=False)
    size = layout.size_for(600_000, settings, 4096)
    count = Capacity.of(size, layout.sliding_window, settings.max_batch_size).requests([length])
    runner = RunnerCapabilities("any", max_batched_tokens=2048, sliding_window=layout.sliding_window, **size._asdict())

    def all_run(count):
        cache = CacheManager(runner, settings)
        texts = [[first] * length for first in range(count)]
        running = []
        for number, text in enumerate(texts):
            running.append(each := Allocation(number, EngineRequest.from_token_ids(text), text))
            if not cache.start(each, cache.match(each)):
                return False
            while each.num_uncomputed_tokens:
                if not cache.make_room(each):
                    return False
                cache.advance(each, each.num_computed_tokens + cache.reserve(each, 1)[0])
        return True

    assert all_run(count)
    assert count == settings.max_batch_size or not all_run(count + 1 + count // 4)


@pytest.mark.parametrize("room", [300 << 20, 4 << 30, 100 << 30])
def test_states_and_blocks_share_the_room(room):
    hybrid = CacheLayout(32_768, state_bytes=50 << 20)
    size = hybrid.size_for(room, Settings(), 32_768)
    assert hybrid.bytes_of(size) <= room
    assert 4 <= size.num_states <= 4 * Settings().max_batch_size
    assert size.num_blocks * BLOCK_SIZE >= 1024
