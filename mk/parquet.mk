# `make parquet` sets up the plug-in that reads Parquet: a small program, with DuckDB's library beside it. That comes
# from conda-forge, unless DUCKDB names a libduckdb.so.
.PHONY: parquet
PARQUET = $(BUILD)/parquet

parquet: all
	@$(MAKE) --no-print-directory --silent $(PARQUET)/rille-parquet

binaries: $(if $(wildcard $(PARQUET)/libduckdb.so),$(PARQUET)/rille-parquet)
test-python: parquet

$(PARQUET)/libduckdb.so: $(DUCKDB)
	@CC='$(CC)' scripts/duckdb $(@D) $(DUCKDB)

# An RPATH wins over LD_LIBRARY_PATH, where a conda environment may have an older libstdc++.
$(PARQUET)/rille-parquet: $(wildcard host/io/parquet/*.[ch]) $(PARQUET)/libduckdb.so
	@echo "link $@"
	@$(CC) $(filter-out -fopenmp,$(RILLE_CFLAGS)) $(LDFLAGS) -o $@ $(filter %.c,$^) -L$(@D) -lduckdb \
		-Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,'$$ORIGIN' $(KEEP_WARNINGS)
