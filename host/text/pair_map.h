// A hash table from two non-negative integers to a third.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Zeroed, it is empty. The owner frees `slots`.
typedef struct {
    struct pair_slot *slots;
    size_t count, capacity;
} pair_map;

// -1 if the pair is absent.
int32_t pair_map_get(const pair_map *map, int32_t first, int32_t second);

// False if memory has run out.
bool pair_map_set(pair_map *map, int32_t first, int32_t second, int32_t value);
