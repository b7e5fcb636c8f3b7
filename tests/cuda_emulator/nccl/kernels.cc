// NCCL's kernels. They run on a thread of their own, beside the queue's work but one at a time in the order of launch,
// since CUDA does not promise that two streams make progress side by side. Nothing is buffered: a send, however small,
// holds the device until its receive is running.
#include <algorithm>
#include <array>
#include <errno.h>
#include <poll.h>
#include <set>
#include <sys/socket.h>
#include <unistd.h>

#include "mock.h"

namespace emulator {
namespace {

using Bytes = std::vector<char>;
using Signature = std::array<size_t, 5>;

// The receiver says what it expects, and the sender answers with the bytes.
struct Transfer {
    int link;
    bool is_outgoing;
    Signature own, expected;
    Bytes *bytes;
    size_t moved; // of the signature and then the bytes

    bool is_done() const {
        return moved == sizeof own + bytes->size();
    }
};

Signature signature_of(const Operation &o) {
    if (o.kind == Operation::SEND || o.kind == Operation::RECV)
        return {Operation::SEND, o.count, o.type, 0, 0};
    return {o.kind, o.count, o.type, o.reduction, static_cast<size_t>(o.peer)};
}

// Moves what it can, and leaves in `wanted` what it waits for.
ncclResult_t advance(Transfer &t, pollfd *wanted) {
    while (!t.is_done()) {
        bool is_signature = t.moved < sizeof t.own, writes = is_signature != t.is_outgoing;
        if (!is_signature && t.is_outgoing && t.expected != t.own)
            return nccl_error(ncclInvalidUsage, "the ranks' operations differ");
        char *next = is_signature ? reinterpret_cast<char *>(writes ? &t.own : &t.expected) + t.moved
                                  : t.bytes->data() + (t.moved - sizeof t.own);
        size_t left = sizeof t.own + (is_signature ? 0 : t.bytes->size()) - t.moved;
        ssize_t moved =
            writes ? send(t.link, next, left, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(t.link, next, left, MSG_DONTWAIT);
        if (moved < 0 && errno == EAGAIN) {
            *wanted = {t.link, static_cast<short>(writes ? POLLOUT : POLLIN), 0};
            break;
        }
        if (moved <= 0)
            return nccl_error(ncclRemoteError, "another rank has gone");
        t.moved += moved;
    }
    return ncclSuccess;
}

// Transfers of one direction between two ranks go in order.
ncclResult_t exchange(ncclComm_t comm, std::vector<Transfer> &transfers) {
    while (!comm->is_aborted) {
        std::vector<pollfd> waits;
        std::set<int> busy;
        for (Transfer &t : transfers) {
            pollfd wanted = {};
            if (busy.count(t.link) == 0)
                TRY(advance(t, &wanted));
            if (!t.is_done() && busy.insert(t.link).second)
                waits.push_back(wanted);
        }
        if (waits.empty())
            break;
        poll(waits.data(), waits.size(), 10);
    }
    return ncclSuccess;
}

template <class T> void fold(Bytes &total, const Bytes &other, ncclRedOp_t reduction) {
    T *a = reinterpret_cast<T *>(total.data());
    const T *b = reinterpret_cast<const T *>(other.data());
    for (size_t i = 0; i < total.size() / sizeof(T); i++)
        a[i] = reduction == ncclSum ? a[i] + b[i] : reduction == ncclMax ? std::max(a[i], b[i]) : std::min(a[i], b[i]);
}

// From every rank's input; or for a receive, from its message.
Bytes result_of(const Operation &o, const std::vector<Bytes> &inputs, int rank) {
    Bytes result = inputs[o.peer];
    for (size_t peer = 1; peer < inputs.size(); peer++) {
        if (o.kind == Operation::ALL_GATHER)
            result.insert(result.end(), inputs[peer].begin(), inputs[peer].end());
        else if (o.kind == Operation::ALL_REDUCE || o.kind == Operation::REDUCE_SCATTER)
            (o.type == ncclFloat32 ? fold<float>
             : o.type == ncclInt32 ? fold<int32_t>
             : o.type == ncclInt64 ? fold<int64_t>
                                   : fold<uint8_t>)(result, inputs[peer], o.reduction);
    }
    if (o.kind == Operation::REDUCE_SCATTER)
        result.erase(result.begin(), result.begin() + rank * o.to_bytes);
    return result;
}

struct NcclKernel {
    ncclComm_t comm;
    std::vector<Operation> operations;
    Ticket after;
    std::vector<Bytes> outgoing = {};              // by operation
    std::vector<std::vector<Bytes>> incoming = {}; // by operation and rank

    // Only the work that the stream was told to wait for has run by now. Results are NaNs until the kernel ends.
    ncclResult_t read() {
        Call call("ncclKernel");
        wait_for(after);
        set_arena_open(true);
        for (const Operation &o : operations)
            outgoing.emplace_back(static_cast<const char *>(o.from), static_cast<const char *>(o.from) + o.from_bytes);
        for (const Operation &o : operations)
            std::fill_n(static_cast<char *>(o.to), o.to_bytes, POISON);
        set_arena_open(false);
        return call.must_fail() ? nccl_error(ncclSystemError, "a planted failure of the network") : ncclSuccess;
    }

    // A rank says what it expects before it looks at what its peer does, so that both see a difference.
    ncclResult_t communicate() {
        std::vector<Transfer> transfers;
        incoming.assign(operations.size(), std::vector<Bytes>(comm->size));
        for (size_t i = 0; i < operations.size(); i++) {
            const Operation &o = operations[i];
            for (int peer = 0; peer < comm->size; peer++) {
                if (o.kind < Operation::SEND || (o.kind == Operation::RECV && peer == o.peer)) {
                    incoming[i][peer].resize(o.kind == Operation::RECV ? o.to_bytes : o.from_bytes);
                    transfers.push_back({comm->from[peer], false, signature_of(o), {}, &incoming[i][peer], 0});
                }
                if (o.kind < Operation::SEND || (o.kind == Operation::SEND && peer == o.peer))
                    transfers.push_back({comm->to[peer], true, signature_of(o), {}, &outgoing[i], 0});
            }
        }
        return exchange(comm, transfers);
    }

    void write() {
        Call call("ncclKernel's end");
        set_arena_open(true);
        for (size_t i = 0; i < operations.size(); i++) {
            Bytes result = result_of(operations[i], incoming[i], comm->rank);
            std::copy_n(result.begin(), operations[i].to_bytes, static_cast<char *>(operations[i].to));
        }
        set_arena_open(false);
    }

    // After an error a kernel neither goes on nor ends, until its communicator is aborted.
    void operator()() {
        const char *delay = getenv("RILLE_EMULATOR_NCCL_MILLISECONDS");
        for (long left = delay ? atol(delay) : 0; left > 0 && !comm->is_aborted; left--)
            usleep(1000);
        ncclResult_t status = read();
        if (status == ncclSuccess)
            status = communicate();
        if (status != ncclSuccess)
            comm->error = status;
        while (status != ncclSuccess && !comm->is_aborted)
            usleep(1000);
        if (!comm->is_aborted)
            write();
    }
};

} // namespace

void launch_nccl_kernel(ncclComm_t comm, cudaStream_t stream, std::vector<Operation> operations) {
    Ticket after = last_ticket(stream);
    for (const Operation &o : operations)
        after = std::max({after, ticket_of_allocation(o.from), ticket_of_allocation(o.to)});
    comm->last_kernel = submit_collective(stream, NcclKernel{comm, std::move(operations), after});
}

} // namespace emulator
