#include "ffi/lock.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "host/runtime/host.h"

int rille_lock_try(rille_host *host, void *file, const char *path) {
    int descriptor = fileno(file);
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK || errno == EINTR ? 0
                                                      : host_fail(host, "cannot lock %s: %s", path, strerror(errno));
    // Some programs remove a lock file as they release it, and a lock on the removed file keeps nobody out.
    struct stat held, named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}
