// The `rille` command. Signals are handled here because the library leaves them alone.
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "rille.h"

static rille_host *volatile running_host;

static bool is_under_mpirun;

// SIGUSR1 is the one that mpirun passes on to its ranks, and that Slurm is usually told to warn with.
static const int stop_signals[] = {SIGINT, SIGTERM, SIGUSR1};
enum { STOP_SIGNALS = sizeof stop_signals / sizeof *stop_signals };

// Compiled Lua loops never look at the interrupt flag, so a second signal must end the process. So does mpirun's own
// SIGTERM: the job is lost by then, and SIGKILL follows before a step could be finished.
static void on_stop_signal(int number, siginfo_t *sender, void *context) {
    (void)context;
    bool is_job_lost = is_under_mpirun && number == SIGTERM && sender->si_pid == getppid();
    if (!running_host || is_job_lost || rille_host_interrupt(running_host) > 1)
        _exit(130);
}

// A closed terminal may send this twice, and must not end a run that is saving its step.
static void on_hangup(int number) {
    (void)number;
    static volatile sig_atomic_t has_hung_up;
    if (running_host && !has_hung_up)
        rille_host_interrupt(running_host);
    has_hung_up = 1;
}

static void mask_stop_signals(int how) {
    sigset_t signals;
    sigemptyset(&signals);
    for (int i = 0; i < STOP_SIGNALS; i++)
        sigaddset(&signals, stop_signals[i]);
    sigprocmask(how, &signals, NULL);
}

// `rille run -n` starts mpirun and the ranks through this. The program gets SIGHUP when its parent dies, however that
// happens. It starts with the stop signals blocked: mpirun leaves them so, and does not kill the job at Ctrl-C.
static int become_tethered(char **command) {
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    mask_stop_signals(SIG_BLOCK);
    execvp(command[0], command);
    return 127;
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

// The event loop would otherwise take the number of a closed one, and be read as input or written to as output.
static void open_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", O_RDONLY); // so a write to it still fails
}

int main(int argc, char **argv) {
    if (argc > 2 && strcmp(argv[1], "--tethered") == 0)
        return become_tethered(argv + 2);
    restart_with_short_spin(argv);
    open_standard_streams();
    rille_host *host = rille_host_create();
    if (!host) {
        fputs("rille: cannot start: out of memory or file descriptors\n", stderr);
        return 1;
    }
    running_host = host;
    const char *ranks = getenv("OMPI_COMM_WORLD_SIZE");
    is_under_mpirun = ranks && strcmp(ranks, "1") != 0;
    struct sigaction stop = {.sa_sigaction = on_stop_signal, .sa_flags = SA_RESTART | SA_SIGINFO};
    for (int i = 0; i < STOP_SIGNALS; i++)
        sigaction(stop_signals[i], &stop, NULL);
    // A rank must die of SIGHUP, by which it is tethered, and under nohup it stays ignored.
    struct sigaction inherited;
    if (!ranks && sigaction(SIGHUP, NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &(struct sigaction){.sa_handler = on_hangup, .sa_flags = SA_RESTART}, NULL);
    mask_stop_signals(SIG_UNBLOCK);
    // A closed socket or a file-size limit should be a failed write with a message.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    int status = rille_host_command(host, argc, argv);
    running_host = NULL;
    rille_host_destroy(host);
    return status;
}
