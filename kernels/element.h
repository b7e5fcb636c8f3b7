// Single elements of any dtype.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "kernels/signatures.h"

// A function for every ISA, and for the GPU.
#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

PORTABLE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

PORTABLE int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

PORTABLE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

PORTABLE int64_t round_up(int64_t a, int64_t b) {
    return ceil_div(a, b) * b;
}

PORTABLE bool is_floating(rille_dtype dtype) {
    return dtype == RILLE_F32 || dtype == RILLE_BF16;
}

PORTABLE int64_t dtype_size(rille_dtype dtype) {
    return dtype == RILLE_I64 ? 8 : dtype == RILLE_BF16 ? 2 : dtype == RILLE_U8 || dtype == RILLE_BOOL ? 1 : 4;
}

PORTABLE void *element_address(tensor t, int64_t offset) {
    return (char *)t->data + offset * dtype_size(t->dtype);
}

PORTABLE int64_t last_size(tensor t) {
    return t->shape[t->rank - 1];
}

// How many rows in succession a norm's weight serves: all, or where each sample has its own, that sample's.
PORTABLE int64_t rows_per_weight(tensor weight, tensor rstd) {
    return weight->rank == 2 ? last_size(rstd) : rstd->count;
}

// The offset of the element that is number `index` in row-major order.
PORTABLE int64_t strided_offset(tensor t, int64_t index) {
    int64_t offset = 0;
    for (int d = t->rank - 1; d >= 0; d--) {
        offset += index % t->shape[d] * t->strides[d];
        index /= t->shape[d];
    }
    return offset;
}

PORTABLE float bf16_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// To nearest, ties to even.
PORTABLE uint16_t float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

PORTABLE int64_t saturate(double value) {
    return isnan(value) ? 0 : value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

// For integer dtypes only.
PORTABLE int64_t get_integer(tensor t, int64_t offset) {
    if (t->dtype == RILLE_I64)
        return ((const int64_t *)t->data)[offset];
    return t->dtype == RILLE_I32 ? ((const int32_t *)t->data)[offset] : ((const uint8_t *)t->data)[offset];
}

PORTABLE double get(tensor t, int64_t offset) {
    if (t->dtype == RILLE_F32)
        return ((const float *)t->data)[offset];
    if (t->dtype == RILLE_BF16)
        return bf16_to_float(((const uint16_t *)t->data)[offset]);
    return (double)get_integer(t, offset);
}

// For integer dtypes only. Saturates, so that an index that is out of range stays out of range.
PORTABLE void set_integer(tensor t, int64_t offset, int64_t value) {
    if (t->dtype == RILLE_I64)
        ((int64_t *)t->data)[offset] = value;
    else if (t->dtype == RILLE_I32)
        ((int32_t *)t->data)[offset] = (int32_t)max_i64(INT32_MIN, min_i64(value, INT32_MAX));
    else if (t->dtype == RILLE_U8)
        ((uint8_t *)t->data)[offset] = (uint8_t)max_i64(0, min_i64(value, UINT8_MAX));
    else
        ((uint8_t *)t->data)[offset] = value != 0;
}

PORTABLE void set(tensor t, int64_t offset, double value) {
    if (t->dtype == RILLE_F32)
        ((float *)t->data)[offset] = (float)value;
    else if (t->dtype == RILLE_BF16)
        ((uint16_t *)t->data)[offset] = float_to_bf16((float)value);
    else
        set_integer(t, offset, t->dtype == RILLE_BOOL ? value != 0 : saturate(value));
}

// Exact between integer dtypes, where a double would lose bits.
PORTABLE void copy_element(tensor to, int64_t to_offset, tensor from, int64_t from_offset) {
    if (is_floating(to->dtype) || is_floating(from->dtype))
        set(to, to_offset, get(from, from_offset));
    else
        set_integer(to, to_offset, get_integer(from, from_offset));
}
