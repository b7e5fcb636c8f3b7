# Programs that embed Rille, and the REPL in a real terminal.
.PHONY: test-embedding embedding-programs

test-embedding: all
	@scripts/install-packages test terminal embedding
	@$(MAKE) --no-print-directory --silent $(JOBS) embedding-programs
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/embedding tests/terminal))

EMBEDDING_PROGRAMS = $(addprefix $(BUILD)/embedding/,hosts values runs game c_reward)
embedding-programs: $(EMBEDDING_PROGRAMS)

$(BUILD)/embedding/hosts $(BUILD)/embedding/values $(BUILD)/embedding/runs: $(BUILD)/embedding/%: \
	tests/embedding/%.c tests/embedding/cases.h
$(BUILD)/embedding/game: $(wildcard examples/game/*.[ch])
$(BUILD)/embedding/c_reward: examples/c_reward/main.c

# With ASan in the program, whatever the library leaks is found too. hosts.c counts the memory itself.
$(filter-out %/hosts,$(EMBEDDING_PROGRAMS)): PROGRAM_FLAGS = -fsanitize=address

$(EMBEDDING_PROGRAMS): host/include/rille.h | $(BUILD)/librille.so
	@mkdir -p $(@D)
	@$(CC) -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -O1 -g $(PROGRAM_FLAGS) -Ihost/include -o $@ $(filter %.c,$^) \
		-L$(BUILD) -lrille -luv -lm -pthread -Wl,-rpath,'$$ORIGIN/..'
