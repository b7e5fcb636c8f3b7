# `make test` needs no Python, network or GPU. The other suites have builds of their own, or need the real model.
.PHONY: test test-sanitized test-avx512-emulated test-real-model

test: all
	@scripts/install-packages test
	$(BUILD)/rille test

SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# A finding must not pass for the exit status 1 that specs expect of bad input.
test-sanitized:
	@ASAN_OPTIONS=exitcode=99:allocator_may_return_null=1 UBSAN_OPTIONS=exitcode=99:print_stacktrace=1 \
		$(MAKE) --no-print-directory BUILD=$(BUILD)/sanitized SANITIZE='$(SANITIZERS)' CFLAGS='-O1 -g1' \
		KERNEL_CFLAGS= test

# Most machines lack AVX-512 or its BF16 extension. This build runs those two kernel sets on SIMDe's portable versions
# of the intrinsics, so their code is checked everywhere; the instructions that a compiler picks for them are not.
EMULATED = -isystem tests/avx512_emulator -Wno-psabi

test-avx512-emulated:
	@scripts/install-packages build test emulation
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/emulated CFLAGS="-O1 '-D__builtin_cpu_supports(feature)=1'" \
		KERNEL_CFLAGS= FLAGS_avx2='$(EMULATED)' FLAGS_avx512='$(EMULATED)' FLAGS_avx512bf16='$(EMULATED)' all
	$(BUILD)/emulated/rille test tests/spec/kernels_spec.lua tests/spec/models_spec.lua tests/spec/rollout_spec.lua

test-real-model: all
	@scripts/install-packages test
	$(BUILD)/rille test tests/real_model
