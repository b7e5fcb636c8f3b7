#pragma once

#include "ffi/tensor.h"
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

// Number 0 is the reference, and the ISAs follow from slowest to fastest. The name is NULL past the last one.
const char *rille_isa_name(int isa);
int rille_isa_supported(int isa);
rille_kernel_body rille_isa_body(int isa, int slot);

enum { RILLE_MAX_ARGUMENTS = 32 };

// One argument or result of a call: a tensor, or else a value. A tensor that was left out is a value of zeros.
typedef struct {
    const char *name;
    int is_tensor, is_written;
    rille_argument value;
    rille_view view;
    rille_storage *storage;
    int64_t limit; // a tensor's elements must be below it, unless it is negative
} rille_operand;

// What a kernel has cost so far.
typedef struct {
    double calls, seconds;
} rille_tally;

// A call whose dtypes and shapes fit the kernel's signature.
typedef struct {
    const char *name;
    rille_kernel_body check, body; // `check` may be NULL
    rille_tally *tally;
    rille_device device; // of the body and of every tensor
    int count;
    rille_operand *operands;
} rille_call;

int rille_kernel_launch(rille_host *host, const rille_call *call, int threads);

// The processors that this process may use, or what OMP_NUM_THREADS says.
int rille_processor_count(void);
