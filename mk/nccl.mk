# The NCCL plug-in, which `make` builds where it finds nvcc and nccl.h; `make NCCL_HOME=` leaves it out.
NCCL_HOME ?= $(realpath $(patsubst %/include/nccl.h,%,$(firstword \
	$(wildcard $(addsuffix /include/nccl.h,$(CUDA_HOME) $(CUDA_TOP) $(if $(CUDA_HOME),/usr))))))
NCCL_LIBRARIES = $(firstword $(dir $(wildcard $(addsuffix /libnccl.so.2,$(NCCL_HOME)/lib64 $(NCCL_HOME)/lib))))
NCCL_CFLAGS = -fvisibility=hidden -isystem $(CUDA_HOME)/include -idirafter $(NCCL_HOME)/include
NCCL_PLUGIN = $(if $(and $(NVCC),$(NCCL_HOME)),$(BUILD)/librille_nccl.so)

NCCL_SOURCES := $(wildcard host/comm/nccl/*.c)
NCCL_OBJECTS := $(NCCL_SOURCES:%.c=$(BUILD)/obj/%.o)
$(NCCL_OBJECTS): RILLE_CFLAGS += $(NCCL_CFLAGS)

binaries: $(NCCL_PLUGIN)

# As in the CUDA plug-in, the runtime is linked in, and LD_LIBRARY_PATH can name another NCCL. It is never unloaded,
# since NCCL has threads.
$(BUILD)/librille_nccl.so: $(NCCL_OBJECTS)
	@echo "link $@"
	@$(NVCC) -shared $(CUDA_TARGETS) -o $@ $(NCCL_OBJECTS) -l:libnccl.so.2 \
		-Xlinker=--no-undefined,--exclude-libs=ALL,--enable-new-dtags,-z,nodelete \
		$(if $(NCCL_LIBRARIES),-L$(NCCL_LIBRARIES) -Xlinker=-rpath=$(NCCL_LIBRARIES))

-include $(NCCL_OBJECTS:.o=.d)
