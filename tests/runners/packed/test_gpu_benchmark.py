import runpy
from pathlib import Path

import transformers

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "gpu.py"


def test_the_benchmark_runs_every_system_on_a_toy_model(capsys):
    main = runpy.run_path(str(BENCHMARK))["main"]
    main.__globals__["ROUNDS"] = 1
    peers = ["eager generate", *["continuous batching"] * hasattr(transformers, "ContinuousBatchingConfig")]
    assert list(main(["--tiny"]))[: 1 + len(peers)] == ["handrail", *peers]
    assert "One sequence reaches" in capsys.readouterr().out
