// Functions, values and lent memory.
#include <dlpack/dlpack.h>
#include <math.h>

#include "cases.h"

static const char *echo(void *user_data, int count, const rille_value *arguments, rille_value *result) {
    *(int *)user_data = count;
    if (count == 0)
        return "give me something";
    *result = arguments[count - 1];
    return NULL;
}

static void passes_values_to_c(rille_host *host, const char *folder) {
    (void)folder;
    int count = 0;
    OK(rille_host_add_function(host, "echo", echo, &count));
    OK(rille_host_eval(host,
                       "local echo = rille.app.echo\n"
                       "assert(echo(1.5) == 1.5 and echo(0) == 0 and echo(false) == false and echo(true))\n"
                       "assert(echo('a\\0b') == 'a\\0b' and echo('') == '' and echo(1, nil) == nil)\n"
                       "assert(rille.json.encode(echo({ a = { 1, 2 } })) == rille.json.encode({ a = { 1, 2 } }))\n"
                       "local t = echo(rille.tensor({ { 1, 2 }, { 3, 4 } }, { dtype = 'i64' }):transpose(1, 2))\n"
                       "assert(t:dtype() == 'i64' and t:totable()[1][2] == 3)\n"
                       "for i = 1, 2000 do assert(echo(i, 'x', 'n' .. i) == 'n' .. i) collectgarbage('step') end"));
    CHECK(count == 3);
    FAILS(rille_host_eval(host, "\nrille.app.echo()"), RILLE_FAILED, "(chunk):2: echo: give me something");
    FAILS(rille_host_eval(host, "rille.app.echo(1, print)"), RILLE_FAILED, "echo: argument 2");
    FAILS(rille_host_add_function(host, "echo", echo, NULL), RILLE_USAGE, "\"echo\" is taken");
    FAILS(rille_host_add_function(host, "none", NULL, NULL), RILLE_USAGE, "the function is NULL");
    FAILS(rille_host_add_function(host, NULL, echo, NULL), RILLE_USAGE, "the name is NULL");
}

static void passes_values_to_lua(rille_host *host, const char *folder) {
    (void)folder;
    float numbers[] = {1, 2, 3};
    rille_value result, arguments[] = {
                            {.kind = RILLE_TENSOR, .tensor = {numbers, "f32", 1, (int64_t[]){3}, NULL, "cpu"}},
                            {.kind = RILLE_JSON, .text = "{\"by\": 2}", .length = SIZE_MAX},
                        };
    OK(rille_host_eval(host, "function scale(t, how) kept = t return t * how.by end\n"
                             "function first() return kept:totable()[1] end"));
    OK(rille_host_call(host, "scale", 2, arguments, &result));
    CHECK(result.kind == RILLE_TENSOR && strcmp(result.tensor.dtype, "f32") == 0 && result.tensor.rank == 1);
    CHECK(result.tensor.shape[0] == 3 && ((float *)result.tensor.data)[2] == 6);
    numbers[0] = 100;
    CHECK(number_from(host, "first") == 1);

    // With every bit set, this NaN is one that LuaJIT would take for a value of another type.
    rille_value odd = {.kind = RILLE_NUMBER};
    memset(&odd.number, 0xff, sizeof odd.number);
    OK(rille_host_call(host, "tostring", 1, &odd, &result));
    CHECK(result.kind == RILLE_STRING && strcmp(result.text, "nan") == 0 && result.length == 3);
    OK(rille_host_call(host, "string.len", 1, &(rille_value){.kind = RILLE_STRING, .text = "cut short"}, &result));
    CHECK(result.number == 0);
    odd.number = -INFINITY;
    OK(rille_host_call(host, "math.abs", 1, &odd, &result));
    CHECK(result.number == INFINITY);
    FAILS(rille_host_call(host, "type", 1, &(rille_value){.kind = RILLE_STRING}, NULL), RILLE_FAILED, "text is NULL");
    FAILS(rille_host_call(host, "type", 1, NULL, NULL), RILLE_USAGE, "the list of arguments is NULL");
}

