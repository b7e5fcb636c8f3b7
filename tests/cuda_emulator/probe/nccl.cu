// The mock for NCCL. Each case runs as two ranks, of which the first prints.
#include <nccl.h>
#include <signal.h>
#include <string>
#include <sys/prctl.h>
#include <thread>
#include <unistd.h>

#include "probe.h"

static int rank, peer;
static ncclUniqueId ids[2];

// The second rank stays until the first has ended.
[[noreturn]] static void end_with(const char *words, const char *detail = "") {
    while (rank == 1)
        pause();
    printf("%s%s%s\n", words, *detail ? ": " : "", detail);
    finish();
}

static void check(ncclResult_t status) {
    if (status != ncclSuccess && status != ncclInProgress)
        end_with(ncclGetErrorString(status), ncclGetLastError(nullptr));
}

static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    check(ncclCommGetAsyncError(comm, &state));
    return state;
}

static void settle(ncclComm_t comm, ncclResult_t status) {
    for (check(status); status == ncclInProgress; usleep(100))
        check(status = state_of(comm));
}

static ncclComm_t open_communicator(int number) {
    ncclComm_t comm = nullptr;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = option("blocking");
    ncclResult_t status = ncclCommInitRankConfig(&comm, 2, ids[number], rank, &config);
    settle(comm, status);
    return comm;
}

static ncclComm_t become_ranks() {
    setenv("RILLE_EMULATOR_GPUS", "2", 1);
    for (ncclUniqueId &id : ids)
        check(ncclGetUniqueId(&id));
    pid_t first = getpid();
    rank = fork() == 0;
    peer = 1 - rank;
    if (rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (rank == 1 && getppid() != first)
        _exit(0); // rank 0 has ended already, so that signal will never come
    check(cudaSetDevice(option("same_gpu") ? 0 : rank));
    return open_communicator(0);
}

// For a case that cannot end: no delay of the machine's could make it.
static void give_up_soon() {
    std::thread([] {
        usleep(300000);
        end_with("hangs");
    }).detach();
}

static float *own_number() {
    const float number = rank + 1;
    return on_device(1, &number);
}

static void show_number(const float *number) {
    end_with(std::to_string(static_cast<int>(*fetch(number, 1))).c_str());
}

CASE(nccl_exchange) {
    ncclComm_t comm = become_ranks();
    float *own = own_number(), *other = on_device<float>(1);
    if (option("grouped")) {
        check(ncclGroupStart());
        check(ncclSend(own, 1, ncclFloat32, peer, comm, stream));
        check(ncclRecv(other, 1, ncclFloat32, peer, comm, stream));
        settle(comm, ncclGroupEnd());
    } else {
        settle(comm, ncclSend(own, 1, ncclFloat32, peer, comm, stream));
        settle(comm, ncclRecv(other, 1, ncclFloat32, peer, comm, stream));
        give_up_soon();
    }
    show_number(other);
}

// Two communicators on two streams; with `crossed`, the ranks use them in opposite orders.
CASE(nccl_order) {
    ncclComm_t comms[] = {become_ranks(), open_communicator(1)};
    cudaStream_t streams[] = {stream, nullptr};
    check(cudaStreamCreateWithFlags(&streams[1], cudaStreamNonBlocking));
    float *numbers[] = {own_number(), own_number()};
    check(cudaStreamSynchronize(stream));
    for (int turn = 0; turn < 2; turn++) {
        int i = option("crossed") ? turn ^ rank : turn;
        settle(comms[i], ncclAllReduce(numbers[i], numbers[i], 1, ncclFloat32, ncclSum, comms[i], streams[i]));
    }
    if (option("crossed"))
        give_up_soon();
    check(cudaStreamSynchronize(streams[1]));
    show_number(numbers[1]);
}

// The input is uploaded on another stream, which the kernel's must wait for.
CASE(nccl_streams) {
    ncclComm_t comm = become_ranks();
    const float zero = 0;
    float *number = on_device(1, &zero), *own = pinned<float>(1), *sum = on_device<float>(1);
    check(cudaStreamSynchronize(stream));
    *own = rank + 1;
    check(cudaMemcpyAsync(number, own, sizeof *own, cudaMemcpyHostToDevice, stream));
    cudaStream_t side;
    cudaEvent_t event;
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    check(cudaEventRecord(event, stream));
    if (option("waits"))
        check(cudaStreamWaitEvent(side, event, 0));
    settle(comm, ncclAllReduce(number, sum, 1, ncclFloat32, ncclSum, comm, side));
    check(cudaEventRecord(event, side));
    check(cudaStreamWaitEvent(stream, event, 0));
    check(cudaEventSynchronize(event));
    show_number(sum);
}

CASE(nccl_misuse) {
    enum { HOST_POINTER = 1, OVERRUN, UNSETTLED, ABORTED, OTHER_COUNT, NOT_FINALIZED };
    long fault = option("fault");
    ncclComm_t comm = become_ranks();
    float on_host = 0, *number = fault == HOST_POINTER ? &on_host : on_device<float>(2);
    size_t count = fault == OVERRUN ? 3 : fault == OTHER_COUNT ? 1 + rank : 1;
    if (fault == UNSETTLED)
        check(ncclAllReduce(number, number, count, ncclFloat32, ncclSum, comm, stream));
    if (fault == ABORTED)
        check(ncclCommAbort(comm));
    settle(comm, ncclAllReduce(number, number, count, ncclFloat32, ncclSum, comm, stream));
    while (cudaStreamQuery(stream) != cudaSuccess)
        check(state_of(comm));
    if (fault != NOT_FINALIZED)
        settle(comm, ncclCommFinalize(comm));
    check(ncclCommDestroy(comm));
    end_with("destroyed");
}

// The first rank's kernels are stuck, since the second launches none.
CASE(nccl_abort) {
    ncclComm_t comms[] = {become_ranks(), open_communicator(1)};
    float *number = own_number();
    if (rank == 1)
        end_with("");
    for (ncclComm_t comm : comms)
        settle(comm, ncclAllReduce(number, number, 1, ncclFloat32, ncclSum, comm, stream));
    if (option("grouped"))
        check(ncclGroupStart());
    else
        give_up_soon();
    for (ncclComm_t comm : comms)
        check(ncclCommAbort(comm));
    if (option("grouped"))
        check(ncclGroupEnd());
    check(cudaStreamSynchronize(stream));
    end_with("aborted");
}
