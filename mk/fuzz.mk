# The fuzzers of tests/fuzz. `make fuzz` gives each ten minutes; `make test-fuzz` is a short pass.
.PHONY: fuzz test-fuzz fuzzer

FUZZ_BUILD = $(BUILD)/fuzz
FUZZ_SECONDS ?= 600

# For example: make fuzz ARGS=--filter=template FUZZ_SECONDS=60
fuzz: fuzzer
	RILLE_FUZZ_SECONDS=$(FUZZ_SECONDS) $(BUILD)/rille test tests/fuzz --tags=search $(ARGS)

test-fuzz: fuzzer
	$(BUILD)/rille test tests/fuzz $(ARGS)

fuzzer: all
	@scripts/install-packages test fuzz
	@$(MAKE) --no-print-directory --silent $(JOBS) $(FUZZ_BUILD)/fuzzer

# Only the parsers and the tensors' allocator are compiled again; the other objects are those of the ordinary build.
FUZZ_SOURCES := $(wildcard host/text/*.c host/io/data*.c host/io/json*.c) host/io/tensor_file.c host/io/utf8.c \
	host/tensor/allocator.c
FUZZ_OBJECTS := $(FUZZ_SOURCES:%.c=$(FUZZ_BUILD)/obj/%.o)
FUZZ_SHARED_OBJECTS := $(filter-out $(FUZZ_SOURCES:%.c=$(BUILD)/obj/%.o),$(LIBRARY_OBJECTS))
# The allocator knows ASan by GCC's macro, which clang lacks.
FUZZ_CFLAGS = $(filter-out -fopenmp,$(RILLE_CFLAGS)) -O1 -g1 $(SANITIZERS) -D__SANITIZE_ADDRESS__=1

$(FUZZ_BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "clang $<"
	@clang $(FUZZ_CFLAGS) -fsanitize=fuzzer-no-link -MMD -MP -c -o $@ $<

# The harness is not instrumented: its hook runs at every line of Lua.
$(FUZZ_BUILD)/harness.o: tests/fuzz/harness.c
	@mkdir -p $(@D)
	@$(CC) $(RILLE_CFLAGS) -MMD -MP -c -o $@ $<

$(FUZZ_BUILD)/fuzzer: $(FUZZ_BUILD)/harness.o $(FUZZ_OBJECTS) $(FUZZ_SHARED_OBJECTS)
	@echo "link $@"
	@clang $(SANITIZERS) -fsanitize=fuzzer -rdynamic $(LDFLAGS) -o $@ $^ $(LIBRARIES) -lgomp

-include $(FUZZ_OBJECTS:.o=.d) $(FUZZ_BUILD)/harness.d
