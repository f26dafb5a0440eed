import threading
import time
from contextlib import ExitStack, closing

import pytest

from handrail.bulk.answers import answer
from handrail.core.cancellation import Cancelled, check_cancelled
from handrail.core.errors import EngineError, OverloadedError
from handrail.core.runner import RunnerOutput
from handrail.data.rows import Row
from handrail.protocols.handler import to_reply
from handrail.service.hooks.methods import Hooks
from handrail.service.hooks.service import HookedService
from tests.support.batch import read_csv, run_on, write_jsonl
from tests.support.requests import parse_payload
from tests.support.scripted import scripted
from tests.support.server import wait_until
from tests.support.uploads import write_tokenizer

pytestmark = pytest.mark.once


def rows_of(*payloads):
    return [Row(number, {}, payload) for number, payload in enumerate(payloads, 1)]


def replies_to(service, *payloads, seed=0):
    return [reply for _, reply in answer(service, rows_of(*payloads), seed)]


@pytest.fixture
def small_engine(tmp_path):
    from transformers import PreTrainedTokenizerFast

    write_tokenizer(tmp_path)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    service, runner = scripted(tokenizer, max_batch_size=2, max_queue=2, max_new_tokens=2)
    with closing(service):
        yield service, runner


def test_a_row_gets_the_handlers_reply(worker):
    service = worker._service
    payloads = [{"inputs": "Hi"}, {"inputs": "Hi", "parameters": {"temperature": 1, "seed": 0, "max_new_tokens": 9}}]
    queries = [parse_payload(payload, service.settings)[0] for payload in payloads]
    completions = service.generate(queries)
    expected = [
        to_reply(one.params, output, service.settings) for one, output in zip(queries, completions, strict=True)
    ]
    assert replies_to(service, *payloads) == expected


def test_rows_with_no_seed_differ_from_each_other_and_repeat_from_run_to_run(worker):
    same = [{"inputs": ["Hi", "Hi"], "parameters": {"temperature": 1, "details": True}}] * 2
    first, again, other = (replies_to(worker._service, *same, seed=seed) for seed in (0, 0, 1))
    assert first == again  # though the second run found the prompts in the cache
    assert len({one["generated_text"] for reply in first + other for one in reply["replies"]}) == 8


def test_csv_has_a_column_for_everything_that_a_reply_holds(worker, tmp_path):
    rows = [{"inputs": "a", "id": 1}, {"inputs": ["b"]}, {"inputs": "c", "top_n_tokens": 1, "late": 2}, {"inputs": 5}]
    summary = run_on(worker, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.csv")
    plain, listed, detailed, bad = read_csv(tmp_path / "out.csv")
    assert (plain["id"], plain["generated_tokens"], detailed["late"]) == ("1", "4", "2")
    assert "generated_text" in listed["replies"] and "top_tokens" in detailed["details"]
    assert bad["error"].startswith("inputs: should be a string")
    assert (summary.counts.errors, summary.generated_tokens) == (1, 12)


def test_the_engine_stays_full(worker):
    totals = worker._service.engine.stats
    steps, sequences = totals.steps, totals.sequence_steps
    replies_to(worker._service, *({"inputs": f"Row {n}", "max_new_tokens": 16} for n in range(128)))
    assert (totals.sequence_steps - sequences) / (totals.steps - steps) > 16


def test_a_slow_row_lets_only_so_many_pass_and_a_small_queue_fails_none(small_engine):
    service, runner = small_engine
    taken, run = [], runner.run

    def slowly(works):
        time.sleep(0.01 if len(taken) <= 4 else 0)  # or the slow row may end before a busy machine submits the next
        return run(works)

    runner.run = slowly
    rows = rows_of({"inputs": "a", "max_new_tokens": 400, "ignore_eos": True}, *[{"inputs": "b"}] * 150)
    replies = answer(service, (taken.append(row) or row for row in rows), 0)
    assert next(replies)[1]["generated_tokens"] == 400
    assert 4 < len(taken) <= 64
    assert [(row.number, "error" in reply) for row, reply in replies] == [(n, False) for n in range(2, 152)]


def test_stopping_cancels_the_rest(small_engine):
    service, runner = small_engine
    replies = answer(service, rows_of({"inputs": "a"}, {"inputs": "b", "max_new_tokens": 4000, "ignore_eos": True}), 0)
    next(replies)
    replies.close()
    wait_until(lambda: not service.engine.scheduler_stats.running)
    assert runner.steps < 4000


def test_one_failure_is_that_rows_and_a_broken_engine_stops_the_job(small_engine):
    service, runner = small_engine
    run, failure = runner.run, RunnerOutput(error=RuntimeError("device fault"))
    runner.run = lambda works: [
        failure if work.request.params.max_new_tokens == 3 else run([work])[0] for work in works
    ]
    failed, fine = replies_to(service, {"inputs": "a", "max_new_tokens": 3}, {"inputs": "b"})
    assert "device fault" in failed["error"] and "error" not in fine
    runner.run = lambda works: [failure] * len(works)
    with pytest.raises(EngineError, match="same command to resume"):
        replies_to(service, {"inputs": "a"})


def test_a_row_that_finds_no_room_for_its_images_waits(small_engine):
    service, _ = small_engine
    prepare, turns = service.prepare, iter(range(99))

    def crowded(requests):
        if next(turns) % 2:
            raise OverloadedError("full")
        return prepare(requests)

    service.prepare = crowded
    replies = replies_to(service, *({"inputs": "a" * count} for count in (1, 2, 3)))
    assert [reply["input_length"] - replies[0]["input_length"] for reply in replies] == [0, 1, 2]


def test_an_overridden_call_answers_in_order_and_stopping_cancels_it(small_engine):
    service, _ = small_engine
    second_answered, third_began, third_ended = (threading.Event() for _ in range(3))

    def call(payload):
        if payload["inputs"] == "a":
            assert second_answered.wait(20) and third_began.wait(20)
        elif payload["inputs"] == "b":
            second_answered.set()
        else:
            third_began.set()
            try:
                wait_until(check_cancelled)
            except Cancelled:
                third_ended.set()
        return {"said": payload["inputs"]}

    with ExitStack() as cleanup:
        hooked = HookedService(service, Hooks(cleanup.close, call), cleanup)
        replies = answer(hooked, rows_of(*({"inputs": text} for text in "abc")), 0)
        assert [next(replies)[1]["said"] for _ in range(2)] == ["a", "b"]
        replies.close()
        assert third_ended.wait(20)
