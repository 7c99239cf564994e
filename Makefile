# Needs only make and Python 3.11 or newer. The fused kernels need 3.12, so that comes first.
# PYENV_VERSION wakes a Python that pyenv has installed but not activated.
PYTHON ?= $(shell for v in 3.12 3.13 3.14 3.11; do \
	PYENV_VERSION=$$v python$$v -c 'import sys; print(sys.executable)' 2>/dev/null && exit; \
	done; command -v python3)
VENV ?= .venv
WORKERS ?= 2
# Many container images set this, and uv installs no bytecode. Each process would then spend
# seven seconds compiling its imports.
unexport PYTHONDONTWRITEBYTECODE
UV := .tools/bin/uv
SYNC = $(UV) sync --quiet --locked --python "$(PYTHON)"
BIN := $(VENV)/bin
# The oldest that JAX's cuda12 extra allows.
OLDEST_PTXAS := nvidia-cuda-nvcc-cu12==12.6.85
ON_OLDEST_PYTHON ?= tests/test_formats.py tests/test_fuzz.py tests/config \
	tests/data/test_saved_files.py tests/pretrained/test_golden.py

.PHONY: demo install test test-slow test-sharded test-bucket test-compilers test-exhaustive test-exhaustive-sharded test-oldest-compilers test-wheel test-peers test-notebooks compare-kernels lint reference site

demo: install
	$(BIN)/based train --config=demo --workdir=runs/demo
	$(BIN)/based generate --checkpoint=runs/demo --prompt='def ' --max_new_tokens=240 \
		--temperature=0.8

install: $(UV)
	UV_PROJECT_ENVIRONMENT=$(VENV) $(SYNC) --inexact $(EXTRAS)

test test-slow test-sharded test-exhaustive-sharded test-bucket: EXTRAS = --extra eval --extra wandb

test: install
	$(BIN)/pytest -n $(WORKERS) --dist loadscope

test-slow: install
	$(BIN)/pytest -n $(WORKERS) -m "slow and not exhaustive"

test-sharded: install
	JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -m "sharded and not exhaustive"

test-exhaustive: test-exhaustive-sharded
test-exhaustive-sharded: install
	JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -m "sharded and exhaustive"

# Needs Linux, with `unshare` and `ip`.
test-bucket: install
	scripts/offline $(BIN)/pytest -m bucket

# In an environment of its own, so that ordinary runs never load libtpu.
test-compilers: MARKS = (compilers or triton) and not exhaustive
test-exhaustive: MARKS = exhaustive and not sharded
test-compilers test-exhaustive: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-compilers $(SYNC) --group compilers \
		$(if $(WITHOUT_LIBTPU),--no-install-package libtpu)
	$(UV) pip install --quiet --python .venv-compilers --target .venv-compilers/oldest-ptxas $(OLDEST_PTXAS)
	JAX_PLATFORMS=cpu .venv-compilers/bin/pytest \
		-m "$(MARKS) $(if $(WITHOUT_LIBTPU),and not libtpu)"

# The oldest JAX and Triton that the GPU kernels support.
test-oldest-compilers: $(UV)
	$(UV) venv --quiet --allow-existing --python "$(PYTHON)" .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest jax==0.11.2 jax-cuda13-plugin==0.11.2 \
		nvidia-cuda-nvcc jax-triton==0.3.1 triton==3.6.0 absl-py pytest
	JAX_PLATFORMS=cpu .venv-oldest/bin/pytest -m compilers tests/kernels/test_gpu_compiles.py

# The wheel, built from the sdist, with no lock: first on the oldest Python with the oldest libraries
# that we allow, and then as plain pip installs it today.
test-wheel: $(UV)
	$(UV) build --quiet --clear --python "$(PYTHON)"
	$(UV) venv --quiet --clear --python 3.11 .venv-wheel
	$(UV) pip install --quiet --python .venv-wheel --resolution lowest-direct \
		-r pyproject.toml dist/*.whl "pytest>=8" "zstandard>=0.23"
	scripts/check-wheel .venv-wheel
	.venv-wheel/bin/pytest $(ON_OLDEST_PYTHON)
	"$(PYTHON)" -m venv --clear .venv-pip
	.venv-pip/bin/pip install --quiet --no-compile dist/*.whl
	scripts/check-wheel .venv-pip

# Beside transformers and flash-linear-attention. PIP_EXTRA_INDEX_URL may name an index with
# PyTorch's CPU build, which is far smaller than PyPI's.
test-peers: $(UV)
	$(UV) venv --quiet --allow-existing --seed --python 3.11 .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0
	$(UV) pip install --quiet --python .venv-peers -e . transformers==5.27.1 einops pytest
	$(UV) pip install --quiet --python .venv-peers --no-deps --target .venv-peers/fla fla-core==0.6.2
	$(UV) pip install --quiet --python .venv-peers --target .venv-peers/older transformers==4.57.6
	OLDER_TRANSFORMERS=.venv-peers/older FLA_ROOT=.venv-peers/fla .venv-peers/bin/pytest -m peers tests/peers

# Needs the environments that test-compilers and test-peers create.
compare-kernels: $(UV)
	$(UV) pip install --quiet --python .venv-peers --no-deps --target .venv-peers/triton \
		$$($(UV) pip freeze --quiet --python .venv-compilers | grep '^triton==')
	@.venv-compilers/bin/python -m benchmarks.kernel_report.side_by_side $(FLAGS) \
		--peer_python=.venv-peers/bin/python --peer_path=.venv-peers/fla:.venv-peers/triton

reference: install
	$(BIN)/python -m docs.tools.reference

# Writes build/site, and fails on a broken link.
site: $(UV)
	$(UV) tool run --quiet --python "$(PYTHON)" --with mkdocs-material==9.8.3 mkdocs@1.6.1 build

test-notebooks: install
	UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) run --quiet --no-sync --with nbclient==0.11.0,ipykernel==7.4.0 \
		jupyter execute notebooks/*.ipynb

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(UV):
	"$(PYTHON)" -m venv .tools
	.tools/bin/pip install --quiet uv
