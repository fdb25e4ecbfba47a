# Everything is installed under .venv/ and build/.
PYTHON ?= python3
# More for pip to install, such as MORE="--group frameworks" or MORE="jax==0.11.2".
MORE ?=
CUDA ?= ON
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# CUDA 13 needs driver 580, and a card from Turing on.
CUDA_MAJOR ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
  2>/dev/null | awk -F, '$$1 + 0 < 580 || $$2 + 0 < 7.5 { old = 1 } END { print old ? 12 : 13 }')
BIN := .venv/bin

.PHONY: demo test stress sanitize planner benchmark reference lint install

demo:
	$(MAKE) install EXTRAS=examples CUDA=$(if $(GPU),ON,OFF)
	$(BIN)/python examples/recognise.py $(ARGS)

test:
	$(MAKE) install EXTRAS=test
	$(BIN)/pytest -q -n auto --dist worksteal --maxprocesses 8 $(if $(GPU),--require-gpu) $(ARGS)

stress:
	$(MAKE) install EXTRAS=test
	$(BIN)/python tests/stress.py $(ARGS)

sanitize: build/programs/sanitize
	$(BIN)/python tests/sanitize/generate.py > build/programs/cells
	$(WITH_NVRTC) tests/sanitize/run $(ARGS)

planner: build/programs/planner
	$(WITH_NVRTC) $< time 400 build/planner.samples
	$< fit build/planner.samples cpp/rnn/planner/estimate.h > build/estimate.h
	$(BIN)/pip install -q --group lint
	$(BIN)/clang-format build/estimate.h > cpp/rnn/planner/estimate.h

benchmark:
	$(MAKE) install EXTRAS=examples MORE="--group benchmarks $(MORE)"
	$(BIN)/python -m benchmarks $(ARGS)

reference:
	$(MAKE) install EXTRAS=test
	$(BIN)/python tests/api_page.py

lint: $(BIN)/pip
	$(BIN)/pip install -q --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jax_seqops
	find cpp tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cuh' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

# The extension is also unpacked into the checkout, which hides the installed package from a Python
# started here.
install: $(BIN)/pip $(if $(filter ON,$(CUDA)),build/tools/ready)
	rm -rf build/wheel
ifeq ($(CUDA),ON)
	$(WITH_TOOLS) JAX_SEQOPS_CUDA=ON pip wheel -q --no-deps --no-build-isolation \
	  -C build-dir=build/cmake -w build/wheel .
	$(BIN)/python -m zipfile -e build/wheel/*.whl build/wheel/files
	install build/wheel/files/jax_seqops/_kernels*.so jax_seqops/
else
	JAX_SEQOPS_CUDA=OFF $(BIN)/pip wheel -q --no-deps -w build/wheel .
endif
	$(BIN)/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	$(BIN)/pip install -q "$$(echo build/wheel/*.whl)[$(EXTRAS)$(if $(GPU),$(COMMA)cuda$(CUDA_MAJOR))]" $(MORE)

# C++ programs that call the launchers without XLA.
build/programs/%: FORCE
	$(MAKE) install EXTRAS=test
	$(WITH_TOOLS) cmake -S . -B $(@D) -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DPython_EXECUTABLE=$(TOOLS)/python -Dnanobind_DIR="$$($(TOOLS)/python -m nanobind --cmake_dir)"
	$(WITH_TOOLS) cmake --build $(@D) --target $*
FORCE:

TOOLS := $(CURDIR)/build/tools/bin
WITH_TOOLS := PATH="$(TOOLS):$$PATH"
WITH_NVRTC := JAX_SEQOPS_NVRTC="$$($(BIN)/python -c \
  'from jax_seqops import _kernels; print(_kernels.nvrtc().path)')"
COMMA := ,
READ_REQUIREMENTS := import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "Python 3.12 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'

# A lasting build environment makes rebuilds incremental.
build/tools/ready: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv build/tools
	$(BIN)/python -c '$(READ_REQUIREMENTS)' > build/tools/requirements.txt
	build/tools/bin/pip install -q -r build/tools/requirements.txt cmake ninja
	touch $@
