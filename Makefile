# Each target installs the Debian packages that it needs. Rust comes from rustup.

CARGO ?= cargo
PREFIX ?= /usr/local
TARGET := $(or $(CARGO_TARGET_DIR),target)
NEED := tools/need-packages

# The command alone, with default features.
RUN_PACKAGES := gcc libc6-dev
# Everything, with every feature on.
BUILD_PACKAGES := $(RUN_PACKAGES)
BUILD_PACKAGES += cmake make libclang-dev pkg-config python3 libnl-3-dev libnl-route-3-dev libibverbs-dev
BUILD_PACKAGES += libhwloc-dev libudev-dev libfabric-dev libevent-dev xz-utils
# openmpi-bin brings PMIx, whose package has another name in each Debian release.
TEST_PACKAGES := iproute2 nftables hwloc-nox libfabric-bin mpich openmpi-bin
MPI_PACKAGES := hpcc libfabric1 libopenmpi-dev openmpi-bin
APPLICATIONS := gromacs hpcc lammps nwchem-openmpi
PYTHON_SOURCE := tools/check-layers $(wildcard bench/compare/*.py)
# To mypy these are all one module, `run`, so it checks each alone.
PYTHON_SCRIPTS := bench/apps/run bench/collectives/run bench/overlap/run bench/paths/run
PYTHON_FILES := $(PYTHON_SOURCE) $(PYTHON_SCRIPTS) bench/compare/tests
PYTHON_LINTERS := $(TARGET)/python/bin
MYPY := $(PYTHON_LINTERS)/mypy --strict --explicit-package-bases --scripts-are-modules --cache-dir $(TARGET)/mypy

.PHONY: run build install package crates compare bench-apps bench-collectives bench-overlap bench-paths bench-verbs lint
.PHONY: test test-compare test-workspace test-examples test-soak test-verbs test-mpi test-mpi-conda test-ship
.PHONY: soak fuzz memcheck debug-build build-packages test-packages
.NOTPARALLEL:

# Measures this machine between two pinned processes. For example: make run ARGS='--transport shm'
run:
	@$(NEED) $(RUN_PACKAGES)
	$(CARGO) run --locked --release -p spinwire-cli -- bench $(ARGS)

# Leaves the command, the libfabric provider and the Open MPI component in target/release.
build: build-packages
	$(CARGO) build --locked --release --workspace --exclude spinwire-tests --all-features
	tools/build-ompi $(TARGET)/release

# For example: make install PREFIX=~/.local
install: build
	tools/install $(DESTDIR)$(PREFIX)

# Leaves a Debian package in target/.
package: build
	@$(NEED) binutils dpkg-dev
	tools/package-deb

# Leaves the library crates in target/package, after building each from its archive.
crates:
	@$(NEED) $(BUILD_PACKAGES)
	$(CARGO) package --locked -p spinwire-rings -p spinwire-rdma -p spinwire

test: test-compare test-workspace test-examples test-soak test-mpi test-verbs

# What users get, tried from outside the checkout. It takes a release build, so `make test` leaves it out.
test-ship: package crates
	@$(NEED) git iproute2 libopenmpi-dev openmpi-bin
	tools/test-ship

test-compare:
	@$(NEED) gnuplot-nox python3
	python3 -m unittest discover --start-directory bench/compare/tests --top-level-directory .

test-workspace: test-packages
	$(CARGO) test --locked --workspace --all-features -- --skip verbs::

test-examples: test-packages
	CARGO='$(CARGO)' tools/test-examples

test-soak:
	$(MAKE) soak ARGS='--seed 1 --duration 20s'

# 30 minutes, unless told otherwise: make soak ARGS='--seed 7 --duration 5m'
soak: debug-build
	tools/isolated $(TARGET)/debug/soak $(ARGS)

# The tests that need an RDMA device: on this machine's, or else on Soft-RoCE in an emulated guest.
test-verbs: test-packages
	CARGO='$(CARGO)' tools/test-verbs

# Unmodified MPI jobs on the component, with Debian's Open MPI. JOBS is a pattern, as in JOBS=shm/flood.
test-mpi: debug-build
	@$(NEED) $(MPI_PACKAGES) netpipe-openmpi
	tests/mpi/run debian '$(JOBS)'

# The same with conda-forge's Open MPI 5 and MPICH 5, which micromamba installs.
test-mpi-conda: debug-build
	tests/mpi/run openmpi '$(JOBS)'
	tests/mpi/run mpich '$(JOBS)'

# With every target, it shares its features, and so its build, with the tests.
debug-build: test-packages
	$(CARGO) build --locked --workspace --all-features --all-targets
	tools/build-ompi $(TARGET)/debug

# Leaves tables and plots in target/compare; needs micromamba. Options: make compare ARGS=--help
compare: build
	@$(NEED) $(MPI_PACKAGES) $(APPLICATIONS) gnuplot-nox hwloc-nox iproute2 libfabric-bin python3
	python3 -m bench.compare $(ARGS)

# LAMMPS, HPC Challenge, GROMACS and NWChem, plain and on spinwire. Options: make bench-apps ARGS=--help
bench-apps: build
	@$(NEED) $(APPLICATIONS) iproute2 openmpi-bin python3
	bench/apps/run --spinwire $(TARGET)/release/spinwire $(ARGS)

# Each MPI collective from 8 B to 16 MiB, plain and on spinwire. Options: make bench-collectives ARGS=--help
bench-collectives: build
	@$(NEED) iproute2 libopenmpi-dev openmpi-bin python3
	bench/collectives/run --spinwire $(TARGET)/release/spinwire $(ARGS)

# A transfer beside computation, or small messages beside a stream; needs micromamba.
# For example: make bench-overlap ARGS='compute --transport shm'
bench-overlap: build
	@$(NEED) iproute2 python3
	bench/overlap/run --spinwire $(TARGET)/release/spinwire $(ARGS)

# Large messages between two network namespaces, 100 µs and 1 ms apart; needs root and micromamba.
bench-paths: build
	@$(NEED) hwloc-nox iproute2 openmpi-bin python3
	bench/paths/run $(ARGS)

# spinwire beside perftest, on this machine's RDMA device or else in the guest.
bench-verbs: build
	@$(NEED) iproute2 jq perftest
	tools/with-rdma bench/verbs-compare

# The corpus is kept in fuzz/corpus.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= frames hello address cpu_list rankfile
fuzz:
	@$(NEED) $(RUN_PACKAGES) g++
	$(CARGO) fuzz --version || $(CARGO) install --locked cargo-fuzz
	for target in $(FUZZ_TARGETS); do \
	    $(CARGO) fuzz run --sanitizer none --codegen-units 16 $$target -- \
	        -dict=fuzz/words.dict -max_len=1024 -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

# valgrind cannot see what io_uring writes, so TCP runs on epoll. Optimised Rust compares the payload
# of a `None` before it ignores the result, which valgrind takes for a use of undefined memory.
# The loom models are left out, since they switch stacks behind its back.
memcheck:
	@$(NEED) $(RUN_PACKAGES) valgrind
	SPINWIRE_DRIVER=epoll SIMULATOR_SEEDS=100 PROPTEST_CASES=8 $(CARGO) test --locked \
	    --config "target.'cfg(all())'.runner = 'valgrind --quiet --error-exitcode=1 --undef-value-errors=no --fair-sched=yes'" \
	    -p spinwire -p spinwire-rings --lib --test rings --test threads -- --skip model_checks

# The engine is also checked alone, since in the workspace other crates turn on features that it may need.
# A shell script is any tracked file whose first line names a shell.
lint: build-packages $(PYTHON_LINTERS)/ruff
	@$(NEED) git shellcheck
	$(CARGO) fmt --all --check
	tools/check-layers
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(CARGO) check --locked -p spinwire
	$(CARGO) check --locked -p spinwire --features verbs
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --workspace --all-features --no-deps --lib
	git grep -nE '^#!.*\b(ba|da)?sh\b' | sed -n 's/:1:#!.*//p' | xargs shellcheck
	$(PYTHON_LINTERS)/ruff format --no-cache --check $(PYTHON_FILES)
	$(PYTHON_LINTERS)/ruff check --no-cache $(PYTHON_FILES)
	$(MYPY) $(PYTHON_SOURCE)
	for script in $(PYTHON_SCRIPTS); do $(MYPY) $$script || exit; done

$(PYTHON_LINTERS)/ruff:
	@$(NEED) python3-venv
	python3 -m venv $(TARGET)/python
	$(PYTHON_LINTERS)/pip install --quiet 'mypy~=1.18' 'ruff~=0.14.0'

build-packages:
	@$(NEED) $(BUILD_PACKAGES)

test-packages:
	@$(NEED) $(BUILD_PACKAGES) $(TEST_PACKAGES)
