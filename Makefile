# Builds the library and the command. Targets: all (the default), run, run-flow and clean; mk/ has the rest.
BUILD ?= build
CFLAGS ?= -O2 -g
JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
# By pkg-config's names. scripts/check-libraries has the other libraries' least versions.
LEAST_VERSIONS = luajit>=2.1 libuv>=1.40 jansson>=2.13 libpcre2-8>=10.36 libutf8proc>=2.3 libcurl>=7.74 libedit>=3.1 \
	libpng>=1.6 libjpeg>=2.0 libcrypto>=1.1.1 zlib>=1.2
PACKAGES = $(foreach package,$(LEAST_VERSIONS),$(firstword $(subst >=, ,$(package))))

.PHONY: all binaries run run-flow clean
# System packages come first, so the build proper is a second make that can ask pkg-config about them.
all:
	@scripts/install-packages build
	@$(MAKE) --no-print-directory --silent $(JOBS) binaries $(LEFT_OUT)

# The GPU's plug-ins take minutes to compile, and a first run with no GPU should not wait for them. WSL has /dev/dxg.
NVIDIA_DRIVER = $(wildcard /dev/nvidiactl /proc/driver/nvidia /dev/dxg)
run run-flow: LEFT_OUT = $(if $(NVIDIA_DRIVER),,NVCC=)

# For example: make run ARGS='--seed 2'
run: all
	$(BUILD)/rille run grpo $(ARGS)

run-flow: all
	@scripts/install-packages fashion-mnist
	$(BUILD)/rille run flow_grpo $(ARGS)

clean:
	rm -rf $(BUILD)

# Bit-exact results need each a * b + c to round as written, so contraction stays off. Debugging information
# names sources from the checkout's top, so that nothing installed holds its path.
RILLE_CFLAGS = -std=c11 -D_GNU_SOURCE -Wall -Wextra $(WERROR) -fPIC -fopenmp -ffp-contract=off -fno-math-errno \
	-ffile-prefix-map="$$PWD"=. -I. -Ihost/include -Ikernels/include $(PACKAGE_CFLAGS) $(SANITIZE) $(CFLAGS)
# luv's pkg-config file is broken on Debian, and its header folder also holds the headers of plain Lua 5.1.
PACKAGE_CFLAGS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES) 2>/dev/null)) \
	-idirafter $(PKG_CONFIG_SYSROOT_DIR)/usr/include/lua5.1
LIBRARIES = $(shell pkg-config --libs $(PACKAGES)) -llua5.1-luv -llua5.1-lpeg -lm -ldl

