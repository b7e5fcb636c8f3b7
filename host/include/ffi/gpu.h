// The host's GPU. All but `rille_gpu_open` need it to have succeeded.
#pragma once

#include "ffi/runtime.h"
#include "rille_kernel.h"

// Loads the back end at `path` and opens the GPU of process `rank` among the `ranks` on this machine.
int rille_gpu_open(rille_host *host, const char *path, int rank, int ranks);
// Its number among the GPUs that this process sees, how many those are, and the stream of its kernels.
int rille_gpu_ordinal(rille_host *host);
int rille_gpu_count(rille_host *host);
void *rille_gpu_stream(rille_host *host);
const char *rille_gpu_name(rille_host *host);
double rille_gpu_bytes(rille_host *host);
// What no process has allocated; or the failure status.
double rille_gpu_free_bytes(rille_host *host);
double rille_gpu_declined_products(rille_host *host);
// Lines for the user. The caller empties it when it has shown them.
char *rille_gpu_notes(rille_host *host);
rille_kernel_body rille_gpu_body(rille_host *host, int slot);

// Returns at once, and `from` may then change.
int rille_gpu_upload(rille_host *host, void *to, const void *from, size_t bytes);
// These two block, and fail if an earlier kernel met bad input.
int rille_gpu_download(rille_host *host, void *to, const void *from, size_t bytes);
int rille_gpu_synchronize(rille_host *host);
// Fails as they do for the work that is done by now, and blocks only then.
int rille_gpu_check(rille_host *host);
// From now on those three fail with this reason, since results on the GPU may be wrong. Once, from any thread.
void rille_gpu_spoil(void *host, const char *reason);

// Marks the end of the work so far, and returns the mark's number. The loop wakes when the GPU gets there, and has
// downloaded these bytes, if there are any. `to` must last until then.
int64_t rille_gpu_mark(rille_host *host, void *to, const void *from, size_t bytes);
// 1 or 0; or the failure status, if it never will.
int rille_gpu_has_reached(rille_host *host, int64_t mark);

// From now on each kernel is waited for, so that tallies hold the GPU's time.
void rille_gpu_time_kernels(rille_host *host);
