# Tests of the ISAs that this processor may lack.
.PHONY: test-avx512-emulated test-neon

# The specs that run every kernel.
KERNEL_SPECS = $(call specs_named,kernels invariance models rollout)

# Most machines lack AVX-512 or its BF16 extension. This build runs those two ISAs on SIMDe's portable versions
# of the intrinsics, so their code is checked everywhere; the instructions that a compiler picks for them are not.
EMULATED = -isystem tests/avx512_emulator -Wno-psabi

test-avx512-emulated:
	@scripts/install-packages build test emulation
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/emulated CFLAGS="-O1 '-D__builtin_cpu_supports(feature)=1'" \
		NVCC= KERNEL_CFLAGS= FLAGS_avx2='$(EMULATED)' FLAGS_avx512='$(EMULATED)' FLAGS_avx512bf16='$(EMULATED)' all
	+@$(FEW_CASES) $(call side_by_side,$(BUILD)/emulated/rille test,$(KERNEL_SPECS))

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
test-neon: all
	@scripts/install-packages test
	+@RILLE_ISA=neon $(call side_by_side,$(BUILD)/rille test,$(KERNEL_SPECS))
else
# Without binfmt_misc a program cannot start an Arm one, so the specs' child processes go through the script too.
UNDER_QEMU = $(abspath $(BUILD))/arm64/rille-qemu
TEST_UNDER_QEMU = $(UNDER_QEMU) test -e "require([[luv]]).exepath = function() return [[$(UNDER_QEMU)]] end"

test-neon:
	@scripts/install-packages build arm64-cross
	@sysroot=$$(scripts/arm64-sysroot) && PKG_CONFIG_SYSROOT_DIR=$$sysroot PKG_CONFIG_PATH= \
		PKG_CONFIG_LIBDIR=$$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig \
		$(MAKE) --no-print-directory BUILD=$(BUILD)/arm64 CC="aarch64-linux-gnu-gcc --sysroot=$$sysroot" \
		CFLAGS=-O2 WERROR=-Werror NVCC= all
	@ln -sf $(abspath scripts/under-qemu) $(UNDER_QEMU)
	+@RILLE_ISA=neon $(FEW_CASES) $(call side_by_side,$(TEST_UNDER_QEMU),$(KERNEL_SPECS))
endif