# kernels/cpu is compiled once per ISA; kernels/table.c picks among them at start-up.
PROCESSOR := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null)))
ISAS_x86_64 = avx2 avx512 avx512bf16
ISAS_aarch64 = neon
ISAS := generic $(ISAS_$(PROCESSOR))
FLAGS_avx2 = -mavx2 -mfma
FLAGS_avx512 = $(FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
FLAGS_avx512bf16 = $(FLAGS_avx512) -mavx512bf16 -mavx512vnni
KERNEL_CFLAGS ?= -O3
# GCC's expression replacement reorders the micro-kernel's sums, and they no longer fit in AVX2's registers.
for_gcc = $(if $(findstring clang,$(shell $(CC) --version)),,$(1))
$(BUILD)/obj/%/tile.o: KERNEL_CFLAGS += $(call for_gcc,-fno-tree-ter)
# On Arm it spills sums if it may load every row's factor early, or use its default register allocator.
$(BUILD)/obj/neon/tile.o: KERNEL_CFLAGS += $(call for_gcc,-fno-schedule-insns -fira-algorithm=priority)

LIBRARY_SOURCES := $(filter-out host/cli/main.c,$(wildcard host/*/*.c kernels/*.c kernels/reference/*.c))
CPU_SOURCES := $(wildcard kernels/cpu/*.c)
LIBRARY_OBJECTS := $(foreach isa,$(ISAS),$(CPU_SOURCES:kernels/cpu/%.c=$(BUILD)/obj/$(isa)/%.o)) \
	$(LIBRARY_SOURCES:%.c=$(BUILD)/obj/%.o) $(BUILD)/obj/embedded_files.o
EMBEDDED := $(sort $(shell find lua recipes $(wildcard python) -name '*.lua' -o -name '*.py') \
	$(wildcard host/include/ffi/*.h kernels/include/*.h)) host/include/rille.h host/include/rille_env.h

VERSION := $(shell sed -n 's/^.define RILLE_VERSION "\(.*\)"$$/\1/p' host/include/rille.h)
SONAME = librille.so.$(firstword $(subst ., ,$(VERSION)))
LIBRARY = $(BUILD)/librille.so.$(VERSION)

# Ends a compiler's command. Its warnings also stay in a file, so that `make lint` need not compile everything again.
KEEP_WARNINGS = 2>$@.warnings; status=$$?; cat $@.warnings >&2; [ -s $@.warnings ] || rm $@.warnings; exit $$status

binaries: $(BUILD)/rille $(BUILD)/librille_onednn.so

$(BUILD)/obj/libraries-checked: scripts/check-libraries Makefile
	@scripts/check-libraries '$(LEAST_VERSIONS)' $(CC) $(RILLE_CFLAGS)
	@mkdir -p $(@D)
	@touch $@

$(LIBRARY_OBJECTS) $(BUILD)/obj/host/cli/main.o $(BUILD)/librille_onednn.so $(BUILD)/librille_mpi.so: \
	| $(BUILD)/obj/libraries-checked

# `make install` links it again, with the way to the installed library.
LINK_COMMAND = $(CC) $(SANITIZE) $(LDFLAGS) $(BUILD)/obj/host/cli/main.o -L$(BUILD) -lrille

# The image demonstration is no part of the library, which loads it from beside the plug-ins.
DEMO = $(patsubst examples/%,$(BUILD)/share/%,$(wildcard examples/fashion_mnist/*.lua))

$(DEMO): $(BUILD)/share/%: examples/%
	@install -D --mode=644 $< $@

$(BUILD)/rille: $(BUILD)/obj/host/cli/main.o $(BUILD)/librille.so | $(DEMO)
	@$(LINK_COMMAND) -o $@ -Wl,-rpath,'$$ORIGIN'

$(BUILD)/librille.so: $(LIBRARY)
	@ln -sf $(<F) $(BUILD)/$(SONAME)
	@ln -sf $(SONAME) $@

# It is never unloaded, since OpenMP's threads outlive the last host.
$(LIBRARY): $(LIBRARY_OBJECTS) host/exports.map
	@echo "link $@"
	@$(CC) -shared -fopenmp $(SANITIZE) $(LDFLAGS) -Wl,-z,nodelete,-soname,$(SONAME),--version-script=host/exports.map \
		-o $@ $(LIBRARY_OBJECTS) $(LIBRARIES)

# It is never unloaded, since oneDNN has a cache and thread-local state.
$(BUILD)/librille_onednn.so: kernels/onednn/convolution.c kernels/include/rille_kernel.h
	@mkdir -p $(@D)
	@echo "link $@"
	@$(CC) $(RILLE_CFLAGS) -shared -Wl,-z,nodelete $(LDFLAGS) -o $@ $< -ldnnl $(KEEP_WARNINGS)

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(RILLE_CFLAGS) -MMD -MP -c -o $@ $< $(KEEP_WARNINGS)

define ISA_RULE
$(BUILD)/obj/$(1)/%.o: kernels/cpu/%.c
	@mkdir -p $$(@D)
	@echo "cc $$< ($(1))"
	@$$(CC) $$(RILLE_CFLAGS) $$(KERNEL_CFLAGS) $$(FLAGS_$(1)) -DRILLE_ISA=$(1) -MMD -MP -c -o $$@ $$< $$(KEEP_WARNINGS)
endef
$(foreach isa,$(ISAS),$(eval $(call ISA_RULE,$(isa))))

# The folders are prerequisites so that removing a file counts as a change.
$(BUILD)/obj/embedded_files.o: scripts/embed-files $(EMBEDDED) $(shell find lua recipes $(wildcard python) -type d)
	@mkdir -p $(@D)
	@scripts/embed-files $(EMBEDDED) | $(CC) $(RILLE_CFLAGS) -x c -c -o $@ - $(KEEP_WARNINGS)

include mk/server.mk mk/mpi.mk mk/cuda.mk mk/nccl.mk mk/install.mk mk/dist.mk mk/api.mk mk/bench.mk
include mk/test.mk mk/test_isas.mk mk/cuda_emulator.mk mk/test_cuda.mk mk/embedding.mk mk/fuzz.mk mk/docs.mk mk/lint.mk
include mk/cuda_counts.mk mk/test_python.mk mk/parquet.mk
-include $(LIBRARY_OBJECTS:.o=.d) $(BUILD)/obj/host/cli/main.d
