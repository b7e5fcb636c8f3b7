// Tensor cores, and functions that may err.
#include "probe.h"

struct Fragments {
    uint32_t a[4], b[2];
    float sum[4];
};

struct Product {
    Fragments *lanes;
    float *out;
};

static __global__ void multiply(const __grid_constant__ Product p) {
    Fragments mine = p.lanes[threadIdx.x];
    mma(mine.sum, mine.a, mine.b[0], mine.b[1]);
    memcpy(p.out + 4 * threadIdx.x, mine.sum, sizeof mine.sum);
}

static float read_number() {
    float number;
    if (scanf("%f", &number) != 1)
        abort();
    return number;
}

static uint32_t read_pair() {
    float low = read_number();
    return pack_bf16(low, read_number());
}

// Reads each lane's 8 elements of A, 4 of B and 4 of C, and prints each lane's 4 of D.
CASE(mma) {
    Fragments lanes[32];
    for (Fragments &lane : lanes) {
        for (uint32_t &pair : lane.a)
            pair = read_pair();
        for (uint32_t &pair : lane.b)
            pair = read_pair();
        for (float &sum : lane.sum)
            sum = read_number();
    }
    float *out = on_device<float>(32 * 4);
    launch(multiply, 1, 32, Product{on_device(32, lanes), out});
    print(out, 32 * 4);
}

struct IntegerFragments {
    int8_t a[16], b[8];
    int sum[4];
};

struct IntegerProduct {
    IntegerFragments *lanes;
};

static __global__ void multiply_int8(const __grid_constant__ IntegerProduct p) {
    IntegerFragments &mine = p.lanes[threadIdx.x];
    uint32_t a[4], b[2];
    memcpy(a, mine.a, sizeof a);
    memcpy(b, mine.b, sizeof b);
    mma_int8(mine.sum, a, b[0], b[1]);
}

// Reads each lane's 16 elements of A, 8 of B and 4 of C, and prints each lane's 4 of D.
CASE(mma_int8) {
    IntegerFragments lanes[32];
    for (IntegerFragments &lane : lanes) {
        for (int8_t &element : lane.a)
            element = static_cast<int8_t>(read_number());
        for (int8_t &element : lane.b)
            element = static_cast<int8_t>(read_number());
        for (int &sum : lane.sum)
            sum = static_cast<int>(read_number());
    }
    IntegerProduct product = {on_device(32, lanes)};
    launch(multiply_int8, 1, 32, product);
    const IntegerFragments *results = fetch(product.lanes, 32);
    for (int i = 0; i < 32 * 4; i++)
        printf("%d\n", results[i / 4].sum[i % 4]);
}

CASE(byte_perm) {
    printf("%08x\n", __byte_perm(0xA3A2A1A0, 0xB7B6B5B4, 0x1725));
}

template <bool TRANSPOSED> static __global__ void load(const __grid_constant__ Job job) {
    int lane = threadIdx.x;
    // Rows need not be in order.
    uint16_t *row = shared_memory<uint16_t>() + lane * 11 % 32 * 8;
    for (int i = 0; i < 8; i++)
        row[i] = 8 * lane + i;
    __syncwarp();
    const void *given[] = {row, row + 4, row + 256, job.out};
    const void *address = given[lane == 5 ? job.fault : 0];
    uint32_t pairs[4];
    if (TRANSPOSED)
        load_matrices_transposed(pairs, address);
    else
        load_matrices(pairs, address);
    for (int i = 0; i < 8; i++)
        job.out[8 * lane + i] = pairs[i / 2] >> i % 2 * 16 & 0xFFFF;
}

// Prints each lane's 8 elements. Element i of the row that lane l names is 8 l + i.
CASE(ldmatrix) {
    run_block(option("transposed") ? load<true> : load<false>, 32, 32 * 8, 32 * 16);
}

CASE(pack) {
    printf("%08x %08x\n", pack_bf16(1 + 0x1p-8f, -1 - 0x3p-8f), pack_bf16(NAN, 1 + 0x1.01p-8f));
}

struct Function {
    const char *name;
    float (*approximate)(float);
    double (*exact)(double);
};

static const Function FUNCTIONS[] = {
    {"fast_exp2", fast_exp2, exp2},
    {"expf", expf, exp},
    {"exp", [](float x) { return exp(x); }, exp},
    {"logf", logf, log},
    {"log1pf", log1pf, log1p},
    {"expm1f", expm1f, expm1},
    {"sinf", sinf, sin},
    {"cosf", cosf, cos},
    {"tanhf", tanhf, tanh},
    {"erff", erff, erf},
    {"powf", [](float x) { return powf(x, 1.7f); }, [](double x) { return pow(x, double{1.7f}); }},
};

static int ulps_off(const Function &function, int step) {
    float x = step / 100.0f, rounded = static_cast<float>(function.exact(x));
    return abs(static_cast<int>(__float_as_uint(function.approximate(x)) - __float_as_uint(rounded)));
}

struct Choice {
    int function;
    int *worst;
};

static __global__ void measure(const __grid_constant__ Choice p) {
    atomicMax(p.worst, ulps_off(FUNCTIONS[p.function], threadIdx.x + 1));
}

CASE(ulps) {
    for (const Function &function : FUNCTIONS) {
        int *worst = on_device<int>(1);
        launch(measure, 1, 1000, Choice{static_cast<int>(&function - FUNCTIONS), worst});
        printf("%s %d\n", function.name, *fetch(worst, 1));
    }
}

CASE(host_ulps) {
    int worst = 0;
    for (int step = 1; step <= 1000; step++)
        worst = max(worst, ulps_off(FUNCTIONS[1], step));
    printf("%d\n", worst);
}

static __global__ void evaluate(const __grid_constant__ Product p) {
    const float values[] = {fast_exp2(0), fast_exp2(-INFINITY), fast_exp2(-127), fast_exp2(3), expf(0), logf(1),
                            cosf(0),      tanhf(100),           powf(3, 2),      expf(100)};
    memcpy(p.out, values, sizeof values);
}

CASE(exact_values) {
    float *out = on_device<float>(10);
    launch(evaluate, 1, 1, Product{nullptr, out});
    print(out, 10);
}
