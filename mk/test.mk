# `make test` needs no Python, network or GPU. CI also runs `make test-suites`: the suites that have a build of their
# own, or need more packages or real models. `make test-all` adds the long sweeps, as SLOW=1 does to any one target.
.PHONY: test test-suites test-all sanitized test-sanitized test-fault-injection test-real-model cuda-oldest

# Every suite runs the same specs on every machine: all of them with SLOW=1, and else those not tagged `slow`.
SELECTED = $(if $(SLOW),,--exclude-tags=slow)

# Specs often wait, so there is one job more than cores. Each has a thread per core, so there are at most eight. Under
# `make test-suites`, the jobs of all suites share those places.
TEST_JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$$(($$(nproc) < 8 ? $$(nproc) + 1 : 8)))
MAKE_SIDE_BY_SIDE = $(MAKE) --no-print-directory $(TEST_JOBS) --keep-going --output-sync

# Runs the files of $(2) side by side, each in its own process of the command $(1), which may have options. A line that
# calls this starts with +, or make would not share its jobs with it.
side_by_side = $(MAKE_SIDE_BY_SIDE) SPEC_COMMAND='$(1) $(SELECTED)' $(addprefix spec-file/,$(2))

spec-file/%:
	@echo $*
	@$(SPEC_COMMAND) $*

# The spec files of folders. The largest go first, so that a long one does not keep a single core busy at the end.
specs_in = $(shell ls -S $(addsuffix /*_spec.lua,$(1)))
specs_named = $(patsubst %,tests/spec/%_spec.lua,$(1))

test: all
	@scripts/install-packages test
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/spec))

# The longest go first.
SUITES = test-ranks test-cuda-emulated test-sanitized test-nccl-emulated test-python test-real-model \
	test-cuda-build test-avx512-emulated test-fault-injection test-embedding test-docs test-dist test-fuzz \
	test-cuda-counts test-install

# What the suites share is installed and built first, since two at once would get in each other's way.
test-suites:
	@scripts/install-packages build suites
	@$(MAKE) --no-print-directory all parquet
	+@$(MAKE_SIDE_BY_SIDE) $(SUITES)

test-all: ranks
	@$(MAKE) --no-print-directory --keep-going SLOW=1 test test-suites test-neon

# The size of the random specs in builds that are many times slower.
FEW_CASES = RILLE_TEST_CASES=$(or $(RILLE_TEST_CASES),3)

SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# A finding must not pass for the exit status 1 that specs expect of bad input. GCC 12's ASan guesses where a
# plug-in's thread-local variables end, and its leak check crashes when it guesses wrong.
SANITIZER_OPTIONS = ASAN_OPTIONS=exitcode=99:allocator_may_return_null=1:intercept_tls_get_addr=0 \
	UBSAN_OPTIONS=exitcode=99:print_stacktrace=1

sanitized:
	@scripts/install-packages build test mpi
	@$(SANITIZER_OPTIONS) $(MAKE) --no-print-directory BUILD=$(BUILD)/sanitized SANITIZE='$(SANITIZERS)' \
		CFLAGS='-O1 -g1' KERNEL_CFLAGS= NVCC= all

# The specs that reach C in ways of their own. The others run Lua above the same calls, and whole recipes meet the
# sanitizers in `make test-cuda-emulated`.
SPECS_OF_KERNELS = kernels key_rows invariance ops autograd activations convolution divergence flow flux gae models rollout \
	rounding training
SPECS_OF_TENSORS = memory graph plugin tensor tensor_properties
SPECS_OF_PARSERS = data data_columns data_encoding data_sources checkpoint_variants digest events image json safetensors \
	tokenizer tokenizer_files tokenizer_properties untrusted utf8
SPECS_OF_HOST = programs async command env http hub secrets serve
SPECS_OF_C = $(call specs_named,$(SPECS_OF_KERNELS) $(SPECS_OF_TENSORS) $(SPECS_OF_PARSERS) $(SPECS_OF_HOST))

test-sanitized: sanitized
	+@$(SANITIZER_OPTIONS) $(FEW_CASES) \
		$(call side_by_side,$(BUILD)/sanitized/rille test,$(if $(SLOW),$(call specs_in,tests/spec),$(SPECS_OF_C)))

# The GPU's plug-ins from the oldest CUDA that Rille supports, for tests/cuda_build. One architecture shows enough.
OLDEST_BUILD = $(BUILD)/cuda-oldest
test-cuda-build: cuda-oldest

cuda-oldest: all
	@top=$$(scripts/cuda-toolkit oldest) && $(MAKE) --no-print-directory --silent $(JOBS) BUILD=$(OLDEST_BUILD) \
		NVCC="$$top/bin/nvcc" CUDA_HOME="$$(echo "$$top"/targets/*-linux)" NCCL_HOME="$$top" CUDA_ARCHS=90 \
		WERROR=-Werror $(OLDEST_BUILD)/librille_cuda.so $(OLDEST_BUILD)/librille_nccl.so

test-fault-injection: all
	@scripts/install-packages test
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/fault_injection))

test-real-model: all
	@scripts/install-packages test $(if $(SLOW),fashion-mnist)
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/real_model))
