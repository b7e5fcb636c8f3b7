# The CUDA plug-in, which `make` builds where it finds nvcc; `make NVCC=` leaves it out.
ifeq ($(origin NVCC),undefined)
NVCC := $(firstword $(shell command -v nvcc) $(wildcard $(or $(CUDA_HOME),/usr/local/cuda)/bin/nvcc))
endif
# The folder with the headers is above nvcc's, or in conda's layout under targets/.
CUDA_TOP = $(if $(NVCC),$(dir $(realpath $(NVCC)))..)
CUDA_HOME ?= $(realpath $(patsubst %/include/cuda_runtime.h,%,$(firstword \
	$(wildcard $(foreach top,$(CUDA_TOP),$(top)/include/cuda_runtime.h $(top)/targets/*/include/cuda_runtime.h)))))
CUDA_LIBRARIES = $(firstword $(dir $(wildcard $(addsuffix /libcublasLt.so,$(CUDA_HOME)/lib64 $(CUDA_HOME)/lib))))

CUDA_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_OBJECTS := $(CUDA_SOURCES:kernels/cuda/%.cu=$(BUILD)/obj/cuda/%.o)

# The GPUs that get native code, as far as nvcc knows them: the last two need CUDA 12.8. For example: make CUDA_ARCHS=90
CUDA_ARCHS ?= $(filter 80 90 100 120,$(NVCC_ARCHS))
NVCC_ARCHS := $(if $(NVCC),$(shell $(NVCC) --list-gpu-code 2>/dev/null | sed 's/sm_//' | awk '$$1 >= 80' | sort -n))
NVCC_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version 2>/dev/null | sed -n 's/.*release .*, V//p'))
NVCC_MAJOR = $(firstword $(subst ., ,$(NVCC_RELEASE)))
# Later GPUs compile the newest one's PTX when they first load it.
CUDA_PTX = compute_$(lastword $(shell printf '%s\n' $(CUDA_ARCHS) | sort -n))
CUDA_TARGETS = $(foreach arch,$(CUDA_ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
	-gencode=arch=$(CUDA_PTX),code=$(CUDA_PTX)
# Not every driver for CUDA 12 can read the tightest compression.
CUDA_COMPRESSION = -Xfatbin=-compress-all $(if $(filter 12,$(NVCC_MAJOR)),,--compress-mode=size)
# Line tables hold whole paths, and nvcc cannot shorten them. This name for the checkout keeps its real one out.
HERE = /proc/self/cwd
# As on the CPU, each a * b + c rounds as written, or two versions of a kernel could differ in their bits.
NVCC_FLAGS = -std=c++17 -O3 -lineinfo -fmad=false -I$(HERE) -I$(HERE)/kernels/include $(CUDA_TARGETS) \
	$(CUDA_COMPRESSION) -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra $(if $(WERROR),--Werror=all-warnings)

binaries: $(if $(NVCC),$(BUILD)/librille_cuda.so)

# The runtime is linked in, so a plug-in needs only the driver and one library, of which LD_LIBRARY_PATH can name another.
LINK_GPU_PLUGIN = $(NVCC) -shared $(CUDA_TARGETS) -Xlinker=--version-script=mk/plugins.map,--enable-new-dtags
from_folder = $(if $(1),-L$(1) -Xlinker=-rpath=$(1))

$(BUILD)/librille_cuda.so: $(CUDA_OBJECTS) mk/plugins.map
	@echo "link $@"
	@$(LINK_GPU_PLUGIN) -Xlinker=--no-undefined -o $@ $(CUDA_OBJECTS) $(call from_folder,$(CUDA_LIBRARIES)) -lcublasLt

# This file changes when the toolkit or the architectures do, so that everything is compiled again.
CUDA_CHOICE = $(BUILD)/obj/cuda/choice
.PHONY: check-cuda-choice

$(CUDA_CHOICE): check-cuda-choice
	@mkdir -p $(@D)
	@choice='CUDA $(NVCC_RELEASE) for $(sort $(CUDA_ARCHS))'; echo "$$choice" | cmp -s - $@ || echo "$$choice" >$@

check-cuda-choice:
	@[ '$(NVCC_MAJOR)' -ge 12 ] 2>/dev/null || { echo "Rille needs nvcc 12.0 or later, and $(NVCC) is" \
		"$(or $(NVCC_RELEASE),none). scripts/cuda-toolkit installs one; make NVCC= builds without." >&2; exit 1; }
	@[ -z '$(filter-out $(NVCC_ARCHS),$(or $(CUDA_ARCHS),none))' ] || \
		{ echo "CUDA_ARCHS is '$(CUDA_ARCHS)', but with nvcc $(NVCC_RELEASE) it takes some of: $(NVCC_ARCHS)" >&2; exit 1; }

# Beside each object stay its PTX for each architecture and what ptxas said of it, for `make test-cuda-build`.
$(BUILD)/obj/cuda/%.o: kernels/cuda/%.cu $(CUDA_CHOICE) | $(BUILD)/obj/libraries-checked
	@mkdir -p $(@:.o=.keep)
	@echo "nvcc $<"
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -Xptxas=-v --keep --keep-dir=$(@:.o=.keep) -c -o $@ $(HERE)/$< 2>$(@:.o=.log) || \
		{ cat $(@:.o=.log); exit 1; }
	@{ grep -vE '^ptxas info|bytes stack frame' $(@:.o=.log) >&2 || true; } $(KEEP_WARNINGS)
	@cat $(@:.o=.keep)/*.ptx >$(@:.o=.ptx) && rm -r $(@:.o=.keep)

-include $(CUDA_OBJECTS:.o=.d)
