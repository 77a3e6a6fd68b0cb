PYTHON ?= python3
BIN := .venv/bin
EXTRAS := coreml,datasets,device-example,figures,fine-tuning,flower,lint,mlflow,onnx,ray,tensorboard
# Unlike -c, these also reach the setuptools that builds the package: the first in old pips, the second in new ones.
INSTALL := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install --quiet

.PHONY: demo test test-slow test-engines lint benchmark pins

demo: .venv/installed
	$(BIN)/fedkeel run digits

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow and not cluster"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m "slow and not cluster"

test-engines: .venv/installed
	$(INSTALL) -e '.[flower,ray]'
	$(BIN)/pytest -m cluster

# mypy reads the types of the extras.
lint: .venv/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python benchmarks/usual.py
	$(BIN)/python benchmarks/speed.py

# A build's suffix, such as +cpu, and CUDA's libraries are left out, so that the pins hold on every platform.
pins:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet -e '.[test,$(EXTRAS)]' $$(grep '^torch==' constraints.txt)
	build/pins/bin/pip freeze --all --exclude-editable --exclude pip > build/pins/frozen
	echo '# The versions that are tested. Written by `make pins`: see docs/architecture.md.' > constraints.txt
	sed -E 's/\+.*//; /^(cuda|nvidia|triton)/d' build/pins/frozen >> constraints.txt
	rm -r build/pins

# An editable install compiles nothing, so under PYTHONDONTWRITEBYTECODE every process would.
.venv/installed: pyproject.toml constraints.txt $(wildcard src/fedkeel/kernels/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(INSTALL) -e '.[test]'
	$(BIN)/python -m compileall -q src
	touch $@

.venv/extras: pyproject.toml constraints.txt | .venv/installed
	$(INSTALL) -e '.[$(EXTRAS)]'
	touch $@
