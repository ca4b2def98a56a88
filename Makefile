# Every target installs what it needs. Python 3.11 or later and make are enough to start;
# the tests also need a C compiler.
PYTHON ?= python3
ENGINE ?= vllm
BENCH ?= evaluation

CHOSEN_ENGINE := $(if $(filter file,$(origin ENGINE)),,--engine $(ENGINE))
UV := .tools/uv/bin/uv
BIN := .venv-vllm/bin
# tests/support/schedule.py keeps tests that share an engine on one worker.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 $(PYTEST_ARGS)

# Without bytecode caches every engine process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-gpu gpu-kit check check-engine check-types lint bench criu try-programs
.PHONY: env-vllm env-vllm-previous env-sglang lock

demo: env-$(ENGINE)
	.venv-$(ENGINE)/bin/llm-recover demo --engine $(ENGINE)

test: lint env-vllm-previous env-sglang try-programs .tools/neighbours/.installed
	$(PYTEST) -m "not gpu and not long" --durations=10

test-long: .venv-vllm/.dev env-vllm-previous env-sglang try-programs .tools/neighbours/.installed \
		.tools/ray/.installed
	-$(MAKE) .tools/verbs/lib
	-$(MAKE) .tools/kubernetes/bin
	$(PYTEST) -m long

check: lint
	$(PYTEST) -q -m "not gpu and not engine and not slow and not long"

# The plugin against a release's source. RECORD=1 records what it lists as reviewed.
check-engine: .venv-vllm/.installed
	$(BIN)/python tools/check_engine.py $(ENGINE) --version "$(VERSION)" $(if $(RECORD),--record)

# The vLLM plugin against vLLM's own annotations, which `lint` skips because they take minutes.
check-types: .venv-vllm/.dev
	$(BIN)/mypy --config-file tools/mypy-vllm.ini

test-gpu: .venv-vllm/.dev
	$(BIN)/python -m pytest -m gpu tests/device

# All that test-gpu and the small engine's drill need on a machine without a network.
gpu-kit: $(UV)
	tools/build-gpu-kit build/gpu-kit

lint: .venv-vllm/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-vllm/.dev env-sglang try-programs
	$(BIN)/python -m benchmarks.$(BENCH) $(CHOSEN_ENGINE) $(BENCH_ARGS)

criu: .tools/criu

.tools/criu: tools/unpack-debian
	tools/unpack-debian .tools passt:pasta criu:criu

# What checks the files in deploy/, and the benchmarks' load balancer.
.tools/ops/haproxy: tools/unpack-debian
	tools/unpack-debian .tools/ops kubectl:kubectl promtool:promtool systemd:systemd-analyze \
		haproxy:haproxy

.tools/neighbours/.installed: requirements/neighbours.txt .venv-vllm/.installed
	$(UV) pip install --quiet --python .venv-vllm --target $(@D) --no-deps -r $<
	touch $@

.tools/ray/.installed: requirements/ray.txt .venv-vllm/.installed
	$(UV) pip install --quiet --python .venv-vllm --target $(@D) --no-deps -r $<
	touch $@

# A real API server, for the manifests.
.tools/kubernetes/bin:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		kubernetes-server kubernetes-client etcd

# Mooncake links to these, even where it uses TCP.
.tools/verbs/lib: tools/unpack-debian
	OWN_RELEASE=1 tools/unpack-debian $(@D) ibverbs-utils:ibv_devices
	mkdir -p $@
	find $(@D)/debian \( -name 'libibverbs.so*' -o -name 'libnl*.so*' \) -exec cp -P {} $@ \;

# Without these some tests skip and say why. In CI they fail.
try-programs:
	-$(MAKE) criu
	-$(MAKE) .tools/ops/haproxy

env-vllm: .venv-vllm/.installed

env-vllm-previous: .venv-vllm-previous/.installed

env-sglang: .venv-sglang/.installed

$(UV): requirements/uv.txt
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet -r $<
	touch $@

.venv-vllm/.installed: pyproject.toml requirements/vllm.txt $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-vllm
	$(UV) pip install --python .venv-vllm -c requirements/vllm.txt -e '.[vllm,cuda]'
	touch $@

.venv-vllm/.dev: .venv-vllm/.installed
	$(UV) pip install --python .venv-vllm -c requirements/vllm.txt --group dev
	touch $@

# The older of the two supported releases.
.venv-vllm-previous/.installed: pyproject.toml requirements/vllm-previous.txt $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-vllm-previous
	$(UV) pip install --python .venv-vllm-previous -r requirements/vllm-previous.txt -e '.[cuda]'
	touch $@

.venv-sglang/.installed: pyproject.toml requirements/sglang.txt requirements/sglang-no-deps.txt $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-sglang
	$(UV) pip install --python .venv-sglang -r requirements/sglang.txt -e '.[cuda]'
	$(UV) pip install --python .venv-sglang --no-deps -r requirements/sglang-no-deps.txt
	touch $@

# Pins the versions anew. Existing pins are kept unless pyproject.toml rules them out.
lock: $(UV)
	$(UV) pip compile --quiet --no-header --no-annotate --python $(PYTHON) pyproject.toml \
		--extra vllm --extra cuda --group dev -o requirements/vllm.txt
	$(UV) pip compile --quiet --no-header --no-annotate --python $(PYTHON) pyproject.toml \
		requirements/vllm-previous.in --extra cuda -o requirements/vllm-previous.txt
	$(UV) pip compile --quiet --no-header --no-annotate --python $(PYTHON) pyproject.toml \
		requirements/sglang.in --extra cuda -o requirements/sglang.txt
