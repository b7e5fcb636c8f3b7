// Streams, events, capture and graphs. Handles are heap blocks, so ASan reports any that is leaked or used when dead.
#include <memory>
#include <pthread.h>
#include <vector>

#include "host.h"

using namespace emulator;

struct CUgraph_st {
    std::vector<Work> nodes;
};

// Launches share the nodes, since the graph may be destroyed while they are queued.
struct CUgraphExec_st {
    std::shared_ptr<std::vector<Work>> nodes;
};

// A stream's next work, and an event, come after a ticket and after a collective.
struct CUstream_st {
    Ticket last, last_queried;
    Collective collective;
};

struct CUevent_st {
    Ticket ticket;
    Collective collective;
    // The number of the capture in which it was last recorded, or 0.
    long capture;
};

namespace {

struct Capture {
    cudaStream_t stream;
    cudaStreamCaptureMode mode;
    pthread_t thread;
    long number;
    bool is_spoiled;
    std::vector<Work> nodes;
};

auto &captures = immortal<std::vector<Capture>>();
long captures_begun;

Capture *capture_of(cudaStream_t stream) {
    for (Capture &capture : captures)
        if (capture.stream == stream)
            return &capture;
    return nullptr;
}

cudaError_t spoil(Capture &capture) {
    capture.is_spoiled = true;
    return REFUSE(cudaErrorStreamCaptureUnsupported, "not permitted during capture");
}

cudaError_t check_uncaptured_stream(cudaStream_t stream) {
    TRY(check_stream(stream));
    Capture *capture = capture_of(stream);
    return capture ? spoil(*capture) : cudaSuccess;
}

cudaError_t check_unspoiled(const Capture &capture) {
    return capture.is_spoiled ? REFUSE(cudaErrorStreamCaptureInvalidated, "an earlier call spoiled the capture")
                              : cudaSuccess;
}

cudaError_t check_handle(const void *handle) {
    return handle ? cudaSuccess : REFUSE(cudaErrorInvalidResourceHandle, "the handle is null");
}

} // namespace

cudaError_t emulator::check_stream(cudaStream_t stream) {
    if (!stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread)
        return REFUSE(cudaErrorInvalidResourceHandle, "the default stream is not to be used");
    __asan_loadN(stream, sizeof *stream);
    return cudaSuccess;
}

cudaError_t emulator::submit(cudaStream_t stream, Work work) {
    TRY(check_stream(stream));
    if (Capture *capture = capture_of(stream)) {
        TRY(check_unspoiled(*capture));
        capture->nodes.push_back(std::move(work));
    } else {
        stream->last = enqueue(std::move(work), stream->collective);
    }
    return cudaSuccess;
}

Collective emulator::submit_collective(cudaStream_t stream, Work work) {
    if (capture_of(stream))
        fail("collectives in graphs are not emulated");
    return stream->collective = start_collective(std::move(work));
}

Ticket emulator::last_ticket(cudaStream_t stream) {
    return stream->last;
}

cudaError_t emulator::check_no_capture() {
    for (Capture &capture : captures)
        if (capture.mode == cudaStreamCaptureModeGlobal ||
            (capture.mode == cudaStreamCaptureModeThreadLocal && pthread_equal(capture.thread, pthread_self())))
            return spoil(capture);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    ENTER_RUNTIME();
    if (flags & ~cudaStreamNonBlocking)
        return REFUSE(cudaErrorInvalidValue, "unknown flags %#x", flags);
    *stream = new CUstream_st();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    ENTER_RUNTIME();
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ENTER_RUNTIME();
    TRY(check_uncaptured_stream(stream));
    delete stream; // NOLINT(clang-analyzer-cplusplus.NewDelete): the check has refused the default streams
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER_RUNTIME();
    TRY(check_uncaptured_stream(stream));
    TRY(check_no_capture());
    wait_for(stream->last);
    wait_for_collective(stream->collective);
    return cudaSuccess;
}

