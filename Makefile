PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_LOG := agent_data/demo.db
DESK := --log agent_data/desk.db --tool refund examples/plain/refund_desk.py

.PHONY: demo test lint bench reference

demo: export KERNEL_LOG = $(DEMO_LOG)
demo: $(VENV)/.installed-demo
	@$(BIN)/python examples/stock_agent.py "How many 4471 are left?" "4471 2개 예약해 줘"
	@echo "(the process ends, and a new one starts)"
	@$(BIN)/python examples/stock_agent.py "And item 9000?"
	@for command in replay runs failures; do \
		printf '\n$$ kernel %s --log %s\n' $$command $(DEMO_LOG); $(BIN)/kernel $$command || exit; \
	done
	@printf '\n$$ kernel rerun examples.stock_agent:again --log %s\n' $(DEMO_LOG)
	@$(BIN)/kernel rerun examples.stock_agent:again
	@printf '\n$$ kernel capture --fresh $(DESK)\n'
	@! DIE_AT=9 $(BIN)/kernel capture --fresh $(DESK)
	@printf '\n$$ kernel capture --resume $(DESK)\n'
	@$(BIN)/kernel capture --resume $(DESK)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

reference: $(VENV)/.installed-dev
	$(BIN)/python -m tests.reference

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-demo: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check openai
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@
