// The calls that communicate, their arguments, and groups of them.
#include <utility>

#include "mock.h"

using namespace emulator;

namespace {

thread_local struct {
    ncclComm_t comm;
    cudaStream_t stream;
    std::vector<Operation> operations;
} group;

ncclComm_t last_launcher;

size_t bytes_of(ncclDataType_t type) {
    return type == ncclUint8                          ? 1
           : type == ncclBfloat16                     ? 2
           : type == ncclFloat32 || type == ncclInt32 ? 4
           : type == ncclInt64                        ? 8
                                                      : 0;
}

bool is_on_device(const void *pointer, size_t bytes) {
    return bytes == 0 || (space_of(pointer) == Space::DEVICE && is_allocated(pointer, bytes));
}

// The smaller buffer may be this rank's part of the larger, and must not touch it otherwise.
bool overlaps_wrongly(const Operation &o, int rank) {
    auto from = reinterpret_cast<uintptr_t>(o.from), to = reinterpret_cast<uintptr_t>(o.to);
    bool is_in_place = o.kind == Operation::ALL_GATHER       ? from == to + rank * o.from_bytes
                       : o.kind == Operation::REDUCE_SCATTER ? to == from + rank * o.to_bytes
                                                             : to == from;
    return !is_in_place && from < to + o.to_bytes && to < from + o.from_bytes;
}

ncclResult_t check_arguments(const Operation &o, ncclComm_t comm, cudaStream_t stream) {
    bool reduces = o.kind == Operation::ALL_REDUCE || o.kind == Operation::REDUCE_SCATTER;
    if (bytes_of(o.type) == 0 ||
        (reduces && (o.type == ncclBfloat16 || o.reduction == ncclProd || o.reduction > ncclMin)))
        return nccl_error(ncclInvalidArgument, "this type or reduction is not emulated");
    if (o.peer < 0 || o.peer >= comm->size)
        return nccl_error(ncclInvalidArgument, "there is no such rank");
    if (!is_on_device(o.from, o.from_bytes) || !is_on_device(o.to, o.to_bytes))
        return nccl_error(ncclInvalidArgument, "a buffer is not within one allocation of device memory");
    if (overlaps_wrongly(o, comm->rank))
        return nccl_error(ncclInvalidArgument, "the buffers overlap");
    return check_stream(stream) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

// The kernel reaches its stream only in the background, so an event that is recorded at once comes before it.
ncclResult_t end_group() {
    end_grouped_aborts();
    if (group.operations.empty())
        return ncclSuccess;
    ncclComm_t comm = group.comm;
    comm->background = [comm, stream = group.stream, operations = std::exchange(group.operations, {})] {
        const char *is_ordered = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
        if (comm != last_launcher && !has_ended(last_collective()) && !(is_ordered && atoi(is_ordered) == 1))
            comm->error = nccl_error(ncclInvalidUsage, "two communicators at once need NCCL_LAUNCH_ORDER_IMPLICIT=1");
        else
            launch_nccl_kernel(last_launcher = comm, stream, operations);
        return true;
    };
    return ncclInProgress;
}

// `parts_in` and `parts_out` count the buffers' parts of `count` elements; -1 is one for each rank.
ncclResult_t add(Operation o, int parts_in, int parts_out, ncclComm_t comm, cudaStream_t stream) {
    TRY(check_ready(comm));
    o.from_bytes = o.count * bytes_of(o.type) * (parts_in < 0 ? comm->size : parts_in);
    o.to_bytes = o.count * bytes_of(o.type) * (parts_out < 0 ? comm->size : parts_out);
    TRY(check_arguments(o, comm, stream));
    if (!group.operations.empty() && (comm != group.comm || stream != group.stream))
        return nccl_error(ncclInvalidUsage, "a group of several communicators or streams is not emulated");
    group.comm = comm;
    group.stream = stream;
    group.operations.push_back(o);
    return group_depth > 0 ? ncclSuccess : end_group();
}

} // namespace

ncclResult_t ncclGroupStart() {
    ENTER_NCCL();
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    Call call(__func__);
    if (group_depth == 0)
        return nccl_error(ncclInvalidUsage, "there is no group to end");
    return --group_depth > 0 ? ncclSuccess : end_group();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::ALL_REDUCE, count, type, reduction, 0, from, to, 0, 0}, 1, 1, comm, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::BROADCAST, count, type, ncclSum, root, from, to, 0, 0}, 1, 1, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::ALL_GATHER, count, type, ncclSum, 0, from, to, 0, 0}, 1, -1, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::REDUCE_SCATTER, count, type, reduction, 0, from, to, 0, 0}, -1, 1, comm, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::SEND, count, type, ncclSum, peer, from, nullptr, 0, 0}, 1, 0, comm, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    ENTER_NCCL();
    return add({Operation::RECV, count, type, ncclSum, peer, nullptr, to, 0, 0}, 0, 1, comm, stream);
}
