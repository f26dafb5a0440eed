import json
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from handrail.bench import local
from handrail.bench.workloads import GPU_WORKLOADS, SPECULATION_WORKLOADS
from handrail.cli.app import app
from handrail.core.errors import EngineError
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.service.assembly import load_service
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once
PACKED = {"runner": "packed"}
ON_A_CPU = ["start_up", "first_token", "decode", "decode_4", "decode_16", "long_context", "prompt"]
MEMORY = ["peak_memory", "bandwidth", "bandwidth_share"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    upload(small(max_position_embeddings=4096, num_hidden_layers=1), path := tmp_path_factory.mktemp("private-name"))
    return str(path)


@pytest.fixture(autouse=True)
def little_to_read(monkeypatch):
    monkeypatch.setattr(local, "_SIZE", 1 << 22)


def measured(folder, **settings):
    figures = []
    about = local.measure(folder, PACKED | settings, 1, figures.append)
    return {figure.name: figure for figure in figures}, about


def test_a_gpu_gets_the_benchmarks_workloads_and_a_report(folder, monkeypatch):
    monkeypatch.setattr(local, "_is_gpu", lambda device: True)
    figures, about = measured(folder, system_prompt="A secret.")
    ends = ("", "_drafted", "_gain", "_acceptance")
    speculation = [workload.name + end for workload in SPECULATION_WORKLOADS for end in ends]
    assert list(figures) == [*ON_A_CPU, *(workload.name for workload in GPU_WORKLOADS), *MEMORY, *speculation]
    assert all(figure.value is not None and str(figure) in about["report"] for figure in figures.values())
    assert figures["repeating_acceptance"].value == 100 and figures["varied_acceptance"].value < 50
    assert f"Plan: {about['plan']}; runner packed" in about["report"] and "Model: llama" in about["report"]
    assert "private-name" not in about["report"] and "secret" not in about["report"]


def test_on_a_gpu_a_given_batch_size_is_kept_and_a_failure_costs_one_figure(folder, monkeypatch):
    time_service = local.time_service

    def fail_at_4(service, prompts, *rest):
        if len(prompts) == 4:
            raise EngineError("The GPU ran out of memory.")
        return time_service(service, prompts, *rest)

    monkeypatch.setattr(local, "_is_gpu", lambda device: True)
    monkeypatch.setattr(local, "time_service", fail_at_4)
    figures, _ = measured(folder, max_batch_size=16, max_input_tokens=100)
    assert str(figures["decode_4"]).endswith("failed: The GPU ran out of memory.") and figures["decode_16"].value > 0
    assert str(figures["decode_32"]).endswith("does not fit the limits")


def test_a_cpu_gets_no_more_than_its_own_workloads(folder):
    assert list(measured(folder, max_input_tokens=100)[0]) == ON_A_CPU + MEMORY


def test_a_draft_model_is_compared_on_prose(folder):
    figures, _ = measured(folder, draft_model=folder, max_input_tokens=100)
    assert list(figures)[-4:] == ["prose", "prose_drafted", "draft_gain", "draft_acceptance"]
    assert figures["prose"].value > 0 and figures["prose_drafted"].value > 0


def test_one_text_repeats_and_the_other_has_recurring_words_in_no_order(folder):
    replies = []
    with closing(load_service(folder, PACKED)) as service:
        for workload in SPECULATION_WORKLOADS:
            params = workload.params(service.info.vocab_size, 0).replace(max_new_tokens=128)
            replies.append([token.id for token in service.generate([Request(TokenIds((5,)), params)])[0].tokens])
    repeating, varied = replies
    assert len(set(repeating)) == 1
    assert 20 < len(set(varied)) < 90 and len(set(zip(varied, varied[1:], varied[2:], strict=False))) > 110


def test_the_measurements_import_neither_llvmlite_nor_xxhash():
    code = "import sys; sys.modules.update(llvmlite=None, xxhash=None); import handrail.bench.local"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_both_commands_end_with_a_report_and_run_without_llvmlite(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(local, "host_bandwidth", lambda threads: 1e9)  # a GPU's own is measured with torch
    for command in (["bench", "--rounds", "1"], ["check", "--verify"]):
        result = CliRunner().invoke(app, [*command, folder])
        assert result.exit_code == 0 and result.stdout.endswith("```\n")
        assert "runner packed" in result.stdout.partition("For a bug report:")[2]


def test_the_command_fails_after_a_workload_has(folder, monkeypatch):
    monkeypatch.setattr(local, "time_service", lambda *_: 1 / 0)
    result = CliRunner().invoke(app, ["bench", folder, "--json", "--runner", "packed"])
    assert result.exit_code == 1 and "ZeroDivisionError" in json.loads(result.stdout)["figures"]["decode"]["error"]
