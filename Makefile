PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

INSTALL = -m pip install --quiet --disable-pip-version-check $(PIP_FLAGS)
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -q
OFFLINE = HF_HUB_OFFLINE=1 PYTHONPATH=src $(PYTHON)

.PHONY: run test lint test-container test-arm test-gpu bench-gpu docs

run: .venv/.package
	.venv/bin/handrail generate "$(MODEL)" "$(PROMPT)"

test: .venv/.tools
	.venv/bin/python $(PYTEST)

lint: .venv/.tools
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy

# The same tests under the versions in Inference Endpoints' default container.
test-container: .venv-container/.tools
	.venv-container/bin/python $(PYTEST) -m "not once"

# The CPU kernels on an emulated aarch64. It needs Debian or Ubuntu, with qemu-user installed.
test-arm: .venv/.tools .venv-arm/.installed
	ARM_ROOT=$(CURDIR)/.venv-arm .venv/bin/python $(PYTEST) --dist load tests/runners/fused/test_arm.py

# These two install nothing and need no network, so they run in whichever environment has a CUDA build of torch.
# Files without a GPU test are not imported, as that environment may lack what they need.
test-gpu:
	$(OFFLINE) -m pytest -q -m gpu $$(grep -rl --include='*.py' 'mark\.gpu' tests)

bench-gpu: test-gpu
	$(OFFLINE) benchmarks/gpu.py

docs: .venv/.package
	.venv/bin/python -m tests.support.settings_page

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/.tools: .venv/.package
	.venv/bin/python $(INSTALL) -c constraints.txt -e ".[test,test-trainer,lint,bitsandbytes,datasets,ray]"
	touch $@

.venv-container/.tools: pyproject.toml constraints-container.txt
	$(PYTHON) -m venv .venv-container
	.venv-container/bin/python $(INSTALL) -c constraints-container.txt -e ".[test]"
	touch $@

.venv-arm/.installed: tests/support/install_arm.sh constraints.txt | .venv/.package
	rm -rf .venv-arm
	tests/support/install_arm.sh .venv-arm .venv/bin/python
	touch $@
