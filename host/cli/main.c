// The `rille` command. Signals are handled here because the library leaves them alone.
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rille.h"

static rille_host *volatile running_host;

// Compiled Lua loops never look at the interrupt flag, so a second signal must end the process.
static void on_stop_signal(int number) {
    (void)number;
    if (!running_host || rille_host_interrupt(running_host) > 1)
        _exit(130);
}

// By default an idle OpenMP thread spins for milliseconds. Beside one other busy process it then holds the core that
// its team mate needs, and each kernel takes a whole time slice. OpenMP reads its settings before main, hence the exec.
static void restart_with_short_spin(char **argv) {
    char self[PATH_MAX] = {0};
    if (getenv("GOMP_SPINCOUNT") || getenv("OMP_WAIT_POLICY") || readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return;
    if (setenv("GOMP_SPINCOUNT", "4000", 0) == 0)
        execv(self, argv);
}

int main(int argc, char **argv) {
    restart_with_short_spin(argv);
    rille_host *host = rille_host_create();
    if (!host) {
        fputs("rille: cannot start: out of memory or file descriptors\n", stderr);
        return 1;
    }
    running_host = host;
    struct sigaction stop = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    // A closed socket or a file-size limit should be a failed write with a message.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    int status = rille_host_command(host, argc, argv);
    running_host = NULL;
    rille_host_destroy(host);
    return status;
}
