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
# Later GPUs compile the PTX when they first load it.
CUDA_TARGETS = -gencode=arch=compute_80,code=sm_80 '-gencode=arch=compute_90,code=[sm_90,compute_90]'
# Line tables hold whole paths, and nvcc cannot shorten them. This name for the checkout keeps its real one out.
HERE = /proc/self/cwd
# As on the CPU, each a * b + c rounds as written, or two versions of a kernel could differ in their bits.
NVCC_FLAGS = -std=c++17 -O3 -lineinfo -fmad=false -I$(HERE) -I$(HERE)/kernels/include $(CUDA_TARGETS) \
	-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra $(if $(WERROR),--Werror=all-warnings)

binaries: $(if $(NVCC),$(BUILD)/librille_cuda.so)

# The runtime is linked in, so a plug-in needs only the driver and one library, of which LD_LIBRARY_PATH can name another.
LINK_GPU_PLUGIN = $(NVCC) -shared $(CUDA_TARGETS) -Xlinker=--version-script=mk/plugins.map,--enable-new-dtags
from_folder = $(if $(1),-L$(1) -Xlinker=-rpath=$(1))

$(BUILD)/librille_cuda.so: $(CUDA_OBJECTS) mk/plugins.map
	@echo "link $@"
	@$(LINK_GPU_PLUGIN) -o $@ $(CUDA_OBJECTS) $(call from_folder,$(CUDA_LIBRARIES)) -lcublasLt

# Beside each object stay its PTX and what ptxas said of it, for `make test-cuda-build`.
$(BUILD)/obj/cuda/%.o: kernels/cuda/%.cu | $(BUILD)/obj/libraries-checked
	@mkdir -p $(@:.o=.keep)
	@echo "nvcc $<"
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -Xptxas=-v --keep --keep-dir=$(@:.o=.keep) -c -o $@ $(HERE)/$< 2>$(@:.o=.log) || \
		{ cat $(@:.o=.log); exit 1; }
	@{ grep -vE '^ptxas info|bytes stack frame' $(@:.o=.log) >&2 || true; } $(KEEP_WARNINGS)
	@mv $(@:.o=.keep)/$*.compute_90.ptx $(@:.o=.ptx) && rm -r $(@:.o=.keep)

-include $(CUDA_OBJECTS:.o=.d)