static const char *reenter(void *host, int count, const rille_value *arguments, rille_value *result) {
    (void)count;
    (void)arguments;
    (void)result;
    return rille_host_eval(host, "") == RILLE_USAGE ? rille_host_error(host) : NULL;
}

static void refuses_reentry(rille_host *host, const char *folder) {
    (void)folder;
    OK(rille_host_add_function(host, "reenter", reenter, host));
    FAILS(rille_host_eval(host, "rille.app.reenter()"), RILLE_FAILED, "a callback cannot call into its own host");
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void lends_memory(rille_host *host, const char *folder) {
    (void)folder;
    int released = 0;
    float numbers[2][3] = {{1, 2, 3}, {4, 5, 6}};
    rille_buffer buffer = {.data = numbers, .dtype = "f32", .rank = 2, .shape = (int64_t[]){2, 3}};
    OK(rille_host_lend(host, "weight", &buffer, count_release, &released));
    OK(rille_host_eval(
        host, "function total() return rille.ops.linear(rille.ones({ 1, 3 }), rille.app.weight):sum():item() end"));
    CHECK(number_from(host, "total") == 21);
    numbers[0][0] = 11;
    CHECK(number_from(host, "total") == 31);
    OK(rille_host_eval(host, "rille.app.weight:mul_(2) row = rille.app.weight:narrow(1, 2, 1)"));
    CHECK(numbers[1][2] == 12);

    OK(rille_host_remove(host, "weight"));
    CHECK(released == 0);
    OK(rille_host_eval(host, "assert(rille.app.weight == nil and row:sum():item() == 30) row:free()"));
    CHECK(released == 1);

    rille_buffer column = {&numbers[0][1], "f32", 1, (int64_t[]){2}, (int64_t[]){3}, NULL};
    OK(rille_host_lend(host, "weight", &column, count_release, &released));
    OK(rille_host_eval(host, "assert(rille.app.weight:sum():item() == 14) rille.app.weight:narrow(1, 1, 1)"));
    OK(rille_host_remove(host, "weight"));
    CHECK(released == 2);
}

static void refuses_bad_buffers(rille_host *host, const char *folder) {
    (void)folder;
    int released = 0;
    float numbers[4];
    const int64_t two[] = {2}, negative[] = {-1};
    const struct {
        rille_buffer buffer;
        const char *text;
    } wrong[] = {
        {{numbers, "f64", 1, two, NULL, NULL}, "dtype"},
        {{numbers, NULL, 1, two, NULL, NULL}, "dtype"},
        {{numbers, "f32", 9, two, NULL, NULL}, "rank"},
        {{numbers, "f32", 1, NULL, NULL, NULL}, "shape is NULL"},
        {{numbers, "f32", 1, negative, NULL, NULL}, "a size"},
        {{numbers, "f32", 1, two, negative, NULL}, "a stride"},
        {{NULL, "f32", 1, two, NULL, NULL}, "data is NULL"},
        {{(char *)numbers + 1, "f32", 1, two, NULL, NULL}, "not aligned"},
        {{numbers, "f32", 1, two, NULL, "cuda"}, "device"},
    };
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        FAILS(rille_host_lend(host, "x", &wrong[i].buffer, count_release, &released), RILLE_FAILED, wrong[i].text);
    OK(rille_host_eval(host, "collectgarbage() assert(rille.app.x == nil)"));
    CHECK(released == 0);
}

static void delete_tensor(DLManagedTensor *tensor) {
    count_release(tensor->manager_ctx);
}

static void lends_dlpack(rille_host *unused, const char *folder) {
    (void)unused;
    (void)folder;
    rille_host *host = rille_host_create();
    int deleted = 0;
    int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6};
    DLManagedTensor tensor = {.dl_tensor = {.data = numbers,
                                            .device = {kDLCUDA, 0},
                                            .ndim = 2,
                                            .dtype = {kDLInt, 16, 1},
                                            .shape = (int64_t[]){3, 2},
                                            .strides = (int64_t[]){1, 3},
                                            .byte_offset = 4},
                              .manager_ctx = &deleted,
                              .deleter = delete_tensor};
    FAILS(rille_host_lend_dlpack(host, "t", &tensor), RILLE_FAILED, "only the CPU's memory");
    tensor.dl_tensor.device.device_type = kDLCPU;
    FAILS(rille_host_lend_dlpack(host, "t", &tensor), RILLE_FAILED, "with 16 bits");
    tensor.dl_tensor.dtype.bits = 32;
    OK(rille_host_lend_dlpack(host, "t", &tensor));
    OK(rille_host_eval(host, "local row = rille.app.t:narrow(1, 3, 1)\n"
                             "assert(table.concat(row:totable()[1], ' ') == '3 6') row:copy_(row * 10)"));
    CHECK(numbers[3] == 30 && numbers[6] == 60 && numbers[5] == 5 && deleted == 0);
    rille_host_destroy(host);
    CHECK(deleted == 1);
}

