# The NCCL plug-in, which `make` builds where it finds nvcc and nccl.h; `make NCCL_HOME=` leaves it out.
NCCL_HOME ?= $(realpath $(patsubst %/include/nccl.h,%,$(firstword \
	$(wildcard $(addsuffix /include/nccl.h,$(CUDA_HOME) $(CUDA_TOP) $(if $(CUDA_HOME),/usr))))))
NCCL_LIBRARIES = $(firstword $(dir $(wildcard $(addsuffix /libnccl.so.2,$(NCCL_HOME)/lib64 $(NCCL_HOME)/lib))))
NCCL_CFLAGS = -fvisibility=hidden -isystem $(CUDA_HOME)/include -idirafter $(NCCL_HOME)/include
NCCL_PLUGIN = $(if $(and $(NVCC),$(NCCL_HOME)),$(BUILD)/librille_nccl.so)

NCCL_SOURCES := $(wildcard host/comm/nccl/*.c)
NCCL_OBJECTS := $(NCCL_SOURCES:%.c=$(BUILD)/obj/%.o)
$(NCCL_OBJECTS): RILLE_CFLAGS += $(NCCL_CFLAGS)
$(NCCL_OBJECTS): $(CUDA_CHOICE) | $(BUILD)/obj/libraries-checked

binaries: $(NCCL_PLUGIN)

# It is never unloaded, since NCCL has threads.
$(BUILD)/librille_nccl.so: $(NCCL_OBJECTS) mk/plugins.map
	@echo "link $@"
	@$(LINK_GPU_PLUGIN) -Xlinker=--no-undefined,-z,nodelete -o $@ $(NCCL_OBJECTS) \
		$(call from_folder,$(NCCL_LIBRARIES)) -l:libnccl.so.2

-include $(NCCL_OBJECTS:.o=.d)
