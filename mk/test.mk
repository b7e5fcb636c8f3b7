# `make test` needs no Python, network or GPU. The other suites have builds of their own, or need the real model.
.PHONY: test test-sanitized test-avx512-emulated test-neon test-real-model test-cuda-emulated test-cuda-build \
	test-nccl-emulated test-mishaps cuda-emulator

test: all
	@scripts/install-packages test
	$(BUILD)/rille test

# Runs the files of $(2) side by side, each in its own process of the command $(1), which may have options.
side_by_side = $(MAKE) --no-print-directory -j$(shell expr $$(nproc) + 1) --keep-going --output-sync \
	SPEC_COMMAND='$(1)' $(addprefix spec-file/,$(2))

spec-file/%:
	@$(SPEC_COMMAND) $*

# The specs that run every kernel, and the size of the random ones in builds that are many times slower.
KERNEL_SPECS = $(patsubst %,tests/spec/%_spec.lua,kernels invariance models rollout)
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
	@$(SANITIZER_OPTIONS) $(FEW_CASES) $(call side_by_side,$(BUILD)/sanitized/rille test,$(wildcard tests/spec/*_spec.lua))

test-mishaps: all
	@scripts/install-packages test
	$(BUILD)/rille test tests/mishaps

# tests/cuda/run has the specs that a real GPU gets too. Those in tests/cuda_emulator need the emulator.
ON_EMULATOR = $(SANITIZER_OPTIONS) $(FEW_CASES) RILLE_CUDA_PLUGIN=$(abspath $(EMULATED_PLUGIN)) RILLE_CUDA_CACHE=off \
	RILLE_EMULATOR_PROBE=$(abspath $(EMULATOR_PROBE))
EMULATED_SUITES = $(addprefix emulated-,library recipes kernels invariance runtime)
EMULATED_AGAIN = $(addprefix emulated-again-,kernels invariance)
.PHONY: $(EMULATED_SUITES) $(EMULATED_AGAIN) emulated-faults

cuda-emulator:
	@$(if $(and $(CUDA_HOME),$(NCCL_HOME)),,$(error this needs CUDA's and NCCL's headers; scripts/cuda-toolkit gets them))
	@scripts/install-packages build test mpi cuda-emulator
	@$(MAKE_SANITIZED) all
	@$(MAKE) --no-print-directory $(JOBS) --silent $(EMULATED_PLUGIN) $(EMULATOR_PROBE)

# The emulated machine has five GPUs for this. Leaks are not reported, since Open MPI has its own.
test-nccl-emulated: cuda-emulator
	@$(ON_EMULATOR) ASAN_OPTIONS=exitcode=99:detect_leaks=0 RILLE_EMULATOR_GPUS=5 \
		tests/cuda/run $(BUILD)/sanitized/rille ranks --exclude-tags=more tests/cuda/layouts_spec.lua tests/nccl_emulated $(ARGS)

test-cuda-emulated: cuda-emulator
	@$(MAKE) --no-print-directory $(JOBS) --silent $(PLANTED_PLUGINS)
	@$(MAKE) --no-print-directory $(JOBS) --keep-going --output-sync $(EMULATED_SUITES) $(EMULATED_AGAIN) emulated-faults

$(EMULATED_SUITES): emulated-%:
	@$(ON_EMULATOR) tests/cuda/run $(BUILD)/sanitized/rille $*

# Once more with the other GEMM, and with the threads in another order.
$(EMULATED_AGAIN): emulated-again-%:
	@$(ON_EMULATOR) RILLE_CUDA_GEMM=own RILLE_EMULATOR_SEED=2 tests/cuda/run $(BUILD)/sanitized/rille $*

emulated-faults:
	@$(ON_EMULATOR) $(BUILD)/sanitized/rille test tests/cuda_emulator

test-cuda-build: all
	@scripts/install-packages test
	$(BUILD)/rille test tests/cuda_build

# Most machines lack AVX-512 or its BF16 extension. This build runs those two kernel sets on SIMDe's portable versions
# of the intrinsics, so their code is checked everywhere; the instructions that a compiler picks for them are not.
EMULATED = -isystem tests/avx512_emulator -Wno-psabi

test-avx512-emulated:
	@scripts/install-packages build test emulation
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/emulated CFLAGS="-O1 '-D__builtin_cpu_supports(feature)=1'" \
		NVCC= KERNEL_CFLAGS= FLAGS_avx2='$(EMULATED)' FLAGS_avx512='$(EMULATED)' FLAGS_avx512bf16='$(EMULATED)' all
	$(FEW_CASES) $(BUILD)/emulated/rille test $(KERNEL_SPECS)

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
test-neon: all
	@scripts/install-packages test
	RILLE_ISA=neon $(BUILD)/rille test $(KERNEL_SPECS)
else
test-neon:
	@scripts/install-packages build arm64-cross
	@sysroot=$$(scripts/arm64-sysroot) && PKG_CONFIG_SYSROOT_DIR=$$sysroot PKG_CONFIG_PATH= \
		PKG_CONFIG_LIBDIR=$$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig \
		$(MAKE) --no-print-directory BUILD=$(BUILD)/arm64 CC="aarch64-linux-gnu-gcc --sysroot=$$sysroot" \
		CFLAGS=-O2 WERROR=-Werror NVCC= all
	@ln -sf $(abspath scripts/under-qemu) $(BUILD)/arm64/rille-qemu
	@$(MAKE) --no-print-directory $(JOBS) --keep-going --output-sync $(QEMU_RUNS)

QEMU_RUNS = $(KERNEL_SPECS:%=qemu-%)
.PHONY: $(QEMU_RUNS)

# Without binfmt_misc a program cannot start an Arm one, so the specs' child processes go through the script too.
$(QEMU_RUNS): qemu-%:
	RILLE_ISA=neon $(FEW_CASES) $(BUILD)/arm64/rille-qemu test $* \
		-e 'require("luv").exepath = function() return "$(abspath $(BUILD))/arm64/rille-qemu" end'
endif

test-real-model: all
	@scripts/install-packages test fashion-mnist
	$(BUILD)/rille test tests/real_model
