// Neighbouring elements that one thread loads and stores together, 16 bytes at a time where the address allows. Which
// thread has an element never depends on the address, so neither do the bits of a sum.
#pragma once

#include "kernels/cuda/launch.cuh"

struct bf16 {
    uint16_t bits;
};

constexpr int PACK = 8;

template <class Use> const char *with_float_type(tensor t, Use use) {
    return t->dtype == RILLE_F32 ? use(float()) : use(bf16());
}

PORTABLE bool is_wide_address(const void *address) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

DEVICE float widened(float value) {
    return value;
}

DEVICE float widened(bf16 value) {
    return __uint_as_float(uint32_t(value.bits) << 16);
}

DEVICE void store_one(float *to, float value) {
    *to = value;
}

DEVICE void store_one(bf16 *to, float value) {
    to->bits = uint16_t(pack_bf16(value, 0));
}

// Holds the elements as they are stored and widens them on use, so that several loads can be under way at once.
template <class T, int N = PACK> struct Pack {
    static constexpr int WORDS = N * sizeof(T) / 4;
    uint32_t words[WORDS];

    DEVICE float operator[](int i) const {
        if constexpr (sizeof(T) == 4)
            return __uint_as_float(words[i]);
        else
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
};

// `left` elements exist from `from` on; those of the pack beyond them are `fill`.
template <int N = PACK, class T>
DEVICE Pack<T, N> load(const T *from, int64_t left, float fill = 0, int64_t stride = 1) {
    Pack<T, N> pack;
    if (left >= N && stride == 1 && is_wide_address(from)) {
        UNROLL
        for (int i = 0; i < pack.WORDS; i += 4) {
            uint4 wide = reinterpret_cast<const uint4 *>(from)[i / 4];
            pack.words[i] = wide.x, pack.words[i + 1] = wide.y, pack.words[i + 2] = wide.z, pack.words[i + 3] = wide.w;
        }
        return pack;
    }
    UNROLL
    for (int i = 0; i < N; i++) {
        uint32_t bits = __float_as_uint(i < left ? widened(from[i * stride]) : fill);
        if constexpr (sizeof(T) == 4)
            pack.words[i] = bits;
        else
            pack.words[i / 2] = i % 2 ? pack.words[i / 2] | (bits & 0xffff0000) : bits >> 16;
    }
    return pack;
}

// Into global memory, unless it is told otherwise.
template <bool MAY_BE_SHARED = false, class T, int N>
DEVICE void store(T *to, int64_t left, const float (&values)[N], int64_t stride = 1) {
    if (left >= N && stride == 1 && is_wide_address(to)) {
        auto word = [&](int i) {
            if constexpr (sizeof(T) == 4)
                return __float_as_uint(values[i]);
            else
                return pack_bf16(values[2 * i], values[2 * i + 1]);
        };
        UNROLL
        for (int i = 0; i < Pack<T, N>::WORDS; i += 4) {
            uint4 wide = {word(i), word(i + 1), word(i + 2), word(i + 3)};
            if constexpr (MAY_BE_SHARED)
                reinterpret_cast<uint4 *>(to)[i / 4] = wide;
            else
                __stwb(reinterpret_cast<uint4 *>(to) + i / 4, wide); // nvcc may split an assignment
        }
        return;
    }
    UNROLL
    for (int i = 0; i < N; i++) {
        if (i < left)
            store_one(to + i * stride, values[i]);
    }
}

// Shares a row among the threads of a block.
template <class Visit> DEVICE void each_own_pack(int64_t width, Visit visit) {
    for (int64_t at = threadIdx.x * PACK; at < width; at += blockDim.x * PACK)
        visit(at, width - at);
}

// f32 or bf16, for kernels that take any mix of the two.
struct Floats {
    void *data;
    bool is_bf16;

    __host__ __device__ Floats(tensor t) : data(t ? t->data : nullptr), is_bf16(t && t->dtype == RILLE_BF16) {}
    __host__ __device__ explicit Floats(float *floats) : data(floats), is_bf16(false) {}

    DEVICE float get(int64_t at) const {
        return is_bf16 ? widened(static_cast<bf16 *>(data)[at]) : static_cast<float *>(data)[at];
    }

    DEVICE void set(int64_t at, float value) const {
        is_bf16 ? store_one(static_cast<bf16 *>(data) + at, value) : store_one(static_cast<float *>(data) + at, value);
    }

    DEVICE void read(float (&values)[PACK], int64_t at, int64_t left, int64_t stride = 1) const {
        auto spread = [&](auto pack) {
            UNROLL
            for (int i = 0; i < PACK; i++)
                values[i] = pack[i];
        };
        if (is_bf16)
            spread(load(static_cast<bf16 *>(data) + at, left, 0, stride));
        else
            spread(load(static_cast<float *>(data) + at, left, 0, stride));
    }

    DEVICE void write(int64_t at, int64_t left, const float (&values)[PACK], int64_t stride = 1) const {
        is_bf16 ? store(static_cast<bf16 *>(data) + at, left, values, stride)
                : store(static_cast<float *>(data) + at, left, values, stride);
    }
};
