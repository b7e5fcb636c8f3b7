#include "ffi/graph.h"

#include <stdlib.h>
#include <string.h>

#include "host/ops/launch.h"
#include "host/tensor/allocator.h"
#include "host/tensor/gpu.h"

typedef struct node {
    struct node *next;
    rille_call call;
    rille_operand operands[];
} node;

struct rille_graph {
    rille_pool *pool;
    launcher launcher;
    node *first, **end;
    const host_gpu *gpu; // that `captured` belongs to
    void *captured;
};

rille_graph *rille_graph_create(rille_pool *pool) {
    rille_graph *graph = malloc(sizeof *graph);
    if (graph)
        *graph = (rille_graph){.pool = pool_retain(pool), .end = &graph->first};
    return graph;
}

void rille_graph_destroy(rille_graph *graph) {
    if (graph->captured)
        graph->gpu->backend->destroy_graph(graph->gpu->device, graph->captured);
    for (node *n = graph->first, *next = NULL; n; n = next) {
        next = n->next;
        for (int i = 0; i < n->call.count; i++)
            rille_storage_release(n->operands[i].storage);
        free(n);
    }
    rille_storage_release(graph->launcher.scratch);
    rille_pool_release(graph->pool);
    free(graph);
}

int rille_graph_record(rille_host *host, rille_graph *graph, const rille_call *call) {
    if (graph->first && graph->first->call.device != call->device)
        return host_fail(host, "%s: a graph cannot hold kernels of two devices", call->name);
    node *n = malloc(sizeof *n + (size_t)call->count * sizeof(rille_operand));
    if (!n)
        return host_fail(host, "%s: out of memory while recording it", call->name);
    *n = (node){.call = *call};
    n->call.operands = memcpy(n->operands, call->operands, (size_t)call->count * sizeof(rille_operand));
    for (int i = 0; i < call->count; i++) {
        rille_storage *storage = n->operands[i].storage;
        n->operands[i].storage = storage && !pool_holds(graph->pool, storage) ? rille_storage_retain(storage) : NULL;
    }
    *graph->end = n;
    graph->end = &n->next;
    return 0;
}

static int launch_each(rille_host *host, rille_graph *graph, int threads) {
    for (const node *n = graph->first; n; n = n->next) {
        if (launch(&graph->launcher, host, &n->call, threads) != 0)
            return -1;
    }
    return 0;
}

// The calls have just run, so their workspace and whatever else the bodies need exist: a capture may not allocate.
static int capture(rille_host *host, rille_graph *graph, int threads) {
    const host_gpu *own = graph->gpu = &host->gpu;
    if (gpu_status(host, own->backend->begin_capture(own->device)) != 0)
        return -1;
    int status = launch_each(host, graph, threads);
    const char *failure = own->backend->end_capture(own->device, &graph->captured);
    if (status == 0)
        return gpu_status(host, failure);
    if (graph->captured)
        own->backend->destroy_graph(own->device, graph->captured);
    graph->captured = NULL;
    return status;
}

int rille_graph_replay(rille_host *host, rille_graph *graph, int threads) {
    if (!graph->first || graph->first->call.device == RILLE_CPU || host->gpu.times_kernels)
        return launch_each(host, graph, threads);
    if (!graph->captured)
        return launch_each(host, graph, threads) == 0 ? capture(host, graph, threads) : -1;
    for (const node *n = graph->first; n; n = n->next)
        note_call(&n->call);
    return gpu_status(host, host->gpu.backend->replay(host->gpu.device, graph->captured));
}
