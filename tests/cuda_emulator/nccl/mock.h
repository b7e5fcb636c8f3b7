// A mock for NCCL, between processes of one machine. It promises only what NCCL's manual does.
#pragma once

#include <atomic>
#include <nccl.h>
#include <vector>

#include "tests/cuda_emulator/host/host.h"

// The first line of a mock for NCCL.
#define ENTER_NCCL()                                                                                                   \
    emulator::Call call(__func__);                                                                                     \
    if (call.must_fail())                                                                                              \
    return emulator::nccl_error(ncclSystemError, "a planted failure")

struct ncclComm {
    int rank, size;
    std::vector<int> to, from; // sockets by rank, one for each direction
    int listener;
    std::atomic<ncclResult_t> error;
    std::atomic<bool> is_aborted;
    bool is_finalized;
    // What goes on in the background. It moves only when the state is asked for, and says whether it has ended.
    std::function<bool()> background;
    emulator::Collective last_kernel;
};

namespace emulator {

// communicators.cc
extern thread_local int group_depth;
// Leaves the text for ncclGetLastError.
ncclResult_t nccl_error(ncclResult_t status, const char *text);
ncclResult_t check_ready(ncclComm_t comm);
void end_grouped_aborts();

// kernels.cc
struct Operation {
    enum Kind { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECV } kind;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t reduction;
    int peer; // or the root
    const void *from;
    void *to;
    size_t from_bytes, to_bytes;
};

// One kernel, within which the operations go on side by side.
void launch_nccl_kernel(ncclComm_t comm, cudaStream_t stream, std::vector<Operation> operations);

} // namespace emulator
