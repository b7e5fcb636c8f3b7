// Runs a kernel body with its context.
#include <omp.h>

#include "ffi/kernels.h"
#include "host/runtime/host.h"
#include "kernels/table.h"

typedef struct {
    rille_context context; // first, so that a context is its launch
    rille_host *host;
    rille_storage *scratch;
} launch;

static void *workspace(rille_context *context, size_t bytes) {
    launch *l = (launch *)context;
    rille_storage_release(l->scratch);
    l->scratch = bytes <= INT64_MAX ? rille_storage_create(l->host, (int64_t)bytes) : NULL;
    return l->scratch ? l->scratch->data : NULL;
}

int rille_kernel_launch(rille_host *host, rille_kernel_body check, rille_kernel_body body,
                        const rille_argument *arguments, int threads) {
    launch l = {{threads, NULL, workspace}, host, NULL};
    const char *failure = check ? check(&l.context, arguments) : NULL;
    if (!failure)
        failure = body(&l.context, arguments);
    rille_storage_release(l.scratch);
    return failure ? host_fail(host, "%s", failure) : 0;
}

const char *rille_kernel_set_name(int set) {
    return kernel_sets[set].name;
}

int rille_kernel_set_supported(int set) {
    return kernel_sets[set].is_supported();
}

rille_kernel_body rille_kernel_set_body(int set, int slot) {
    return kernel_sets[set].bodies[slot];
}

int rille_processor_count(void) {
    return omp_get_max_threads();
}
