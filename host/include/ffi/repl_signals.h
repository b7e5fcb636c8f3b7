// Signals while a person is at the REPL, where Ctrl-C is pressed lightly and there may be runs to lose.
#pragma once

#include "ffi/runtime.h"

// SIGINT, SIGTERM and SIGHUP now interrupt the host. Another ends the process only if that has gone unanswered for
// three seconds. One host at a time may have them.
void rille_repl_take_signals(rille_host *host);
void rille_repl_return_signals(void);

// Whether a SIGTERM or a SIGHUP has come.
int rille_repl_is_terminated(void);
