import runpy
from importlib.util import find_spec
from pathlib import Path

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "gpu.py"


def test_the_benchmark_runs_every_system_on_a_toy_model(capsys):
    main = runpy.run_path(str(BENCHMARK))["main"]
    main.__globals__["ROUNDS"] = 1
    rows = main(["--tiny"])
    *ours, named, peer = rows
    assert ours == ["16 bits", "16 bits, LoRA of rank 16", "`int8`", *["`int4`"] * bool(find_spec("bitsandbytes"))]
    assert "named adapters" in named and peer.startswith("transformers")
    assert rows["`int8`"].weight_bytes < rows["16 bits"].weight_bytes < rows["16 bits, LoRA of rank 16"].weight_bytes
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) == 2 + len(rows) and {line.count("|") for line in table} == {8}
