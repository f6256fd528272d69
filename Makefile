PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
FRAMEWORKS := $(VENV)/frameworks
COLAB := $(VENV)/colab
PIP_INSTALL := -m pip install --constraint constraints.txt
CPU_WHEELS ?= https://download.pytorch.org/whl/cpu
# Many tests wait for a timeout or for one process's imports, so three at a time make better use of two cores.
SIDE_BY_SIDE ?= -n 3 --dist loadgroup
ON_COLAB = PATH="$(abspath $(COLAB))/bin:$$PATH" $(COLAB)/bin/python -m pytest
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))

.PHONY: lab test quick compat compat-lessons compat-others compat-stand-ins lint notebooks site bench gpu install bytecode

lab: install  ## open the lessons; OPTIONS="--port 9000" goes to JupyterLab
	$(BIN)/samegrad lab notebooks $(OPTIONS)

test: bytecode  ## the unit tests, and every lesson against its saved output
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest --nbval -m "not compat and not pretrained" $(SIDE_BY_SIDE)

quick: bytecode
	$(BIN)/pytest tests -m "not slow and not compat" $(SIDE_BY_SIDE)

compat: bytecode  ## other frameworks, Colab's packages, Slurm, and stand-ins for a GPU; LESSONS="03_ or 04_" chooses some
	$(MAKE) --jobs 2 --output-sync=line compat-stand-ins compat-others compat-lessons

compat-others: $(FRAMEWORKS)/.installed
	PATH="$(abspath $(FRAMEWORKS))/bin:$(abspath $(BIN)):$$PATH" $(FRAMEWORKS)/bin/python -m pytest tests -m compat \
		--ignore tests/gpu --ignore tests/hosts --ignore tests/lessons

# Every lesson as on a hosted notebook with two cards: Colab's packages, two workers, and the stand-in for NCCL.
compat-lessons: $(COLAB)/.installed
	$(ON_COLAB) --rehearsal -m compat tests/lessons -k "$(LESSONS)"
	$(ON_COLAB) --nbval -m "" tests/hosts \
		tests/notebook/test_notebook.py::test_completion_of_the_workers_names notebooks/00_*.ipynb

compat-stand-ins: install
	$(BIN)/pytest --rehearsal tests/rehearsal tests/guard tests/kernels/test_failing_rank.py
	$(BIN)/pytest tests/gpu -m compat

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: install  ## run the lessons and save their outputs
	$(BIN)/python scripts/refresh_notebooks.py
	$(BIN)/python scripts/draw_readme_figure.py

site: $(VENV)/.site-installed  ## the lessons and the manual as web pages, in build/site
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs/site --doctree-dir build/doctrees . build/site

bench: install  ## speed and memory beside the peers
	$(BIN)/python $(PIP_INSTALL) --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

gpu:  ## everything that a GPU can show; needs only torch, transformers, peft and pytest; OPTIONS="--only kernels"
	$(PYTHON) scripts/run_on_gpu.py $(OPTIONS)

install: $(INSTALLED)

# The tests start hundreds of processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the library again.
bytecode: install
	$(BIN)/python -m compileall -q lib

# Makes the target's folder an environment on top of the main one, whose packages it uses unless it has its own.
define LAYER
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c "$(SITE_PACKAGES)" > "$$($(@D)/bin/python -c "$(SITE_PACKAGES)")/main.pth"
endef

# The main environment's huggingface_hub announces a plugin for pytest. Colab's older one hides it, and gets an empty one.
$(COLAB)/.installed: $(INSTALLED) tests/hosts/colab.txt
	$(LAYER)
	$(COLAB)/bin/python -m pip install --quiet --no-warn-conflicts --requirement tests/hosts/colab.txt
	$(COLAB)/bin/python -m pip install --quiet --no-warn-conflicts --editable .
	touch "$$($(COLAB)/bin/python -c "$(SITE_PACKAGES)")/huggingface_hub/_pytest_plugin.py"
	touch $@

# Merely having DeepSpeed installed makes peft import it, which changes what the lessons print.
$(FRAMEWORKS)/.installed: $(INSTALLED)
	$(LAYER)
	DS_BUILD_OPS=0 $(FRAMEWORKS)/bin/python $(PIP_INSTALL) --quiet --editable ".[compat]"
	touch $@

$(VENV)/.site-installed: $(INSTALLED)
	$(BIN)/python $(PIP_INSTALL) --quiet --editable ".[site]"
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),cpu)
	$(BIN)/python $(PIP_INSTALL) --index-url $(CPU_WHEELS) --no-deps torch
else
	@[ "$$(uname)" != Linux ] || command -v nvidia-smi >/dev/null || \
		echo "This machine seems to have no GPU. To skip several GB of CUDA libraries, press Ctrl-C and add TORCH=cpu."
endif
	$(BIN)/python $(PIP_INSTALL) --editable ".[dev]"
	touch $@
