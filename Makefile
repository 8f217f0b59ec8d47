PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve test pytest lint test-clients soak full-size

install: .venv/.installed

serve: install
	$(BIN)/ktlite serve $(MODEL) $(ARGS)

# Side by side, since the tests leave a core idle while they wait for servers.
test: .venv/.installed-test
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# The tests start many processes, and without cached bytecode each would compile the source again.
pytest: .venv/.installed-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-clients: .venv/.installed-test
	$(BIN)/python -m tests.clients $(ARGS)

soak: .venv/.installed-test
	$(BIN)/python -m tests.soak $(ARGS)

full-size: .venv/.installed-test
	$(BIN)/python -m tests.full_size $(ARGS)

# torch's CUDA build requires this Triton. Its CPU build requires none, and the tests would compile with the newest.
.venv/.installed: pyproject.toml Makefile
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ktlite needs Python 3.11 or later; set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install torch==2.13.0 triton==3.7.1 --editable .
	touch $@

# The tests' own packages may change no version, or the tests would not see what users get.
.venv/.installed-test: .venv/.installed
	$(BIN)/python -m pip freeze --exclude-editable > .venv/installed.txt
	$(BIN)/python -m pip install --no-compile --constraint .venv/installed.txt --editable '.[test]'
	touch $@
