# Each target first installs what it needs (scripts/setup). CONTRIBUTING.md describes them.
#   SLURM_VERSION=24.11   the Slurm release to build for; by default the installed one
#   PREFIX, DESTDIR       where `make install` puts things

PREFIX ?= /usr/local
SYSCONFDIR ?= /etc
export PREFIX SYSCONFDIR DESTDIR
export PATH := $(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH)

TARGET := $(or $(CARGO_TARGET_DIR),target)
# The lab builds for other releases in $(TARGET)/release, so what is to be installed is kept apart.
DIST := $(TARGET)/dist
SLURM_VERSION ?= $(shell srun --version 2>/dev/null | grep -oE '[0-9]{2}\.[0-9]{2}' | head -n1)

.PHONY: build demo test quick test-long lint bench bench-lab install uninstall deb rpm check-aarch64 clean
.NOTPARALLEL:

build:
	scripts/setup build
	$(if $(SLURM_VERSION),SLURM_VERSION=$(SLURM_VERSION)) cargo build --locked --release --workspace --exclude gpu-affinity-lab
	install -D -t $(DIST) $(addprefix $(TARGET)/release/,libgpu_affinity.so gpu-affinity gpu-affinity-prolog)

demo:
	scripts/setup build lab
	cargo run --locked -p gpu-affinity-lab --bin demo

test:
	scripts/setup build test lab
	cargo test --locked --workspace --no-fail-fast

quick:
	scripts/setup build test
	cargo test --locked --workspace --exclude gpu-affinity-lab

# The planner's properties and the parsers of users' input again, at length.
test-long:
	scripts/setup build test
	PROPTEST_CASES=100000 cargo test --locked --release -p gpu-affinity-testkit --test planner

lint:
	scripts/setup build lint
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	grep -rlE '^#!/bin/(ba)?sh' --exclude='*.rs' --exclude='*.md' .ci scripts packaging tests | xargs shellcheck -x

bench:
	scripts/setup build test
	cargo bench --locked --workspace --bench plan --bench prolog

bench-lab:
	scripts/setup build lab
	cargo bench --locked --workspace --bench launch

# Under sudo, install what the user has built: root should not run cargo in a user's tree.
install: $(if $(SUDO_USER),,build)
	packaging/install $(DIST)

uninstall:
	packaging/uninstall

# One package for the chosen or installed release; with neither, one for each tested release.
deb rpm:
	scripts/setup build $@
	for release in $(or $(SLURM_VERSION),22.05 24.11); do \
	    $(MAKE) build SLURM_VERSION=$$release && \
	    packaging/$@/build $(DIST) $$release $(TARGET)/packages || exit; \
	done

check-aarch64:
	scripts/setup build
	scripts/check-aarch64

clean:
	cargo clean
