PYTHON ?= python3
BIN := .venv/bin
# The extra that suits the NVIDIA card and driver, if there is one. It is found only to install.
CUDA = $(shell PYTHONPATH=server $(PYTHON) -m twinkv_server.nvidia)
comma := ,
# `make h100 JAX=0.12.1` pins that version, in a venv of its own.
H100_VENV := .venv-h100$(if $(JAX),-$(JAX))

.PHONY: serve test lint test-slow test-device bench h100

serve: .venv/serve.stamp
	$(BIN)/twinkv serve $(ARGS)

# Compiling tiny models is much of this run, and optimised machine code would not repay its time.
test: export XLA_FLAGS += --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true
test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-slow: .venv/dev.stamp
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

test-device: .venv/dev.stamp
	@$(BIN)/python -m tests.device_report $(ARGS)

bench: .venv/dev.stamp
	$(BIN)/python -m bench.device_idle
	$(BIN)/python -m bench.agent_trace
	$(BIN)/python -m bench.quantization
	$(BIN)/python -m bench.kv_bits
	$(BIN)/python -m bench.metal
	$(BIN)/python -m bench.restore
	$(BIN)/python -m bench.disk_growth
	$(BIN)/python -m bench.memory
	$(BIN)/python -m bench.refusals
	$(BIN)/python -m bench.parsers
	$(BIN)/python -m bench.mask
	$(BIN)/python -m bench.speculation
	$(BIN)/python -m bench.speculation_replay
	$(BIN)/python -m bench.routing
	$(BIN)/python -m bench.cluster_simulation $(TRACES)
	$(if $(TRACES),$(BIN)/python -m bench.replay $(TRACES))
	$(BIN)/python -m bench.overhead

h100: $(H100_VENV)/h100.stamp
	JAX_PLATFORMS=cpu TF_CPP_MIN_LOG_LEVEL=3 $(H100_VENV)/bin/python -m bench.h100 $(ARGS)

$(BIN)/python $(H100_VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "twinkv needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/serve.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(patsubst %,[%],$(CUDA))'
	touch $@

# Only trl's chat templates are read, so it comes without torch and the rest.
.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --no-compile --editable '.[all$(addprefix $(comma),$(CUDA))]' --group dev
	$(BIN)/pip install --quiet --no-deps trl==1.20.0
	touch $@

# It compiles for an H100 and runs nothing, so the driver has no say in the extra.
$(H100_VENV)/h100.stamp: pyproject.toml | $(H100_VENV)/bin/python
	$(H100_VENV)/bin/pip install --quiet --editable '.[cuda]' $(if $(JAX),'jax[cuda13]==$(JAX)')
	touch $@
