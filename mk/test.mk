# `make test` needs no Python, network or GPU. The other suites have a build of their own, or need the real model.
.PHONY: test test-sanitized test-more-sanitized test-more-ranks test-mishaps test-real-model

SPECS = $(wildcard tests/spec/*_spec.lua)

test: all
	@scripts/install-packages test
	@$(call side_by_side,$(BUILD)/rille test,$(SPECS))

# Runs the files of $(2) side by side, each in its own process of the command $(1), which may have options. Each
# has a thread per core, so there are at most eight at a time.
side_by_side = $(MAKE) --no-print-directory -j$$(($$(nproc) < 8 ? $$(nproc) + 1 : 8)) --keep-going --output-sync \
	SPEC_COMMAND='$(1)' $(addprefix spec-file/,$(2))

spec-file/%:
	@echo $*
	@$(SPEC_COMMAND) $*

# The size of the random specs in builds that are many times slower.
FEW_CASES = RILLE_TEST_CASES=$(or $(RILLE_TEST_CASES),3)

SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# A finding must not pass for the exit status 1 that specs expect of bad input. GCC 12's ASan guesses where a
# plug-in's thread-local variables end, and its leak check crashes when it guesses wrong.
SANITIZER_OPTIONS = ASAN_OPTIONS=exitcode=99:allocator_may_return_null=1:intercept_tls_get_addr=0 \
	UBSAN_OPTIONS=exitcode=99:print_stacktrace=1
MAKE_SANITIZED = $(MAKE) --no-print-directory BUILD=$(BUILD)/sanitized SANITIZE='$(SANITIZERS)' CFLAGS='-O1 -g1' \
	KERNEL_CFLAGS= NVCC=

test-sanitized:
	@scripts/install-packages build test
	@$(SANITIZER_OPTIONS) $(MAKE_SANITIZED) all
	@$(SANITIZER_OPTIONS) $(FEW_CASES) $(call side_by_side,$(BUILD)/sanitized/rille test $(MORE),$(SPECS))

# Specs tagged `more` repeat a path that others take, at length or in another combination. `make test` runs its own;
# the slower suites leave them to these two targets.
MORE = --exclude-tags=more
more_specs_in = $(shell grep -l '"\#more ' $(1))

test-more-sanitized:
	@$(MAKE) --no-print-directory test-sanitized MORE=--tags=more SPECS='$(call more_specs_in,$(SPECS))'

test-more-ranks: two-hosts
	@scripts/install-packages test
	@$(call side_by_side,$(BUILD)/rille test --tags=more,$(call more_specs_in,tests/ranks/*_spec.lua))

test-mishaps: all
	@scripts/install-packages test
	$(BUILD)/rille test tests/mishaps

test-real-model: all
	@scripts/install-packages test fashion-mnist
	$(BUILD)/rille test tests/real_model
