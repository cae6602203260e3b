# PYTHON selects the interpreter of the virtual environment. The default is the first of these that is installed.
PYTHON_CANDIDATES := $(or $(PYTHON),python$(shell cat .python-version) python3.15 python3 python)
VENV ?= .venv
BIN := $(VENV)/bin
CLUSTER_VENV := $(VENV)/clusters
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PRINT_EXECUTABLE := -c 'import sys; sys.version_info < (3, 14) and sys.exit(1); print(sys.executable)'
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# The name includes PYTHON, so that selecting another interpreter recreates the environment.
VENV_CREATED := $(VENV)/.created$(subst /,-,$(PYTHON))
CORE_INSTALLED := $(VENV)/.core-installed
DEV_INSTALLED := $(VENV)/.dev-installed

.PHONY: install demo test test-fast test-gpu test-clusters test-postgres java lint docs

install: $(DEV_INSTALLED)

demo: $(CORE_INSTALLED)
	$(BIN)/lit-ctr demo

# `worksteal` keeps adjacent tests on one worker, so that each shared fixture is usually built once.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-fast: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow"

test-gpu: install
	LIT_CTR_TEST_GPU=1 $(BIN)/pytest -n 2 tests/test_cuda.py

test-clusters: java $(CLUSTER_VENV)/.installed
	OMP_NUM_THREADS=1 $(CLUSTER_VENV)/bin/python -m pytest tests/clusters.py

# The tests start a temporary PostgreSQL server on a loopback port.
test-postgres: install
	OMP_NUM_THREADS=1 LIT_CTR_TEST_POSTGRES=1 $(BIN)/pytest tests/event_store -k postgres

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version 2>/dev/null || { echo "Spark needs Java 17 or later: get it with 'apt-get install default-jre-headless' or from adoptium.net." >&2; exit 1; }

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# --strict fails on a broken link or anchor. --clean is needed because the build cache does not track docstrings.
docs: install
	$(BIN)/zensical build --strict --clean

# Inside the checkout, pyenv hides every version but the one in .python-version, so each candidate is also tried from /.
$(VENV_CREATED): .python-version
	@for candidate in $(PYTHON_CANDIDATES); do \
	    python="$$($$candidate $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && $$candidate $(PRINT_EXECUTABLE) 2>/dev/null))" && break; \
	done || { echo "None of '$(PYTHON_CANDIDATES)' is Python 3.14 or later. Install it from python.org, or run make PYTHON=/path/to/python." >&2; exit 1; }; \
	echo "Creating $(VENV) with $$python"; \
	"$$python" -m venv --clear $(VENV)
	@touch $(VENV)/.created $@

$(CORE_INSTALLED): pyproject.toml $(VENV_CREATED)
	$(BIN)/python $(PIP_INSTALL) -e .
	@touch $@

$(DEV_INSTALLED): pyproject.toml $(VENV_CREATED)
	$(BIN)/python $(PIP_INSTALL) -e '.[dev]'
	@touch $(CORE_INSTALLED) $@

# Ray installs tensorboardX, which changes Lightning's default logger. So Spark and Ray get a separate environment,
# which imports all other libraries from the main one.
$(CLUSTER_VENV)/.installed: $(DEV_INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(CLUSTER_VENV)
	$(BIN)/python $(PRINT_SITE_PACKAGES) >"$$($(CLUSTER_VENV)/bin/python $(PRINT_SITE_PACKAGES))/main-venv.pth"
	$(CLUSTER_VENV)/bin/python $(PIP_INSTALL) --no-compile -e '.[ray,spark]'
	@touch $@
