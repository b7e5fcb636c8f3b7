# Tests of the CUDA and NCCL plug-ins that need no GPU: on the emulator, and of what nvcc made.
.PHONY: cuda-emulator test-cuda-emulated test-nccl-emulated test-cuda-build

# tests/cuda/run has the specs that a real GPU gets too. Those in tests/cuda_emulator need the emulator.
ON_EMULATOR = $(SANITIZER_OPTIONS) $(FEW_CASES) RILLE_CUDA_PLUGIN=$(abspath $(EMULATED_PLUGIN)) RILLE_CUDA_CACHE=off \
	RILLE_TEST_TINY=1 RILLE_EMULATOR_PROBE=$(abspath $(EMULATOR_PROBE))
EMULATED_SUITES = $(addprefix emulated-,library recipes kernels products tiles invariance runtime)
EMULATED_AGAIN = $(addprefix emulated-again-,kernels products invariance)
EMULATED_TILES = $(addprefix emulated-tiles-,small large decode)
.PHONY: $(EMULATED_SUITES) $(EMULATED_AGAIN) $(EMULATED_TILES) emulated-faults

cuda-emulator: sanitized
	@$(if $(and $(CUDA_HOME),$(NCCL_HOME)),,$(error this needs CUDA's and NCCL's headers; scripts/cuda-toolkit gets them))
	@scripts/install-packages cuda-emulator
	@$(MAKE) --no-print-directory $(JOBS) --silent $(EMULATED_PLUGIN) $(EMULATOR_PROBE)

# The emulated machine has five GPUs for this. Leaks are not reported, since Open MPI has its own.
NCCL_SPECS = tests/cuda/layouts_spec.lua tests/cuda/ranks_spec.lua $(call specs_in,tests/nccl_emulated)

test-nccl-emulated: cuda-emulator
	+@$(ON_EMULATOR) ASAN_OPTIONS=exitcode=99:detect_leaks=0 RILLE_EMULATOR_GPUS=5 \
		$(call side_by_side,$(BUILD)/sanitized/rille test $(ARGS),$(NCCL_SPECS))

test-cuda-emulated: cuda-emulator
	@$(MAKE) --no-print-directory $(JOBS) --silent $(PLANTED_PLUGINS)
	+@$(MAKE_SIDE_BY_SIDE) $(EMULATED_SUITES) $(EMULATED_AGAIN) $(EMULATED_TILES) emulated-faults

$(EMULATED_SUITES): emulated-%:
	@echo $@
	@$(ON_EMULATOR) tests/cuda/run $(BUILD)/sanitized/rille $* $(SELECTED)

# Once more with the other GEMM, and with the threads in another order.
$(EMULATED_AGAIN): emulated-again-%:
	@echo $@
	@$(ON_EMULATOR) RILLE_CUDA_GEMM=own RILLE_EMULATOR_SEED=2 tests/cuda/run $(BUILD)/sanitized/rille $* $(SELECTED)

# The op table's rows that have several sizes of tile, in each size, and attention's bad input. A tag is a Lua pattern.
$(EMULATED_TILES): TILED_ROWS = attention$$,matmul$$,int8_matmul$$
emulated-tiles-decode: TILED_ROWS = attention$$
$(EMULATED_TILES): IN_TILES = $(ON_EMULATOR) RILLE_CUDA_GEMM=own RILLE_CUDA_TILES=$*

$(EMULATED_TILES): emulated-tiles-%:
	@echo $@
	@$(IN_TILES) tests/cuda/run $(BUILD)/sanitized/rille kernels '--tags=$(TILED_ROWS)'
	@$(IN_TILES) tests/cuda/run $(BUILD)/sanitized/rille runtime --filter=attention

emulated-faults:
	@echo $@
	@$(ON_EMULATOR) $(BUILD)/sanitized/rille test tests/cuda_emulator

test-cuda-build: all
	@scripts/install-packages test
	$(BUILD)/rille test tests/cuda_build
