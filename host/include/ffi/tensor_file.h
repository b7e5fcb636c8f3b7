// Moves tensor bytes between files and memory. A failure leaves its cause alone, and the caller adds the path.
#pragma once

#include <stdint.h>

#include "ffi/runtime.h"
#include "ffi/tensor.h"

typedef enum { RILLE_STORED_AS_IS, RILLE_STORED_F16, RILLE_STORED_F64 } rille_stored_form;

// Fills `bytes` bytes of `data` from the file at `offset`. f16 and f64 elements arrive as f32.
int rille_file_read(rille_host *host, void *data, int64_t bytes, int descriptor, int64_t offset,
                    rille_stored_form form);

// A storage of a file's first bytes, which the system reads when they are used and may drop again. It must not be
// written to, and outlives the descriptor and the file's name. NULL on failure.
rille_storage *rille_file_map(rille_host *host, int64_t bytes, int descriptor);

// Appends at the file's current position.
int rille_file_write(rille_host *host, int descriptor, const void *data, int64_t bytes);
