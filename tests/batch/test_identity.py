import shutil

from handrail.batch.identity import maker_of
from handrail.loading.checkpoint import open_checkpoint
from tests.support.uploads import edit_json, small, upload, upload_adapter, write_tokenizer

PLAN = {"dtype": "float32", "quantize": "none"}


def maker(folder, **settings):
    return maker_of(open_checkpoint(str(folder), settings), PLAN)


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
