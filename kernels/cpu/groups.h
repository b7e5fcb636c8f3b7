// The picks of a mixture of experts, sorted by expert.
#pragma once

#include "kernels/cpu/cpu.h"

// Expert e has the places from starts[e] to starts[e + 1], with its picks in order and their rows of x.
typedef struct {
    int32_t *starts, *picks, *rows;
} groups;

static inline groups take_groups(arena *from, int64_t experts, int64_t picks) {
    groups g;
    g.starts = arena_take(from, (experts + 2) * (int64_t)sizeof(int32_t));
    g.picks = arena_take(from, picks * (int64_t)sizeof(int32_t));
    g.rows = arena_take(from, picks * (int64_t)sizeof(int32_t));
    return g;
}

// A counting sort.
static inline void sort_picks(groups g, int64_t count, tensor experts, tensor x) {
    const int32_t *expert_of = experts->data;
    memset(g.starts, 0, (size_t)(count + 2) * sizeof *g.starts);
    for (int64_t pick = 0; pick < experts->count; pick++)
        g.starts[expert_of[pick] + 2]++;
    for (int64_t i = 2; i < count + 2; i++)
        g.starts[i] += g.starts[i - 1];
    for (int64_t pick = 0; pick < experts->count; pick++) {
        int32_t place = g.starts[expert_of[pick] + 1]++;
        g.picks[place] = (int32_t)pick;
        g.rows[place] = (int32_t)(pick / (experts->count / x->shape[0]));
    }
}
