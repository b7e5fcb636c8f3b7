// The embedding API: a host is one Lua state with its event loop and its tensor memory.
#ifndef RILLE_H
#define RILLE_H

#define RILLE_VERSION "0.1.0"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rille_host rille_host;

// The library's version, such as "0.1.0".
const char *rille_version(void);

// Returns NULL when memory or file descriptors run out.
rille_host *rille_host_create(void);
void rille_host_destroy(rille_host *host);

// Does what the `rille` command does with these arguments (argv[0] is the program's name), printing included.
// Returns the exit status: 0 success, 1 failure, 2 wrong usage, 130 interrupted.
int rille_host_command(rille_host *host, int argc, char *const *argv);

// Asks the running command to stop, and returns how many such requests are still unanswered, this one included.
// Safe in a signal handler and from any thread.
int rille_host_interrupt(rille_host *host);

#ifdef __cplusplus
}
#endif
#endif