static void refuses_null_host(rille_host *unused, const char *folder) {
    (void)unused;
    (void)folder;
    rille_host *host = NULL;
    const int statuses[] = {
        rille_host_command(host, 1, (char *[]){"rille"}),
        rille_host_eval(host, ""),
        rille_host_call(host, "print", 0, NULL, NULL),
        rille_host_run(host, "grpo", NULL),
        rille_host_start(host, "x", "grpo", NULL),
        rille_host_status(host, "x"),
        rille_host_cancel(host, "x"),
        rille_host_wait(host, "x"),
        rille_host_poll(host, 0),
        rille_host_attach(host, NULL),
        rille_host_on_metrics(host, NULL, NULL),
        rille_host_on_message(host, NULL, NULL),
        rille_host_add_function(host, "x", echo, NULL),
        rille_host_add_reward(host, "x", NULL, NULL),
        rille_host_add_env(host, "x", NULL),
        rille_host_lend(host, "x", NULL, NULL, NULL),
        rille_host_lend_dlpack(host, "x", &(DLManagedTensor){.deleter = NULL}),
        rille_host_remove(host, "x"),
    };
    for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++)
        FAILS(statuses[i], RILLE_USAGE, "the host is NULL");
    CHECK(rille_host_interrupt(host) == -1);
    rille_host_destroy(host);
    CHECK(isnan(rille_metrics_get(NULL, "loss")) && !rille_sample_column(NULL, "answer"));
}

static const char *column_of(void *name, const rille_sample *sample, double *reward) {
    const char *value = rille_sample_column(sample, name);
    *reward = value ? strtod(value, NULL) : 0;
    return NULL;
}

static void finds_columns(rille_host *host, const char *folder) {
    char *names[] = {"Answer", "answer", " ANSWER", "ÉTÉ", "twin", "Twin", "TWIN", "answers", ""}, code[8192];
    snprintf(code, sizeof code,
             "local path = '%s/rows.csv' require('rille.base.fs').write(path, 'Answer,été,twin,Twin\\n1,2,3,4\\n')\n"
             "row, found = rille.data.load(path):get(1), {}",
             folder);
    OK(rille_host_eval(host, code));
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        OK(rille_host_add_reward(host, "column", column_of, names[i]));
        snprintf(
            code, sizeof code,
            "table.insert(found, rille.app.column({ row = row })) assert(found[#found] == tonumber(row['%s'] or 0))",
            names[i]);
        OK(rille_host_eval(host, code));
        OK(rille_host_remove(host, "column"));
    }
    OK(rille_host_eval(host, "assert(table.concat(found) == '111234000')"));
}

int main(int argc, char **argv) {
    const test_case cases[] = {
        {"passes every kind of value to a C function and back", passes_values_to_c},
        {"passes copies to a Lua function, and gets its result", passes_values_to_lua},
        {"refuses a call from its own callback", refuses_reentry},
        {"lends memory that both sides write, until its last view is gone", lends_memory},
        {"refuses a bad buffer, and does not release it", refuses_bad_buffers},
        {"lends a DLPack tensor with an offset and strides", lends_dlpack},
        {"gets an error from every call with a NULL host", refuses_null_host},
        {"finds a sample's columns as Lua does", finds_columns},
        {NULL, NULL},
    };
    return run_cases(cases, argc, argv);
}
