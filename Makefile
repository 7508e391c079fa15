PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
# With TESTS="not browser", the slow tests run too.
TESTS ?= not browser and not slow
# Test files, or other arguments for pytest.
ONLY ?=
# How many more tries a failed test gets. Each is listed in the summary.
RERUNS ?= 0
# See `python -m benchmarks --help`, as in BENCH_OPTIONS="--case orm-insert --db sqlite".
BENCH_OPTIONS ?=
# The django.tasks peers need Django 6, and so Python 3.12.
BENCH_PYTHON ?= $(shell for python in $(PYTHON) python3.14 python3.13 python3.12 \
	$$(ls -dr "$$(pyenv root 2>/dev/null)"/versions/3.*/bin/python 2>/dev/null); do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
	&& echo $$python && break; done)

# Tests and benchmarks start hundreds of interpreters, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
# With UV set to the path of uv, environments are built with that, which is quicker.
INSTALL = $(if $(UV),$(UV) pip install --python $(BIN)/python,$(BIN)/python -m pip install) -q
HAS = $(VENV)/.has
# Many tests wait for a process, so more of them run at once than there are cores.
TRIES = --reruns $(RERUNS) -rfER
PYTEST = $(BIN)/pytest -n 4 --dist worksteal $(TRIES) -m "$(TESTS)" $(ONLY)
DRIVER = $(if $(filter postgres%,$(DATABASE_URL)),$(HAS)-postgres) \
	$(if $(filter mysql%,$(DATABASE_URL)),$(HAS)-mysql)
with_server = $(if $(DATABASE_URL),,$(BIN)/python -m tests.servers $(1) --)

.PHONY: test test-postgres test-mysql test-browser test-celery test-install test-wagtail
.PHONY: lint docs oracles chaos demo bench
.NOTPARALLEL:

test: $(HAS)-test
	env -u DATABASE_URL $(PYTEST)

test-postgres: $(HAS)-test $(HAS)-postgres
	$(call with_server,postgres) $(PYTEST)

test-mysql: $(HAS)-test $(HAS)-mysql
	$(call with_server,mariadb) $(PYTEST)

test-browser: $(HAS)-test $(HAS)-browser $(HAS)-postgres
	env -u DATABASE_URL $(BIN)/pytest -n 2 $(TRIES) -m browser $(ONLY)
	$(call with_server,postgres) $(BIN)/pytest -n 2 $(TRIES) -m browser $(ONLY)

# Celery's own integration tests. CELERY_OPTIONS=--quick runs a sample.
test-celery: $(HAS)-test $(DRIVER)
	$(BIN)/python -m tests.celery.suite $(CELERY_OPTIONS)

test-install: $(HAS)-test
	$(BIN)/pytest -n 2 tests/installed.py

test-wagtail: $(HAS)-test $(HAS)-wagtail
	$(BIN)/pytest tests/wagtail_site.py

lint: $(HAS)-test $(HAS)-lint $(HAS)-postgres $(HAS)-mysql
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python testproject/manage.py makemigrations --check --dry-run

docs: $(HAS)-docs
	rm -rf build/pages
	mkdir -p build/pages
	cp -R *.md docs build/pages
	$(BIN)/mkdocs build

oracles: export ORACLE_CASES ?= 1000
oracles:
	$(MAKE) test test-postgres test-mysql TESTS=oracle ONLY=--timeout=3600

chaos: $(HAS)-test $(DRIVER)
	$(BIN)/python -m tests.chaos --jobs 100000

demo: $(HAS)-package
	@$(BIN)/python testproject/manage.py demo

bench: $(BENCH_VENV)/.has-peers
	$(BENCH_VENV)/bin/python -m benchmarks --chart docs/benchmark.svg $(BENCH_OPTIONS)

$(HAS)-package: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) -e ".[celery,prometheus,tasks]"
	@touch $@

# An environment holds one version of a package, and the tests need both of Sentry's majors.
$(HAS)-test: $(HAS)-package
	$(INSTALL) --group test
	$(INSTALL) -U --no-deps --target $(VENV)/sentry-sdk-2 "sentry-sdk<3"
	@touch $@

$(HAS)-lint $(HAS)-docs $(HAS)-browser $(HAS)-wagtail: $(HAS)-%: $(HAS)-package
	$(INSTALL) --group $*
	@touch $@

$(HAS)-postgres $(HAS)-mysql: $(HAS)-%: $(HAS)-package
	$(INSTALL) -e ".[$*]"
	@touch $@

$(BENCH_VENV)/.has-peers: pyproject.toml benchmarks/requirements.txt
	$(or $(BENCH_PYTHON),$(error Set BENCH_PYTHON to Python 3.12 or newer)) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q -e ".[mysql,postgres,prometheus]" -r benchmarks/requirements.txt
	$(BENCH_VENV)/bin/pip install -q "honker>=0.5" || echo "Going on without honker."
	@touch $@