// To ask twice about the same work is to wait for it, so that polling ends. A collective ends by itself, or never.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER_RUNTIME();
    TRY(check_uncaptured_stream(stream));
    TRY(check_no_capture());
    if (!has_ended(stream->collective))
        return cudaErrorNotReady;
    if (stream->last_queried == stream->last)
        wait_for(stream->last);
    stream->last_queried = stream->last;
    return is_done(stream->last) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    ENTER_RUNTIME();
    TRY(check_stream(stream));
    if (!function)
        return REFUSE(cudaErrorInvalidValue, "the function is null");
    if (capture_of(stream))
        return REFUSE(cudaErrorNotSupported, "host functions in graphs are not emulated");
    wait_for_collective(stream->collective);
    stream->last = start_host_function(function, data);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    ENTER_RUNTIME();
    if (flags & ~(cudaEventBlockingSync | cudaEventDisableTiming))
        return REFUSE(cudaErrorInvalidValue, "unknown flags %#x", flags);
    *event = new CUevent_st();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER_RUNTIME();
    TRY(check_handle(event));
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER_RUNTIME();
    TRY(check_handle(event));
    TRY(check_stream(stream));
    Capture *capture = capture_of(stream);
    if (capture)
        TRY(check_unspoiled(*capture));
    *event = {stream->last, stream->collective, capture ? capture->number : 0};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER_RUNTIME();
    TRY(check_handle(event));
    if (event->capture) {
        for (Capture &capture : captures)
            capture.is_spoiled |= capture.number == event->capture;
        return REFUSE(cudaErrorCapturedEvent, "the event was last recorded in a capture");
    }
    TRY(check_no_capture());
    wait_for(event->ticket);
    wait_for_collective(event->collective);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER_RUNTIME();
    TRY(check_handle(event));
    if (event->capture)
        return REFUSE(cudaErrorCapturedEvent, "the event was last recorded in a capture");
    TRY(check_no_capture());
    return is_done(event->ticket) && has_ended(event->collective) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    ENTER_RUNTIME();
    TRY(check_handle(event));
    TRY(check_uncaptured_stream(stream));
    if (event->capture || flags != 0)
        return REFUSE(cudaErrorNotSupported, "events in graphs are not emulated");
    stream->last = std::max(stream->last, event->ticket);
    stream->collective = std::max(stream->collective, event->collective);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    ENTER_RUNTIME();
    TRY(check_stream(stream));
    if (capture_of(stream))
        return REFUSE(cudaErrorIllegalState, "the stream is being captured already");
    captures.push_back({stream, mode, pthread_self(), ++captures_begun, false, {}});
    return cudaSuccess;
}

// A capture ends even if this fails, as a spoiled one does on hardware.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Call call(__func__);
    *graph = nullptr;
    if (in_host_function)
        return call.runtime_status();
    TRY(check_stream(stream));
    Capture *found = capture_of(stream);
    if (!found)
        return REFUSE(cudaErrorIllegalState, "the stream is not being captured");
    Capture capture = std::move(*found);
    captures.erase(captures.begin() + (found - captures.data()));
    TRY(call.runtime_status());
    if (capture.mode != cudaStreamCaptureModeRelaxed && !pthread_equal(capture.thread, pthread_self()))
        return REFUSE(cudaErrorStreamCaptureWrongThread, "another thread began the capture");
    TRY(check_unspoiled(capture));
    *graph = new CUgraph_st{std::move(capture.nodes)};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    ENTER_RUNTIME();
    if (!graph || flags != 0)
        return REFUSE(cudaErrorInvalidValue, "expected a graph and no flags");
    TRY(check_no_capture());
    *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    ENTER_RUNTIME();
    if (!executable)
        return REFUSE(cudaErrorInvalidValue, "the graph is null");
    TRY(check_uncaptured_stream(stream));
    return submit(stream, [nodes = executable->nodes] {
        for (const Work &node : *nodes)
            node();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    ENTER_RUNTIME();
    if (!graph)
        return REFUSE(cudaErrorInvalidValue, "the graph is null");
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    ENTER_RUNTIME();
    if (!executable)
        return REFUSE(cudaErrorInvalidValue, "the graph is null");
    TRY(check_no_capture());
    delete executable;
    return cudaSuccess;
}
