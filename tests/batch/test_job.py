import json
import shutil
from contextlib import closing

import pytest

from handrail.batch.identity import JobFiles
from handrail.batch.model import JobModel, settings_of
from handrail.batch.spec import JobSpec
from handrail.core.errors import BatchError
from handrail.opening.checkpoint import open_checkpoint
from handrail.service import assembly
from tests.support.batch import run_on, write_jsonl
from tests.support.deploy import witnesses, write_files
from tests.support.uploads import edit_json, edit_tensors, small, upload, upload_adapter, write_tokenizer
from tests.support.vision import Oracle

PLAN = {"dtype": "float32", "quantize": "none"}


def provenance(folder, **settings):
    checkpoint = open_checkpoint(str(folder), settings)
    return JobFiles(checkpoint, checkpoint.adapters).digests() | {"settings": settings_of(checkpoint, PLAN)}


def before(monkeypatch, module, name, event):
    function = getattr(module, name)

    def late(*arguments):
        event()
        return function(*arguments)

    monkeypatch.setattr(module, name, late)


def test_a_model_is_known_by_its_content_and_not_its_place(tmp_path):
    upload(small(), folder := tmp_path / "model")
    seen = [provenance(folder)["model"]]
    (folder / "out.jsonl").write_text("a job may write beside the model")
    assert provenance(shutil.copytree(folder, tmp_path / "moved"))["model"] == seen[0]
    for change in (
        lambda: upload(small(seed=1), folder),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda: write_tokenizer(folder, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"),
        lambda: edit_json(folder / "generation_config.json", eos_token_id=[2, 3]),
    ):
        change()
        seen.append(provenance(folder)["model"])
    assert len(set(seen)) == 5


def test_an_adapter_and_its_base_both_count(tmp_path):
    upload_adapter(adapter := tmp_path / "adapter", base := tmp_path / "base")
    seen = {provenance(base)["model"], provenance(adapter)["model"]}
    edit_json(adapter / "adapter_config.json", lora_alpha=3)
    seen.add(provenance(adapter)["model"])
    upload(small(seed=1), base)
    assert len(seen | {provenance(adapter)["model"]}) == 4


class Silent:
    """A stand-in model that answers every row with empty text, for tests of what a job records about its model."""

    @staticmethod
    def answer(rows):
        yield from ((row, {"generated_text": ""}) for row in rows)


def run_with(record, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": "Hi"}])
    return run_on(Silent, source, tmp_path / "out.jsonl", provenance=record)


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    """Return a training run's folder, which has the processor above a sharded vision-language checkpoint."""
    oracle = Oracle("llava", run := tmp_path_factory.mktemp("run"))
    oracle.model.save_pretrained(run / "checkpoint-5", max_shard_size="20KB")
    (run / "model.safetensors").unlink()
    return run


def nudge_the_tower(run):
    places = json.loads((run / "checkpoint-5/model.safetensors.index.json").read_text())["weight_map"]
    with_text = {file for name, file in places.items() if "vision" not in name}
    shard = min(set(places.values()) - with_text)
    edit_tensors(run / "checkpoint-5" / shard, lambda tensors: {name: value + 1 for name, value in tensors.items()})


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda run: edit_json(run / "preprocessor_config.json", do_normalize=False), "preprocessor_config.json"),
        (lambda run: edit_json(run / "processor_config.json", patch_size=8), "processor_config.json"),
        (lambda run: edit_json(run / "chat_template.json", chat_template="{{ 1 }}"), "chat_template.json"),
        (lambda run: edit_json(run / "tokenizer_config.json", bos_token="<unk>"), "tokenizer_config.json"),
        (lambda run: write_files(run, {"args.json": '{"template": "x", "system": "Be brief."}'}), "args.json"),
        (nudge_the_tower, "model-0"),
    ],
)
def test_a_job_does_not_resume_once_any_file_of_the_model_has_changed(seer, tmp_path, change, named):
    run = shutil.copytree(seer, tmp_path / "run")
    run_with(provenance(run), tmp_path)
    write_files(run, {"README.md": "Better words", "checkpoint-5/optimizer.pt": "state", "train.jsonl": "{}"})
    assert run_with(provenance(run), tmp_path).resumed_after == 1
    change(run)
    with pytest.raises(BatchError, match=f"the model is another one.*these files differ: {named}"):
        run_with(provenance(run), tmp_path)


