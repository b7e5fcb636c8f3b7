# `make lint` runs every linter, and goes on after a failure; each is a target too. `make format` rewrites files.
LINTERS = lint-clang-format lint-stylua lint-luacheck lint-shellcheck lint-ruff lint-lua-types lint-layers \
	lint-warnings lint-clang-tidy
.PHONY: lint format lint-packages tidy-files $(LINTERS)

LINT_BUILD = $(BUILD)/lint
files_named = $(sort $(shell find $(wildcard examples host kernels lua recipes scripts tests types) -name '$(1)'))
C_SOURCES := $(call files_named,*.c)
C_HEADERS := $(call files_named,*.h)
CXX_FILES := $(call files_named,*.cu) $(call files_named,*.cuh) $(call files_named,*.cc)
LUA_FILES = $(filter-out tests/fixtures/released_recipes/%,$(call files_named,*.lua)) .busted .luacheckrc
SHELL_FILES = $(shell grep -rlE --exclude='*.lua' '^#!.*[/ ](ba)?sh$$' .ci examples scripts tests)

# The tools are fetched first, one at a time, since they share a package cache.
lint:
	@for tool in stylua ruff lua-language-server; do scripts/lint-tool $$tool --version >/dev/null || true; done
	@$(MAKE) --no-print-directory $(JOBS) --keep-going --output-sync $(LINTERS)

format: lint-packages
	@clang-format -i $(C_SOURCES) $(C_HEADERS) $(CXX_FILES)
	@scripts/lint-tool stylua $(LUA_FILES)
	@scripts/lint-tool ruff check --quiet --select I --fix .
	@scripts/lint-tool ruff format --quiet .

$(LINTERS): lint-packages
lint-packages:
	@scripts/install-packages build lint mpi

lint-clang-format:
	@echo clang-format
	@clang-format --dry-run --Werror $(C_SOURCES) $(C_HEADERS) $(CXX_FILES)

lint-stylua:
	@echo stylua
	@scripts/lint-tool stylua --check $(LUA_FILES)

lint-luacheck:
	@echo luacheck
	@luacheck --quiet --no-color $(LUA_FILES)

lint-layers: lint-warnings # which builds the objects
	@echo layers
	@scripts/check-layers $(BUILD)

lint-shellcheck:
	@echo shellcheck
	@shellcheck --external-sources --check-sourced $(SHELL_FILES)

lint-ruff:
	@echo ruff
	@scripts/lint-tool ruff check --quiet .
	@scripts/lint-tool ruff format --quiet --diff .

# The server would otherwise write its logs and generated stubs where it is installed.
lint-lua-types:
	@echo lua-language-server
	@mkdir -p $(LINT_BUILD)
	@scripts/lint-tool lua-language-server --check=. --checklevel=Warning \
		--logpath=$(abspath $(LINT_BUILD))/luals/log --metapath=$(abspath $(LINT_BUILD))/luals/meta \
		>$(LINT_BUILD)/lua-types.txt || { sed 's/.*\r//' $(LINT_BUILD)/lua-types.txt; exit 1; }

COMPILED = $(LIBRARY_OBJECTS) $(BUILD)/obj/host/cli/main.o $(CUDA_OBJECTS) $(NCCL_OBJECTS) $(BUILD)/librille_*.so

# This and clang-tidy run in a second make, which can ask pkg-config about packages that were installed just now.
lint-warnings:
	@echo "$(CC)'s warnings"
	@$(MAKE) --no-print-directory $(JOBS) --keep-going --silent binaries
	@! cat $(COMPILED:=.warnings) 2>/dev/null | grep ''

lint-clang-tidy:
	@echo clang-tidy
	@$(MAKE) --no-print-directory $(JOBS) --keep-going --silent --output-sync tidy-files

NCCL_TIDIED = $(NCCL_SOURCES:%=$(LINT_BUILD)/%.tidy)
$(NCCL_TIDIED): RILLE_CFLAGS += $(NCCL_CFLAGS)

tidy-files: $(filter-out $(NCCL_TIDIED),$(C_SOURCES:%=$(LINT_BUILD)/%.tidy)) \
	$(if $(and $(CUDA_HOME),$(NCCL_HOME)),$(NCCL_TIDIED) $(CXX_TIDIED))

# These files are compiled once per ISA; one of them stands for all.
TIDY_SET = $(firstword $(ISAS_$(PROCESSOR)) generic)
$(LINT_BUILD)/kernels/cpu/%.tidy: TIDY_ISA = $(FLAGS_$(TIDY_SET)) -DRILLE_ISA=$(TIDY_SET)

$(LINT_BUILD)/%.tidy: % $(C_HEADERS) .clang-tidy
	@mkdir -p $(@D)
	@clang-tidy --quiet $< -- $(RILLE_CFLAGS) $(MPI_CFLAGS) $(TIDY_ISA) >$@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@

# Debian's clang is older than CUDA 13, so it reads the kernels as the emulator compiles them. The emulator defines
# NVIDIA's own names, and thread indices are unsigned but small, as are the products of tile sizes.
CXX_TIDIED = $(patsubst %,$(LINT_BUILD)/%.tidy,$(filter %.cu %.cc,$(CXX_FILES)))
CXX_UNCHECKED = bugprone-reserved-identifier readability-inconsistent-declaration-parameter-name \
	bugprone-narrowing-conversions bugprone-implicit-widening-of-multiplication-result

$(CXX_TIDIED): $(LINT_BUILD)/%.tidy: % $(C_HEADERS) $(filter %.cuh,$(CXX_FILES)) .clang-tidy
	@mkdir -p $(@D)
	@clang-tidy --quiet --checks=$$(printf -- '-%s,' $(CXX_UNCHECKED)) $< -- -x c++ -std=c++17 -Wall -Wextra \
		-Wno-unknown-pragmas -I. -Ikernels/include -isystem $(CUDA_HOME)/include -idirafter $(NCCL_HOME)/include \
		'-D__builtin_clear_padding(x)=(void)(x)' \
		$(if $(filter %.cu,$<),-include tests/cuda_emulator/intrinsics.h) >$@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@
