// Two shells that signal the process groups of the programs that a host runs; see lua/rille/base/async/watchdog.lua.
#pragma once

#include "ffi/runtime.h"

typedef struct {
    int orders, lifeline; // descriptors
    int watchdog, relay;  // process ids
} rille_watchdog;

// Starts both shells. The watchdog has a session of its own, and its input is `orders`. The relay stays in this process
// group, its output is `orders`, and its input ends with this process. Returns once the relay has written to that
// input.
int rille_watchdog_start(rille_host *host, rille_watchdog *shells, const char *watchdog, const char *relay);

// Kills the shells, and waits for them.
void rille_watchdog_stop(rille_watchdog *shells);
