#pragma once

#include "ffi/runtime.h"
#include "rille_kernel.h"

typedef struct {
    const char *name;
    const char *signature;
    int argument_count;
} rille_builtin_kernel;

// NULL past the last one.
const rille_builtin_kernel *rille_builtin_kernel_at(int slot);
// Refuses what the signature cannot express. NULL for most kernels.
rille_kernel_body rille_builtin_kernel_check(int slot);

// Kernel sets count from 0: the reference, then the ISAs from slowest to fastest. The name is NULL past the last one.
const char *rille_kernel_set_name(int set);
int rille_kernel_set_supported(int set);
rille_kernel_body rille_kernel_set_body(int set, int slot);

// Runs `check`, if there is one, and then `body`.
int rille_kernel_launch(rille_host *host, rille_kernel_body check, rille_kernel_body body,
                        const rille_argument *arguments, int threads);

// Whether an i32 tensor has an element outside [0, limit); the first one goes into `found`.
int rille_index_out_of_range(int32_t *found, const rille_view *indices, int64_t limit);

// The processors that this process may use, or what OMP_NUM_THREADS says.
int rille_processor_count(void);
