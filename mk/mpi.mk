# The MPI plug-in, which `make` builds where pkg-config finds Open MPI. `make ranks` installs that first.
.PHONY: ranks two-hosts test-ranks
MPI_CFLAGS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags ompi-c 2>/dev/null))

binaries: $(if $(MPI_CFLAGS),$(BUILD)/librille_mpi.so)

# It is never unloaded, since MPI has threads and exit handlers.
$(BUILD)/librille_mpi.so: $(wildcard host/comm/mpi/*.[ch]) host/include/ffi/mpi.h kernels/include/rille_kernel.h \
		host/comm/clock.h mk/plugins.map
	@mkdir -p $(@D)
	@echo "link $@"
	@$(CC) $(RILLE_CFLAGS) $(MPI_CFLAGS) -shared -pthread -Wl,-z,nodelete,--version-script=mk/plugins.map \
		$(LDFLAGS) -o $@ $(filter %.c,$^) $(shell pkg-config --libs ompi-c) $(KEEP_WARNINGS)

ranks:
	@scripts/install-packages build mpi
	@$(MAKE) --no-print-directory all

# What tests/support/hosts.lua needs.
two-hosts: ranks
	@scripts/install-packages hosts

test-real-model: two-hosts

test-ranks: two-hosts
	@scripts/install-packages test
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/ranks))
