PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

INSTALL = -m pip install --quiet --disable-pip-version-check $(PIP_FLAGS)
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -q
OFFLINE = HF_HUB_OFFLINE=1 PYTHONPATH=src $(PYTHON)
# Files without a GPU test are not imported, as the environment may lack what they need.
GPU_TESTS = $(OFFLINE) -m pytest -q -m gpu $$(grep -rl --include='*.py' 'mark\.gpu' tests)
# The Triton of Inference Endpoints' default container. It has no build for Arm, or for Python 3.13 and later.
OLD_TRITON = 3.1.0
COMPILE_TESTS = tests/runners/packed/test_compile.py

.PHONY: run test lint test-container test-triton test-kernels test-arm test-gpu bench-gpu docs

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

# Compiles the GPU kernels under the container's Triton, with no GPU. `test` does so under the current one.
test-triton: .venv-triton/.installed
	PYTHONPATH=.venv-triton:src .venv-container/bin/python -c 'import triton; assert triton.__version__ == "$(OLD_TRITON)"'
	PYTHONPATH=.venv-triton:src .venv-container/bin/python -m pytest -q $(COMPILE_TESTS)

# Compiles every form of every GPU kernel, in each type, for each card, under both Tritons.
test-kernels: export EVERY_KERNEL_FORM = 1
test-kernels: .venv/.tools test-triton
	.venv/bin/python $(PYTEST) --dist load $(COMPILE_TESTS)

# The CPU kernels on an emulated aarch64. It needs Debian or Ubuntu, with qemu-user installed.
test-arm: .venv/.tools .venv-arm/.installed
	ARM_ROOT=$(CURDIR)/.venv-arm .venv/bin/python $(PYTEST) --dist load tests/runners/fused/test_arm.py

# These two install nothing and need no network, so they run in whichever environment has a CUDA build of torch.
test-gpu:
	$(GPU_TESTS)

# The benchmark runs whatever the tests gave, and the target fails if either did.
bench-gpu:
	$(GPU_TESTS); tests=$$?; $(OFFLINE) benchmarks/gpu.py && exit $$tests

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

# Triton alone, to be put ahead of the one that torch brought.
.venv-triton/.installed: .venv-container/.tools
	rm -rf .venv-triton
	.venv-container/bin/python $(INSTALL) --no-deps --target .venv-triton triton==$(OLD_TRITON)
	touch $@

.venv-arm/.installed: tests/support/install_arm.sh constraints.txt | .venv/.package
	rm -rf .venv-arm
	tests/support/install_arm.sh .venv-arm .venv/bin/python
	touch $@
