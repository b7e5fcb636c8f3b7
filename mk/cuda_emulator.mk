# The CUDA and NCCL plug-ins built for the CPU, with tests/cuda_emulator in place of the GPU, the runtime, cuBLASLt and
# NCCL. That needs their headers and g++ 11 or later, and loads only into a program that was built with ASan.
EMULATOR_BUILD = $(BUILD)/cuda-emulated
EMULATED_PLUGIN = $(EMULATOR_BUILD)/librille_cuda.so
EMULATOR_PROBE = $(EMULATOR_BUILD)/probe

emulator_objects = $(patsubst %,$(EMULATOR_BUILD)/%.o,$(wildcard $(1)))
EMULATOR_DEVICE_OBJECTS := $(call emulator_objects,tests/cuda_emulator/device/*.cc)
EMULATOR_HOST_OBJECTS := $(call emulator_objects,tests/cuda_emulator/host/*.cc tests/cuda_emulator/nccl/*.cc)
EMULATOR_OBJECTS := $(EMULATOR_DEVICE_OBJECTS) $(EMULATOR_HOST_OBJECTS)
EMULATED_PLUGIN_OBJECTS := $(call emulator_objects,kernels/cuda/*.cu)
EMULATED_NCCL_OBJECTS := $(call emulator_objects,$(NCCL_SOURCES))
EMULATOR_PROBE_OBJECTS := $(call emulator_objects,tests/cuda_emulator/probe/*.cu)

# tests/cuda_emulator/device/math.cc mocks these.
EMULATED_MATH = expf exp2f expm1f logf log2f log1pf sinf cosf sincosf tanhf erff powf

EMULATOR_CXXFLAGS = -x c++ -std=c++17 -Wall -Wextra $(WERROR) -g1 -fPIC -ffp-contract=off -fno-math-errno \
	-fno-strict-aliasing -fno-omit-frame-pointer -fno-semantic-interposition \
	-I. -Ikernels/include -isystem $(CUDA_HOME)/include -idirafter $(NCCL_HOME)/include
# Tracking the lifetime of local variables would slow every thread, and ASan's stacks for it know nothing of fibers.
EMULATOR_ASAN = -fsanitize=address -fno-sanitize-address-use-after-scope --param asan-use-after-return=0
EMULATOR_LDFLAGS = -fsanitize=address,undefined -pthread $(EMULATED_MATH:%=-Wl,--wrap=%) $(LDFLAGS)

$(EMULATOR_DEVICE_OBJECTS): EMULATOR_PART_FLAGS = -O3 -fvisibility=hidden -fno-exceptions
$(EMULATOR_HOST_OBJECTS): EMULATOR_PART_FLAGS = -O1 -fvisibility=hidden -fno-exceptions $(EMULATOR_ASAN)
$(EMULATED_PLUGIN_OBJECTS) $(EMULATOR_PROBE_OBJECTS): EMULATOR_PART_FLAGS = $(EMULATED_SOURCE_FLAGS)
EMULATED_SOURCE_FLAGS = -O1 -fvisibility-inlines-hidden \
	$(EMULATOR_ASAN) -fsanitize=undefined -fno-sanitize-recover=all $(EMULATED_MATH:%=-fno-builtin-%) \
	-Wno-unknown-pragmas -include tests/cuda_emulator/intrinsics.h

$(EMULATOR_BUILD)/%.o: % mk/cuda_emulator.mk
	@mkdir -p $(@D)
	@echo "c++ $< (emulated)"
	@$(CXX) $(EMULATOR_CXXFLAGS) $(EMULATOR_PART_FLAGS) -MMD -MP -c -o $@ $<

$(EMULATED_NCCL_OBJECTS): $(EMULATOR_BUILD)/%.o: % mk/cuda_emulator.mk
	@mkdir -p $(@D)
	@echo "cc $< (emulated)"
	@$(CC) $(RILLE_CFLAGS) $(NCCL_CFLAGS) $(SANITIZERS) -MMD -MP -c -o $@ $<

# It is never unloaded, since it has a thread and a signal handler.
LINK_EMULATED_PLUGIN = $(CXX) -shared $(EMULATOR_LDFLAGS) -Wl,--no-undefined,-Bsymbolic,-z,nodelete

# One file is both plug-ins, so that they have one device.
$(EMULATED_PLUGIN): $(EMULATED_PLUGIN_OBJECTS) $(EMULATED_NCCL_OBJECTS) $(EMULATOR_OBJECTS)
	@echo "link $@"
	@$(LINK_EMULATED_PLUGIN) -o $@ $^
	@ln -sf $(@F) $(@D)/librille_nccl.so

# planted/NAME.sed puts a fault into a copy of the kernels, of which NAME.cu then takes the place of the real one.
PLANTED_PLUGINS := $(patsubst tests/cuda_emulator/%.sed,$(EMULATOR_BUILD)/%.so,$(wildcard tests/cuda_emulator/planted/*.sed))

$(EMULATOR_BUILD)/planted/%.so: tests/cuda_emulator/planted/%.sed $(EMULATED_PLUGIN)
	@rm -rf $(@:.so=) && mkdir -p $(@:.so=)/kernels && cp -r kernels/cuda $(@:.so=)/kernels
	@sed -i -f $< $(@:.so=)/kernels/cuda/*
	@$(CXX) -I$(@:.so=) $(EMULATOR_CXXFLAGS) $(EMULATED_SOURCE_FLAGS) -c -o $(@:.so=.o) $(@:.so=)/kernels/cuda/$*.cu
	@$(LINK_EMULATED_PLUGIN) -o $@ $(@:.so=.o) $(filter-out %/$*.cu.o,$(EMULATED_PLUGIN_OBJECTS)) $(EMULATOR_OBJECTS)

$(EMULATOR_PROBE): $(EMULATOR_PROBE_OBJECTS) $(EMULATOR_OBJECTS)
	@echo "link $@"
	@$(CXX) $(EMULATOR_LDFLAGS) -o $@ $^

-include $(patsubst %.o,%.d,$(EMULATOR_OBJECTS) $(EMULATED_PLUGIN_OBJECTS) $(EMULATED_NCCL_OBJECTS) \
	$(EMULATOR_PROBE_OBJECTS))
