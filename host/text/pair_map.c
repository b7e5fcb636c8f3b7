#include "host/text/pair_map.h"

#include <stdlib.h>
#include <string.h>

// A free slot holds -1 throughout.
struct pair_slot {
    int32_t first, second, value;
};

// The slot that holds the pair, or the free one where it belongs.
static struct pair_slot *probe(const pair_map *map, int32_t first, int32_t second) {
    uint64_t key = (uint64_t)second << 24 ^ (uint64_t)first;
    for (size_t i = key * 0x9E3779B97F4A7C15U >> 37;; i++) {
        struct pair_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (slot->first < 0 || (slot->first == first && slot->second == second))
            return slot;
    }
}

static bool grow(pair_map *map) {
    pair_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 64};
    larger.slots = malloc(larger.capacity * sizeof *larger.slots);
    if (!larger.slots)
        return false;
    memset(larger.slots, 0xFF, larger.capacity * sizeof *larger.slots);
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->slots[i].first >= 0)
            *probe(&larger, map->slots[i].first, map->slots[i].second) = map->slots[i];
    }
    free(map->slots);
    *map = larger;
    return true;
}

int32_t pair_map_get(const pair_map *map, int32_t first, int32_t second) {
    return map->count ? probe(map, first, second)->value : -1;
}

bool pair_map_set(pair_map *map, int32_t first, int32_t second, int32_t value) {
    if (2 * map->count >= map->capacity && !grow(map))
        return false;
    struct pair_slot *slot = probe(map, first, second);
    map->count += slot->first < 0;
    *slot = (struct pair_slot){first, second, value};
    return true;
}
