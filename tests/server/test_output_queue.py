"""How outputs reach the event loop when there are many streams."""

import asyncio

import pytest

from handrail.core.output import RequestOutput
from handrail.server.output_queue import LoopWaker, OutputQueue

pytestmark = pytest.mark.once


@pytest.mark.parametrize(("streams", "pauses"), [(1, False), (3, True)])
def test_after_waking_several_streams_the_loop_lets_their_tokens_gather(streams, pauses, monkeypatch):
    monkeypatch.setattr("handrail.server.output_queue._PAUSE_PER_STREAM", 0.1)

    async def main():
        waker = LoopWaker()
        queues, woken = [OutputQueue(waker) for _ in range(streams)], []
        for _ in range(2):
            readers = [asyncio.create_task(queue.get_all(20)) for queue in queues]
            await asyncio.sleep(0)
            for queue in queues:
                queue.put(RequestOutput(text="a"))
            for _ in range(10):
                await asyncio.sleep(0)
            woken.append(readers[0].done())
            assert all(len(outputs) == 1 for outputs in await asyncio.gather(*readers))
        return woken

    assert asyncio.run(main()) == [True, not pauses]
