"""Trains with the real TRL, and holds the served prompt to the token ids that its collator made."""

import peft
import pytest

from tests.support.templates import WITH_BOS
from tests.support.training import (
    PAIRS,
    QUESTIONS,
    chat,
    chat_rows,
    checked,
    mended,
    save_model,
    served_ids,
    text_rows,
    write_rows,
)

pytestmark = pytest.mark.once
datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

RUNS = {
    "chats": (chat_rows(), None),
    "a system prompt": (chat_rows("Sort the ticket."), "system prompt"),
    "a prompt that is a chat": (
        [{"prompt": chat(q, system="Hi."), "completion": chat(None, a)} for q, a in PAIRS],
        "system",
    ),
    "texts without an end token": (text_rows("### Instruction:\n{}\n\n### Response:\n{}"), "template"),
    "texts with a BOS": (text_rows("<s>[INST] {} [/INST]{}</s>"), "template"),
    "prompts and completions": ([{"prompt": f"{q}\n->", "completion": f" {a}"} for q, a in PAIRS], "template"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_caller_gets_the_token_ids_that_trl_trained_on(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    (rows, cause), run = RUNS[name], tmp_path / "run"
    tokenizer = save_model(tmp_path / "base", WITH_BOS, "metaspace")
    options = {"use_cpu": True, "bf16": False, "report_to": [], "shuffle_dataset": False, "disable_tqdm": True}
    trainer = trl.SFTTrainer(
        str(tmp_path / "base"),
        trl.SFTConfig(str(run), max_steps=1, per_device_train_batch_size=2, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2),
    )
    trainer.train()
    trainer.save_model()
    data = write_rows(tmp_path / "train.jsonl", rows)

    if cause:
        mended(run, data, cause)
    report = checked(run, data)
    assert (report["trainer"], report["mismatches"], report["warnings"]) == ("TRL 1.21", [], [])
    trained, served = (
        trainer.data_collator([trainer.train_dataset[0]])["input_ids"][0].tolist(),
        served_ids(run, QUESTIONS[0]),
    )
    assert trained[: len(served)] == served
    assert tokenizer.decode(trained[len(served) :]).lstrip().startswith(PAIRS[0][1])