@pytest.mark.once
def test_a_job_that_listed_no_files_is_checked_as_it_was_and_then_lists_them(tmp_path):
    upload(small(), folder := tmp_path / "model")
    record = provenance(folder)
    run_with(record["old_digests"] | {"settings": record["settings"]}, tmp_path)
    stored = (file := tmp_path / "out.jsonl.resume").read_bytes()
    upload(small(seed=1), tmp_path / "other")
    with pytest.raises(BatchError, match="the model is another one"):
        run_with(provenance(tmp_path / "other"), tmp_path)
    assert file.read_bytes() == stored
    assert run_with(record, tmp_path).resumed_after == 1
    edit_json(folder / "tokenizer_config.json", bos_token="<unk>")
    with pytest.raises(BatchError, match="tokenizer_config.json"):
        run_with(provenance(folder), tmp_path)


@pytest.mark.once
def test_the_modules_that_a_handler_imports_count(tmp_path):
    upload(small(), tmp_path)
    write_files(tmp_path, {"mine.py": "import rules", "rules.py": "A = 1"})
    checkpoint = open_checkpoint(str(tmp_path), {})
    run_with(JobFiles(checkpoint, [], tmp_path / "mine.py").digests() | {"settings": {}}, tmp_path)
    write_files(tmp_path, {"rules.py": "A = 2"})
    with pytest.raises(BatchError, match="these files differ: rules.py"):
        run_with(JobFiles(checkpoint, [], tmp_path / "mine.py").digests() | {"settings": {}}, tmp_path)


READS_AND_WRITES = """
HERE = Path(__file__).parent
SEEN = HERE / "seen.jsonl"
def note(file, text):
    file.write_text(text)
class EndpointHandler:
    def __init__(self, path):
        file = Path(path) / "labels.json"
        self.labels, self.rules = file.read_text(), open(HERE / "data/rules.txt").read()
        self.cache, self.earlier = sqlite3.connect(HERE / "cache.db"), ["out.jsonl", "out.jsonl.resume", "handrail.zip"]
    def postprocess(self, request, text):
        file = HERE / "last.txt"
        note(file, self.labels)
        json.dump(self.rules, SEEN.open("a"))
        elsewhere("calls.log", "made.bin")
"""


@pytest.mark.once
@pytest.mark.parametrize("data", ["model/labels.json", "data/rules.txt"])
def test_the_data_that_a_handler_reads_counts_and_what_it_writes_does_not(tmp_path, data):
    upload(small(), tmp_path / "model")
    written = ["seen.jsonl", "cache.db", "last.txt", "calls.log", "handrail.zip"]
    files = dict.fromkeys(["model/labels.json", "data/rules.txt", *written], "1")
    write_files(tmp_path, files | {"mine.py": READS_AND_WRITES, "out.jsonl": ""})
    checkpoint = open_checkpoint(str(tmp_path / "model"), {})

    def run():
        run_with(JobFiles(checkpoint, [], tmp_path / "mine.py").digests() | {"settings": {}}, tmp_path)

    run()
    write_files(tmp_path, dict.fromkeys([*written, "made.bin"], "2"))
    run()
    for change in (lambda file: file.write_text("2"), lambda file: file.unlink()):
        change(tmp_path / data)
        with pytest.raises(BatchError, match=f"names differ: {data.partition('/')[2]}. To"):
            run()


def test_only_settings_that_change_answers_are_kept(tmp_path):
    upload(small(), tmp_path)
    speed = {"threads": 1, "max_batch_size": 2, "cache_tokens": 4096, "api_key": "secret", "prefix_cache": False}
    assert provenance(tmp_path, **speed, overflow="refuse") == provenance(tmp_path)
    (tmp_path / "handrail.toml").write_text('stop = ["x"]')
    assert (
        provenance(tmp_path, cache_tokens=64)["settings"].items()
        >= (PLAN | {"stop": ["x"], "cache_tokens": 64}).items()
    )


def test_a_checkpoint_saved_during_the_load_is_not_taken_for_the_loaded_one(tmp_path, monkeypatch):
    upload(small(), tmp_path / "checkpoint-100")
    witnesses(monkeypatch)
    before(monkeypatch, assembly, "start", lambda: upload(small(seed=1), tmp_path / "checkpoint-200"))
    with closing(JobModel(JobSpec(str(tmp_path), {}, None))) as worker:
        assert (
            worker.provenance["model"]
            == provenance(tmp_path / "checkpoint-100")["model"]
            != provenance(tmp_path)["model"]
        )


@pytest.mark.parametrize(("module", "moment"), [(JobFiles, "digests"), (assembly, "start")])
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
        JobModel(JobSpec(str(folder), {}, None))
