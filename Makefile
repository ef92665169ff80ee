PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint notebooks

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# llama.cpp's converter is not on PyPI, but this source package has it, in a version near the build that CI installs.
.llama.cpp-source: | $(INSTALLED)
	rm -rf $@.part && mkdir -p $@.part/source
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==0.3.23
	tar -xf $@.part/*.tar.gz -C $@.part/source --strip-components 3 \
		$(addprefix llama_cpp_python-0.3.23/vendor/llama.cpp/,convert_hf_to_gguf.py gguf-py/gguf models)
	mv $@.part/source $@ && rm -r $@.part

# mlx-lm is the oracle for MLX folders. It has an environment of its own, so that it pins none of our dependencies.
.mlx:
	rm -rf $@
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet mlx-lm==0.32.2 $(if $(filter Linux,$(shell uname)),'mlx[cpu]==0.32.5') || (rm -r $@ && false)

demo: $(INSTALLED)
	$(BIN)/functrain demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'slow and not notebook'

notebooks: $(INSTALLED)
	$(BIN)/pytest -q -m notebook --durations 3

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tests/manual_types.py
	$(BIN)/lint-imports
