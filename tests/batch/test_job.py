import shutil
from contextlib import closing

import pytest

from handrail import assembly
from handrail.batch import job
from handrail.batch.job import Order, Worker, model_digest, settings_of
from handrail.core.errors import BatchError
from handrail.loading.checkpoint import open_checkpoint
from tests.support.deploy import witnesses
from tests.support.uploads import edit_json, small, upload, upload_adapter, write_tokenizer

PLAN = {"dtype": "float32", "quantize": "none"}


def maker(folder, **settings):
    checkpoint = open_checkpoint(str(folder), settings)
    return {"model": model_digest(checkpoint), "settings": settings_of(checkpoint, PLAN)}


def before(monkeypatch, module, name, event):
    function = getattr(module, name)

    def late(*arguments):
        event()
        return function(*arguments)

    monkeypatch.setattr(module, name, late)


def test_a_model_is_known_by_its_content_and_not_its_place(tmp_path):
    upload(small(), folder := tmp_path / "model")
    seen = [maker(folder)["model"]]
    (folder / "out.jsonl").write_text("a job may write beside the model")
    assert maker(shutil.copytree(folder, tmp_path / "moved"))["model"] == seen[0]
    for change in (
        lambda: upload(small(seed=1), folder),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda: write_tokenizer(folder, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"),
        lambda: edit_json(folder / "generation_config.json", eos_token_id=[2, 3]),
    ):
        change()
        seen.append(maker(folder)["model"])
    assert len(set(seen)) == 5


def test_an_adapter_and_its_base_both_count(tmp_path):
    upload_adapter(adapter := tmp_path / "adapter", base := tmp_path / "base")
    seen = {maker(base)["model"], maker(adapter)["model"]}
    edit_json(adapter / "adapter_config.json", lora_alpha=3)
    seen.add(maker(adapter)["model"])
    upload(small(seed=1), base)
    assert len(seen | {maker(adapter)["model"]}) == 4


def test_only_settings_that_change_answers_are_kept(tmp_path):
    upload(small(), tmp_path)
    speed = {"threads": 1, "max_batch_size": 2, "cache_tokens": 4096, "api_key": "secret", "prefix_cache": False}
    assert maker(tmp_path, **speed, overflow="refuse") == maker(tmp_path)
    (tmp_path / "handrail.toml").write_text('stop = ["x"]')
    assert maker(tmp_path, cache_tokens=64)["settings"].items() >= (PLAN | {"stop": ["x"], "cache_tokens": 64}).items()


def test_a_checkpoint_saved_during_the_load_is_not_taken_for_the_loaded_one(tmp_path, monkeypatch):
    upload(small(), tmp_path / "checkpoint-100")
    witnesses(monkeypatch)
    before(monkeypatch, assembly, "start", lambda: upload(small(seed=1), tmp_path / "checkpoint-200"))
    with closing(Worker(Order(str(tmp_path), {}, None))) as worker:
        assert worker.maker["model"] == maker(tmp_path / "checkpoint-100")["model"] != maker(tmp_path)["model"]


@pytest.mark.parametrize(("module", "moment"), [(job, "model_digest"), (assembly, "start")])
@pytest.mark.parametrize(
    "change",
    [
        lambda folder: upload(small(seed=1), folder),
        lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
        shutil.rmtree,
    ],
    ids=["weights", "config", "deleted"],
)
def test_files_that_change_during_the_load_stop_the_job(tmp_path, monkeypatch, module, moment, change):
    upload(small(), folder := tmp_path / "model")
    witnesses(monkeypatch)
    before(monkeypatch, module, moment, lambda: change(folder))
    with pytest.raises(BatchError, match="changed while it was loading"):
        Worker(Order(str(folder), {}, None))
