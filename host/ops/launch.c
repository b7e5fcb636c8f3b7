// Runs a kernel body with its context.
#include "host/ops/launch.h"

#include <omp.h>

#include "host/tensor/gpu.h"
#include "kernels/element.h"
#include "kernels/table.h"

static void *workspace(rille_context *context, size_t bytes) {
    launcher *l = (launcher *)context;
    if (!l->scratch || bytes > l->scratch_bytes) {
        rille_storage_release(l->scratch);
        l->scratch = bytes <= INT64_MAX / 2 ? rille_storage_create(l->host, l->device, (int64_t)bytes, NULL) : NULL;
        l->scratch_bytes = bytes;
    }
    l->lacks_scratch = !l->scratch;
    return l->scratch ? l->scratch->data : NULL;
}

// INT64_MAX if any is negative.
static int64_t largest_index(const int32_t *indices, int64_t count) {
    int32_t largest = 0, signs = 0;
#pragma omp simd reduction(max : largest) reduction(| : signs)
    for (int64_t i = 0; i < count; i++) {
        largest = indices[i] > largest ? indices[i] : largest;
        signs |= indices[i];
    }
    return signs < 0 ? INT64_MAX : largest;
}

// The first element of an i32 tensor that is not from 0 to limit - 1, or NULL.
static const int32_t *find_out_of_range(rille_view indices, int64_t limit) {
    // A broadcast index need only be read once.
    int64_t step = 0;
    int long_dimensions = 0;
    for (int d = 0; d < indices.rank; d++) {
        if (indices.shape[d] > 1 && indices.strides[d] == 0) {
            indices.count /= indices.shape[d];
            indices.shape[d] = 1;
        } else if (indices.shape[d] > 1) {
            step = indices.strides[d];
            long_dimensions++;
        }
    }
    if (long_dimensions == 1 && step == 1 && largest_index(indices.data, indices.count) < limit)
        return NULL;
    for (int64_t i = 0; i < indices.count; i++) {
        const int32_t *index = (int32_t *)indices.data + (long_dimensions > 1 ? strided_offset(&indices, i) : i * step);
        if (*index < 0 || *index >= limit)
            return index;
    }
    return NULL;
}

void note_call(const rille_call *call) {
    for (int i = 0; i < call->count; i++) {
        if (call->operands[i].is_written && call->operands[i].storage)
            call->operands[i].storage->version++;
    }
    call->tally->calls++;
}

int launch(launcher *with, rille_host *host, const rille_call *call, int threads) {
    double start = omp_get_wtime();
    const host_gpu *own = call->device == RILLE_GPU ? &host->gpu : NULL;
    rille_argument arguments[RILLE_MAX_ARGUMENTS];
    for (int i = 0; i < call->count; i++) {
        const rille_operand *operand = &call->operands[i];
        arguments[i] = operand->is_tensor ? (rille_argument){.view = &operand->view} : operand->value;
        const int32_t *stray = operand->limit >= 0 && !own ? find_out_of_range(operand->view, operand->limit) : NULL;
        if (stray)
            return host_fail(host, "%s: %s holds %d, which is not from 0 to %lld", call->name, operand->name, *stray,
                             (long long)operand->limit - 1);
    }
    note_call(call);
    with->context = (rille_context){threads, own ? own->facts.stream : NULL, workspace, own ? own->device : NULL};
    with->host = host;
    with->device = call->device;
    with->lacks_scratch = false;
    const char *failure = call->check ? call->check(&with->context, arguments) : NULL;
    if (!failure)
        failure = call->body(&with->context, arguments);
    if (!failure && own && own->times_kernels && rille_gpu_synchronize(host) != 0)
        return -1;
    call->tally->seconds += omp_get_wtime() - start;
    if (failure && with->lacks_scratch)
        return host_fail(host, "%s: %s of %.0f MB (in a recipe, lower --micro-tokens)", call->name, failure,
                         (double)with->scratch_bytes / 1e6);
    return failure ? host_fail(host, "%s: %s", call->name, failure) : 0;
}

int rille_kernel_launch(rille_host *host, const rille_call *call, int threads) {
    launcher once = {0};
    int status = launch(&once, host, call, threads);
    rille_storage_release(once.scratch);
    return status;
}

const char *rille_isa_name(int isa) {
    return kernel_isas[isa].name;
}

int rille_isa_supported(int isa) {
    return kernel_isas[isa].is_supported();
}

rille_kernel_body rille_isa_body(int isa, int slot) {
    return kernel_isas[isa].bodies[slot];
}

int rille_processor_count(void) {
    return omp_get_max_threads();
}
