# `make dist` packs Rille for a host that can install nothing, and `make gpu-check` checks it on a GPU.
.PHONY: dist gpu-check test-dist

DIST = $(BUILD)/dist/rille

# The Parquet reader is over a third of the archive. `make dist DIST_PARQUET=` leaves it out.
DIST_PARQUET = parquet

dist: ranks $(DIST_PARQUET)
	@scripts/install-packages test dist
	@CUDA_HOME='$(CUDA_HOME)' PARQUET='$(if $(DIST_PARQUET),$(PARQUET))' \
		scripts/dist $(DIST) $(BUILD)/rille $(BUILD)/$(SONAME) $(BUILD)/librille_mpi.so \
		$(BUILD)/librille_onednn.so $(BUILD)/librille_server.so $(if $(NVCC),$(BUILD)/librille_cuda.so) $(NCCL_PLUGIN)

# For example: make gpu-check ARGS='kernels bench'
gpu-check: ranks
	@scripts/install-packages test
	@scripts/gpu-check --rille $(BUILD)/rille --out $(BUILD)/gpu-check $(ARGS)

test-dist: dist
	+@RILLE_DIST=$(abspath $(DIST)).tar.gz $(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/dist))
