from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from benchmarks import gpu, gpu_models, gpu_parts, gpu_systems
from handrail.bench.workloads import Figure
from handrail.checkpoint.versions import IS_5
from handrail.planning.hardware import named_hardware


def sections(text):
    return {section.partition(":")[0]: section.splitlines()[1:] for section in text.split("\n\n")}


@pytest.fixture
def workers(monkeypatch):
    """The workers so far. They are threads, which need not import torch again."""
    made = []

    def new_worker():
        made.append(ThreadPoolExecutor(1))
        return made[-1]

    monkeypatch.setattr(gpu, "new_worker", new_worker)
    return made


@pytest.mark.once
def test_a_part_runs_alone_in_a_process_of_its_own(tmp_path, capfd):
    assert gpu.main(["mixture", "--tiny", "--output", str(tmp_path / "figures")]) == 0
    printed = capfd.readouterr().out
    assert printed == (tmp_path / "figures").read_text() and list(sections(printed))[1:-1] == ["mixture"]


def test_every_part_runs_on_a_toy_model(workers, capsys):
    assert gpu.main(["--tiny"]) == 0
    found = sections(printed := capsys.readouterr().out)
    assert list(found)[1:-2] == list(gpu_parts.PARTS) and "does not fit" not in printed
    left_out = {"int4", "int4-more"} if not find_spec("bitsandbytes") else set()
    left_out |= set() if IS_5 else {"transformers"}
    for name, part in gpu_parts.PARTS.items():
        titles = {line[:34].rstrip() for line in found[name] if line.endswith("tokens/s")} - {"  with speculation"}
        assert titles == (set() if name in left_out else {workload.title for workload in part.workloads})
    *_, verdicts, _ = found.values()
    for target, verdict in zip(gpu.TARGETS, verdicts, strict=True):
        assert verdict.startswith("NOT MEASURED" if left_out & {*target.parts} else ("MET", "MISSED"))
    assert "Targets (not on the whole of Llama-3.1-8B" in printed


def test_a_failure_costs_only_its_own_figures_and_the_earlier_ones_are_already_written(workers, tmp_path, monkeypatch):
    written, time = [], gpu_systems.Handrail.time

    def fail_at_32(system, prompts, *rest):
        return 1 / 0 if len(prompts) == 32 else time(system, prompts, *rest)

    def exhaust(model):
        written.append((tmp_path / "figures").read_text())
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(gpu_systems.Handrail, "time", fail_at_32)
    monkeypatch.setitem(gpu_parts.PARTS, "int8", gpu_parts.PARTS["int8"]._replace(form=exhaust))
    monkeypatch.setitem(gpu_parts.PARTS, "int4", gpu_parts.PARTS["int4"]._replace(needs="no_such_package"))
    assert gpu.main(["lora", "int4", "int8", "16-bit", "--tiny", "--output", str(tmp_path / "figures")]) == 1
    found = sections((tmp_path / "figures").read_text())
    assert list(found)[1:-2] == ["16-bit", "int8", "int4", "lora"] and len(workers) == 3
    assert sections(written[0])["16-bit"] == found["16-bit"]
    at_32, at_128 = (line for line in found["16-bit"] if line.startswith(("Decoding, 32", "Decoding, 128")))
    assert "failed: ZeroDivisionError" in at_32 and at_128.endswith("tokens/s")
    assert "CUDA out of memory" in found["int8"][0] and found["int8"][1].startswith("NOT MEASURED")
    assert found["int4"][0] == "Left out, as it needs no_such_package."
    assert found["lora"][-1].startswith(("MET", "MISSED"))


@pytest.mark.once
def test_the_run_goes_on_after_its_worker_dies(workers, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "run_part", mock.Mock(side_effect=BrokenProcessPool("killed")))
    assert gpu.main(["targets", "--tiny"]) == 1
    assert capsys.readouterr().out.count("failed: BrokenProcessPool") == len(gpu_parts.DECIDING_PARTS)


@pytest.mark.once
@pytest.mark.parametrize(("factor", "verdict"), [(1.01, "MET "), (0.99, "MISSED ")])
def test_each_target_is_decided_at_its_threshold(factor, verdict):
    speeds = {
        "16-bit": {
            "bandwidth_share": 80 * factor,
            "decode": 100,
            "decode_32": 600 * factor,
            "decode_128": 800 * factor,
        },
        "int8": {"decode": 150 * factor},
        "int4": {"decode": 190 * factor},
        "lora": {"decode": 85 * factor},
        "transformers": {"decode_32": 300, "decode_128": 400},
    }
    results = {part: {name: Figure(name, "", it, "") for name, it in own.items()} for part, own in speeds.items()}
    assert all(target.verdict(results).startswith(verdict) for target in gpu.TARGETS)


@pytest.mark.parametrize(("card", "llama", "mixture"), [("t4", 18, 7), ("l4", 32, 13), ("h100", 32, 48)])
def test_a_card_gets_the_layers_that_it_has_room_for(card, llama, mixture):
    free = named_hardware(card).gpus[0].free
    assert (gpu_models.LLAMA.layers_that_fit(free), gpu_models.MIXTURE.layers_that_fit(free)) == (llama, mixture)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["int2"], "no part int2"), (["--layers", "0"], "at least 1"), (["--output", "."], "cannot be written")],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, problem, capsys):
    with pytest.raises(SystemExit):
        gpu.main(["--tiny", *arguments])
    assert problem in capsys.readouterr().err
