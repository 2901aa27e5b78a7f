# PYTHON=/path/to/python   the interpreter that .venv is made from; the first supported one on PATH by default
# DEVICE=cpu|gpu           which ONNX Runtime and FAISS to install; gpu where nvidia-smi lists a card
# TORCH=cpu                install torch without its CUDA libraries
# ARGS="--port 8080"       passed on to the demo or to pytest

BIN := .venv/bin
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
INSTALLED := .venv/installed-$(DEVICE)
VERSION := $(shell cat .python-version)
PYTHONS := $(or $(PYTHON),python$(VERSION) python3 python)

.PHONY: demo test lint setup

demo: setup
	$(BIN)/tileseek demo $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml | $(BIN)/pip
	@# The cpu and gpu builds overwrite each other's files, so a change of device removes both first.
	@if [ ! -e $@ ] && rm .venv/installed-* 2>/dev/null; then \
		$(BIN)/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu faiss-cpu faiss-gpu; fi
ifeq ($(TORCH),cpu)
	$(BIN)/pip install uv
	$(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu torch torchvision
endif
	$(BIN)/pip install --editable '.[$(DEVICE),train,ray,dev]'
	@touch $@

$(BIN)/pip:
	@for python in $(PYTHONS); do \
		if $$python -c 'import ensurepip, sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null; then \
			echo "$$python -m venv .venv"; exec $$python -m venv .venv; \
		fi; \
	done; \
	echo "tileseek needs Python $(VERSION) with its venv module, and none of these is: $(PYTHONS)." >&2; \
	echo "Get one (uv python install $(VERSION), or apt install python$(VERSION)-venv)," >&2; \
	echo "then run make again, with PYTHON=/path/to/python if it is not on PATH." >&2; \
	exit 1
