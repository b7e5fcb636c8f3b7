// Advisory locks between processes, which the system releases when a process dies.
#pragma once

#include "ffi/runtime.h"

// Locks `file`, a FILE that is open on `path`, until it is closed.
// Returns 1, or 0 if the file must be opened again for another try.
int rille_lock_try(rille_host *host, void *file, const char *path);
