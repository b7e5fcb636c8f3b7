# nvcc's objects linked with tests/cuda_counts/mock, which counts calls and runs no kernel.
.PHONY: cuda-counts test-cuda-counts

COUNTING_PLUGIN = $(BUILD)/cuda-counts/librille_cuda.so
# The benchmark names those of an earlier release here.
COUNTED_OBJECTS = $(CUDA_OBJECTS)

$(COUNTING_PLUGIN): $(COUNTED_OBJECTS) $(wildcard tests/cuda_counts/mock/*)
	@mkdir -p $(@D)
	@echo "link $@"
	@$(CXX) -std=c++17 -O2 -Wall -Wextra $(WERROR) -shared -fPIC -isystem $(CUDA_HOME)/include \
		-Wl,--no-undefined,-Bsymbolic -o $@ $(filter %.o %.cc,$^)

cuda-counts: all
	@$(if $(NVCC),,$(error this needs nvcc; scripts/cuda-toolkit gets it))
	@$(MAKE) --no-print-directory --silent $(COUNTING_PLUGIN)

test-cuda-counts: cuda-counts
	@scripts/install-packages test
	@RILLE_CUDA_PLUGIN=$(abspath $(COUNTING_PLUGIN)) $(BUILD)/rille test tests/cuda_counts
