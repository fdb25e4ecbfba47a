# Everything is installed under .venv/ and build/.
PYTHON ?= python3
# More for pip to install, such as MORE="--group frameworks" or MORE="jax==0.11.2".
MORE ?=
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
BIN := .venv/bin

.PHONY: demo test stress sanitize planner benchmark lint install

demo:
	$(MAKE) install EXTRAS=examples CUDA=$(if $(GPU),ON,OFF)
	$(BIN)/python examples/recognise.py $(ARGS)

test:
	$(MAKE) install EXTRAS=test CUDA=ON
	$(BIN)/pytest -q -n auto --dist worksteal --maxprocesses 8 $(if $(GPU),--require-gpu) $(ARGS)

stress:
	$(MAKE) install EXTRAS=test CUDA=ON
	$(BIN)/python tests/stress.py $(ARGS)

sanitize: build/tools/ready
	$(call program,sanitize,build/programs,OFF)
	$(call program,sanitize,build/racecheck,ON)
	tests/sanitize/run $(ARGS)

planner: build/tools/ready
	$(call program,planner,build/programs,OFF)
	rm -f build/planner.samples
	build/programs/planner build/planner.samples cpp/rnn/planner/estimate.h > build/estimate.h
	$(BIN)/pip install -q --group lint
	$(BIN)/clang-format build/estimate.h > cpp/rnn/planner/estimate.h

benchmark:
	$(MAKE) install EXTRAS=examples CUDA=ON MORE="--group benchmarks $(MORE)"
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(BIN)/pip
	$(BIN)/pip install -q --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jax_seqops
	find cpp tests benchmarks -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.cuh' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

# The kernels are also unpacked into the checkout, which hides the installed package from a Python
# started here.
install: $(BIN)/pip $(if $(filter ON,$(CUDA)),build/tools/ready)
	rm -rf build/wheel
ifeq ($(CUDA),ON)
	PATH="$(CURDIR)/build/tools/bin:$$PATH" JAX_SEQOPS_CUDA=ON pip wheel -q --no-deps \
	  --no-build-isolation -C build-dir=build/cmake -w build/wheel .
	$(BIN)/python -m zipfile -e build/wheel/*.whl build/wheel/files
	install build/wheel/files/jax_seqops/_kernels*.so jax_seqops/
else
	JAX_SEQOPS_CUDA=OFF $(BIN)/pip wheel -q --no-deps -w build/wheel .
endif
	$(BIN)/pip install -q --no-deps --force-reinstall build/wheel/*.whl
	$(BIN)/pip install -q "$$(echo build/wheel/*.whl)[$(EXTRAS)$(if $(GPU),$(COMMA)cuda13)]" $(MORE)

# Builds the C++ program $(1) in the folder $(2). $(3) says whether it is for racecheck.
program = export PATH="$(CURDIR)/build/tools/bin:$$PATH" \
  && cmake -S . -B $(2) -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAX_SEQOPS_FOR_RACECHECK=$(3) \
    -DPython_EXECUTABLE="$$(command -v python)" -Dnanobind_DIR="$$(python -m nanobind --cmake_dir)" \
  && cmake --build $(2) --target $(1)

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
