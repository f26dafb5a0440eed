"""The `await` and `async for` forms, and that every way of giving up frees the engine."""

import asyncio
import itertools
import signal
import threading
from contextlib import aclosing

import pytest

from handrail import EndpointHandler, InputError, evaluate
from handrail.service.worker.remote import RemoteService
from tests.support.server import wait_until

pytestmark = pytest.mark.once
LONG = {"max_new_tokens": 8000, "ignore_eos": True}
PAYLOAD = {"inputs": "Hi", "parameters": LONG}


class Hooked(EndpointHandler):
    def preprocess(self, request):
        return request

    def postprocess_stream(self, request, pieces):
        return pieces


class OwnCall(EndpointHandler):
    def __call__(self, payload):
        return super().__call__(payload)


@pytest.fixture(scope="module", params=["plain", "hooks", "own call", "worker"])
def busy(request, folder, tmp_path_factory):
    """Each kind of handler. Its long requests take thousands of steps unless they are cancelled."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "worker":
            site = tmp_path_factory.mktemp("site")
            monkeypatch.setattr("handrail.handler.endpoint._load", lambda *given: RemoteService(*given, site))
        kind = {"hooks": Hooked, "own call": OwnCall}.get(request.param, EndpointHandler)
        handler = kind(folder, max_batch_size=2, max_queue=4, max_new_tokens=3, cache_tokens=20000)
    with handler:
        yield handler


def sequences(handler):
    stats = handler._service.engine_status().scheduler_stats
    return stats.running + stats.waiting


def steps(handler):
    return handler._service.engine_status().stats.steps


def assert_freed(handler, steps_before):
    """The engine gets idle long before even one of the long requests could have ended."""
    wait_until(lambda: not sequences(handler))
    assert handler._service.engine_status().scheduler_stats.used_tokens == 0
    assert steps(handler) - steps_before < LONG["max_new_tokens"] / 2


async def drain(items):
    return [item async for item in items]


def test_the_async_forms_give_what_the_others_give(busy):
    rows, payload = ["Hi", None, *map(str, range(20))], {"inputs": "Hi"}

    async def main():
        forms = busy.amap(rows), drain(busy.aimap(rows)), busy.acall(payload), drain(busy.astream(payload))
        return [await form for form in forms]

    listed, iterated, reply, pieces = asyncio.run(main())
    assert listed == iterated == busy.map(rows)
    assert reply == busy(payload) and "".join(pieces) == listed[0].text == reply[0]["generated_text"]


@pytest.mark.parametrize(
    "start",
    [
        lambda handler: handler.amap(itertools.repeat("Hi"), **LONG),
        lambda handler: drain(handler.aimap(itertools.repeat("Hi"), **LONG)),
        lambda handler: handler.acall(PAYLOAD),
        lambda handler: drain(handler.astream(PAYLOAD)),
    ],
    ids=["amap", "aimap", "acall", "astream"],
)
def test_cancelling_a_task_frees_the_engine(busy, start):
    async def main():
        task = asyncio.create_task(start(busy))
        while not sequences(busy):  # this loop would never run again if the task blocked it
            assert not task.done()
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    before = steps(busy)
    asyncio.run(main())
    assert_freed(busy, before)
    wait_until(lambda: not any(each.name.startswith("handrail-async") for each in threading.enumerate()))


def test_a_cancellation_that_does_not_wake_the_loop_still_arrives(busy):
    """Jupyter's stop button calls `call_soon` from a signal's handler, which leaves a sleeping loop asleep."""

    def interrupt():
        wait_until(lambda: sequences(busy))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    async def main():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        signal.signal(signal.SIGUSR1, lambda *_: loop.call_soon(task.cancel))
        threading.Thread(target=interrupt).start()
        await busy.amap(["Hi"], **LONG)

    before, previous = steps(busy), signal.getsignal(signal.SIGUSR1)
    try:
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(main())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_freed(busy, before)


def short_then_long():
    return itertools.chain([{"inputs": "Hi", "max_new_tokens": 1500}], itertools.repeat("Hi"))


def test_leaving_a_loop_frees_the_engine(busy):
    before = steps(busy)
    for _ in busy.imap(short_then_long(), **LONG):
        wait_until(lambda: sequences(busy))
        break
    assert_freed(busy, before)


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_leaving_an_async_loop_frees_the_engine(busy, closes):
    async def main():
        if closes:
            async with aclosing(busy.aimap(short_then_long(), **LONG)) as results:
                await anext(results)
        else:
            async for _ in busy.aimap(short_then_long(), **LONG):
                break
        await asyncio.to_thread(assert_freed, busy, before)

    before = steps(busy)
    asyncio.run(main())
    assert not sequences(busy)


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread], ids=["main", "other"])
def test_an_interrupt_frees_the_engine_although_its_traceback_is_kept(busy, receiver):
    """The system gives a signal to any thread. If that is another, the main thread notices only after its wait."""

    def interrupt():
        wait_until(lambda: sequences(busy) and steps(busy) > before + 50)
        signal.pthread_kill(receiver().ident, signal.SIGINT)

    before, previous = steps(busy), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            threading.Thread(target=interrupt).start()
            busy.map(itertools.repeat("Hi"), **LONG)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_freed(busy, before)
    assert kept.tb and busy.map(["Hi"])[0].error is None


def test_neither_the_iterable_nor_a_hook_runs_on_the_event_loop(scripted):
    threads = set()

    class Watching(EndpointHandler):
        def preprocess(self, request):
            threads.add(threading.current_thread())

    def rows():
        threads.add(threading.current_thread())
        yield "Hi"

    async def main():
        await handler.amap(rows())
        await drain(handler.aimap(rows()))
        await drain(handler.astream({"inputs": "Hi"}))
        return handler.map(["Hi"])  # as in a notebook's cell, whose loop is running

    handler, _ = scripted(kind=Watching)
    assert asyncio.run(main())[0].text == "Paris"
    assert threads and threading.current_thread() not in threads


def test_calls_that_are_awaited_together_share_a_batch(scripted):
    async def main():
        model.open.clear()
        replies = asyncio.gather(*(handler.acall({"inputs": "Hi"}) for _ in range(40)))
        await asyncio.to_thread(wait_until, lambda: sequences(handler) == 40)
        model.open.set()
        return await replies

    handler, model = scripted(max_batch_size=40)
    assert [reply["generated_text"] for [reply] in asyncio.run(main())] == ["Paris"] * 40
    assert model.widest > 20


def test_errors_reach_the_coroutine(handler):
    for form in (handler.amap("Hi"), drain(handler.aimap("Hi")), handler.acall({}), drain(handler.astream({}))):
        with pytest.raises(InputError):
            asyncio.run(form)


def test_every_kind_of_handler_can_be_evaluated(busy):
    rows = [{"prompt": "Hi", "completion": busy.map(["Hi"])[0].text}, {"prompt": "Hi", "completion": "No"}]
    found = evaluate(busy, rows)
    assert (found.correct, found.failed) == (1, 0) and (found.loss is None) == isinstance(busy, OwnCall)
