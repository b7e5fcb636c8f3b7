// Lua's FFI reads the headers in this folder with their preprocessor lines removed, so they hold plain declarations.
// They are private to Rille's own Lua modules.
#pragma once

#include "rille.h"

// Ends a sleep of the host's loop. Any thread may call it.
void rille_host_wake(void *host);

int rille_interrupt_pending(rille_host *host);
void rille_interrupt_clear(rille_host *host);
