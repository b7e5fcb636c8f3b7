// The one way from the application into Lua.
#pragma once

#include <stdbool.h>

#include "rille.h"

// Calls the function `method` of lua/rille/tools/embed, and returns its status. Each letter of `kinds` takes an
// argument: s a string, p a pointer (for both, NULL is nil), i an int, d a double.
int embed_enter(rille_host *host, const char *method, const char *kinds, ...);

// Whether the host is NULL, or inside a call already, so that this one comes from a callback. rille_host_error says
// which.
bool embed_refuses(rille_host *host);

// If the host is attached to the application's loop, has it polled in that loop's next turn.
void embed_request_turn(rille_host *host);
