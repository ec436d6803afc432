PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The torch that the tests are run with. The package itself accepts a range.
TORCH := torch==2.13.0

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# PyPI's torch for Linux brings gigabytes of CUDA libraries. Without an NVIDIA GPU, take a CPU build: one that pip
# is set up to find, or else PyTorch's own. PyPI's is the last resort.
# Box2D has no wheel for this Python, and its build needs SWIG without saying so.
.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet "$(TORCH)+cpu" 2>/dev/null \
		|| $(BIN)/pip install --quiet --retries 1 "$(TORCH)" --index-url https://download.pytorch.org/whl/cpu \
		|| true; \
	fi
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet swig setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation box2d-py==2.3.8
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
