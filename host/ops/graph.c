#include "ffi/graph.h"

#include <stdlib.h>
#include <string.h>

#include "host/ops/launch.h"
#include "host/runtime/host.h"

typedef struct node {
    struct node *next;
    rille_call call;
    rille_operand operands[];
} node;

struct rille_graph {
    rille_pool *pool;
    launcher launcher;
    node *first, **end;
};

rille_graph *rille_graph_create(rille_pool *pool) {
    rille_graph *graph = malloc(sizeof *graph);
    if (graph)
        *graph = (rille_graph){.pool = pool_retain(pool), .end = &graph->first};
    return graph;
}

void rille_graph_destroy(rille_graph *graph) {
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

int rille_graph_replay(rille_host *host, rille_graph *graph, int threads) {
    for (const node *n = graph->first; n; n = n->next) {
        if (launch(&graph->launcher, host, &n->call, threads) != 0)
            return -1;
    }
    return 0;
}
