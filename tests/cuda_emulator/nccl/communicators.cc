// The life of a communicator: meeting the other ranks, its state, finalizing and aborting.
#include <algorithm>
#include <set>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "mock.h"

using namespace emulator;

namespace {

auto &live = immortal<std::set<ncclComm_t>>();
auto &aborted = immortal<std::vector<ncclComm_t>>();
std::atomic<const char *> last_error{""};

struct Greeting {
    int rank, gpu;
};

// In the abstract namespace, so that a rank that is killed leaves no file.
sockaddr_un address_of(const ncclUniqueId &id, int rank) {
    sockaddr_un address = {};
    address.sun_family = AF_UNIX;
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.60s %d", id.internal, rank);
    return address;
}

bool meet_peers(ncclComm_t comm, const ncclUniqueId &id, Greeting own) {
    for (int peer = 0; peer < comm->size; peer++) {
        if (comm->to[peer] >= 0)
            continue;
        sockaddr_un address = address_of(id, peer);
        int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(link, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0 &&
            send(link, &own, sizeof own, MSG_NOSIGNAL) == sizeof own)
            comm->to[peer] = link;
        else
            close(link);
    }
    for (int link; (link = accept4(comm->listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
        Greeting other = {};
        if (recv(link, &other, sizeof other, MSG_WAITALL) != sizeof other || other.rank >= comm->size)
            fail("the ranks of a communicator disagree on its size");
        comm->from[other.rank] = link;
        if (other.rank != own.rank && other.gpu == own.gpu)
            comm->error = nccl_error(ncclInvalidUsage, "two ranks have the same GPU");
    }
    return std::count(comm->to.begin(), comm->to.end(), -1) + std::count(comm->from.begin(), comm->from.end(), -1) == 0;
}

// It ends only when every rank has come to it.
bool finalize(ncclComm_t comm) {
    if (!has_ended(comm->last_kernel))
        return false;
    for (int link : comm->to)
        shutdown(link, SHUT_WR);
    char byte;
    auto is_shut = [&](int link) { return recv(link, &byte, 1, MSG_DONTWAIT) == 0; };
    return comm->is_finalized = std::all_of(comm->from.begin(), comm->from.end(), is_shut);
}

void dispose(ncclComm_t comm) {
    close(comm->listener);
    for (const auto &links : {comm->to, comm->from})
        std::for_each(links.begin(), links.end(), close);
    delete comm;
}

ncclResult_t check_live(ncclComm_t comm) {
    return live.count(comm) ? ncclSuccess
                            : nccl_error(ncclInvalidArgument, "the communicator was aborted or destroyed");
}

} // namespace

thread_local int emulator::group_depth;

ncclResult_t emulator::nccl_error(ncclResult_t status, const char *text) {
    last_error = text;
    return status;
}

ncclResult_t emulator::check_ready(ncclComm_t comm) {
    TRY(check_live(comm));
    if (comm->background)
        return nccl_error(ncclInvalidArgument, "the communicator's last call is still in progress");
    return comm->is_finalized ? nccl_error(ncclInvalidUsage, "the communicator was finalized") : comm->error.load();
}

// Freeing memory waits for the whole device, and so for the kernels of communicators that were not aborted.
void emulator::end_grouped_aborts() {
    if (!aborted.empty())
        wait_for_collective(last_collective());
    std::for_each(aborted.begin(), aborted.end(), dispose);
    aborted.clear();
}

ncclResult_t ncclGetVersion(int *version) {
    const char *pretended = getenv("RILLE_EMULATOR_NCCL_VERSION");
    *version = pretended ? atoi(pretended) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    ENTER_NCCL();
    uint64_t number = 0;
    if (getentropy(&number, sizeof number) != 0)
        return ncclSystemError;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "nccl mock %llx", static_cast<unsigned long long>(number));
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    ENTER_NCCL();
    if (!config || config->size != sizeof *config || config->blocking != 0)
        return nccl_error(ncclInvalidArgument, "only a nonblocking communicator is safe to abort");
    if (rank < 0 || rank >= size || strncmp(id.internal, "nccl", 4) != 0)
        return nccl_error(ncclInvalidArgument, "the rank or the id is not valid");
    sockaddr_un address = address_of(id, rank);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bind(listener, reinterpret_cast<sockaddr *>(&address), sizeof address) != 0 || listen(listener, size) != 0)
        return nccl_error(ncclInvalidUsage, "this rank and id are in use");
    ncclComm_t comm = *result = new ncclComm();
    comm->rank = rank;
    comm->size = size;
    comm->to = comm->from = std::vector<int>(size, -1);
    comm->listener = listener;
    comm->background = [comm, id, own = Greeting{rank, current_gpu()}] { return meet_peers(comm, id, own); };
    live.insert(comm);
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    ENTER_NCCL();
    TRY(check_live(comm));
    if (comm->background && comm->background())
        comm->background = nullptr;
    *state = comm->error == ncclSuccess && comm->background ? ncclInProgress : comm->error.load();
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    ENTER_NCCL();
    TRY(check_ready(comm));
    comm->background = [comm] { return finalize(comm); };
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ENTER_NCCL();
    TRY(check_live(comm));
    if (!comm->is_finalized)
        return nccl_error(ncclInvalidUsage, "destroying may block until the communicator is finalized");
    live.erase(comm);
    dispose(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    ENTER_NCCL();
    TRY(check_live(comm));
    live.erase(comm);
    comm->is_aborted = true;
    aborted.push_back(comm);
    if (group_depth == 0)
        end_grouped_aborts();
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) {
    return last_error;
}

const char *ncclGetErrorString(ncclResult_t status) {
    static const char *const texts[] = {"no error",         "CUDA error",    "system error", "internal error",
                                        "invalid argument", "invalid usage", "remote error", "in progress"};
    return texts[status];
}
