PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-gpu bench-gpu

demo: .venv/installed
	$(BIN)/delta-hpc demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# faiss-gpu and faiss-cpu share file names, so the GPU has an environment of its own.
test-gpu: .venv-gpu/installed
	.venv-gpu/bin/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	.venv-gpu/bin/delta-hpc doctor
	.venv-gpu/bin/pytest -k "triton or faiss or gpu" tests/test_triton_kernels.py tests/test_graph.py tests/test_gpu.py

bench-gpu: .venv-gpu/installed
	.venv-gpu/bin/python tools/bench_gpu.py

# torch is pinned to the release that the tests run against; the package itself takes others.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet torch==2.13.0 -e ".[gpu]" pytest hypothesis psutil
	touch $@
