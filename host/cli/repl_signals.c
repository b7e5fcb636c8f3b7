#include "ffi/repl_signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
enum { SIGNALS = sizeof signals / sizeof *signals, PATIENCE_MILLISECONDS = 3000 };

// A handler takes no argument, so this is the library's only state outside a host.
static struct {
    rille_host *host;
    struct sigaction before[SIGNALS];
    struct termios modes;
    atomic_llong asked_at;
    atomic_int is_terminated;
} repl;

static void on_signal(int number) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long milliseconds = now.tv_sec * 1000LL + now.tv_nsec / 1000000;
    repl.is_terminated |= number != SIGINT;
    if (rille_host_interrupt(repl.host) == 1) {
        repl.asked_at = milliseconds;
    } else if (milliseconds - repl.asked_at > PATIENCE_MILLISECONDS) {
        tcsetattr(STDIN_FILENO, TCSANOW, &repl.modes);
        _exit(RILLE_INTERRUPTED);
    }
}

void rille_repl_take_signals(rille_host *host) {
    repl.host = host;
    repl.is_terminated = 0;
    tcgetattr(STDIN_FILENO, &repl.modes);
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, &repl.before[i]);
}

// A closed terminal's SIGHUP may come late, or twice, while the runs save their steps.
void rille_repl_return_signals(void) {
    for (int i = 0; i < SIGNALS; i++) {
        if (signals[i] == SIGHUP && !isatty(STDIN_FILENO))
            signal(SIGHUP, SIG_IGN);
        else
            sigaction(signals[i], &repl.before[i], NULL);
    }
}

int rille_repl_is_terminated(void) {
    return repl.is_terminated;
}
