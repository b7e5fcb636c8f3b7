#include "ffi/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host/runtime/host.h"

// Not uv_spawn, which would leave the shell every descriptor that lacks FD_CLOEXEC, for as long as the host lives.
// Returns 0 or an errno.
static int start_shell(int *id, const char *script, int input, int output, short flags) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    posix_spawn_file_actions_addchdir_np(&files, "/");

    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, (short)(flags | POSIX_SPAWN_SETSIGMASK));

    char *arguments[] = {"sh", "-c", (char *)script, NULL}, *environment[] = {NULL};
    int failure = posix_spawn(id, "/bin/sh", &files, &attributes, arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

// Gives one end of a new connection to a shell as its input, and the other to `ours`. Returns 0 or an errno.
static int start_connected(int *id, int *ours, const char *script, int output, short flags) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    int failure = start_shell(id, script, ends[0], output < 0 ? ends[0] : output, flags);
    close(ends[0]);
    *ours = ends[1];
    return failure;
}

int rille_watchdog_start(rille_host *host, rille_watchdog *shells, const char *watchdog, const char *relay) {
    *shells = (rille_watchdog){.orders = -1, .lifeline = -1};
    int failure = start_connected(&shells->watchdog, &shells->orders, watchdog, -1, POSIX_SPAWN_SETSID);
    if (!failure)
        failure = start_connected(&shells->relay, &shells->lifeline, relay, shells->orders, 0);
    if (failure) {
        rille_watchdog_stop(shells);
        return host_fail(host, "exec: cannot start /bin/sh, which watches over programs: %s", strerror(failure));
    }
    char ready;
    TEMP_FAILURE_RETRY(read(shells->lifeline, &ready, 1));
    return 0;
}

static void stop_shell(int id, int descriptor) {
    if (id > 0) {
        kill(id, SIGKILL);
        TEMP_FAILURE_RETRY(waitpid(id, NULL, 0));
    }
    if (descriptor >= 0)
        close(descriptor);
}

void rille_watchdog_stop(rille_watchdog *shells) {
    stop_shell(shells->relay, shells->lifeline);
    stop_shell(shells->watchdog, shells->orders);
}
