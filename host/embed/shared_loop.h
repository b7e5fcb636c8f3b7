// A host's place on the application's libuv loop. The host keeps its own loop, and the application's watches that one's
// descriptor and timers. So neither can stop, close or wait for the other's handles.
#pragma once

#include "rille.h"

// Detaches the host, if it is attached. The application's loop frees the handles in its next turn.
void shared_loop_close(rille_host *host);
