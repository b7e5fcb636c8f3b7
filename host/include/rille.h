// The embedding API, for C and C++. docs/embedding.md is its manual.
//
// A host is one Lua state with its event loop and its tensor memory. Hosts share nothing, and each is used by one
// thread at a time. Whatever a call is given it copies, unless this file says otherwise. Callbacks run inside the
// host's calls, on their thread, and may call nothing on that host but rille_host_interrupt. Given a NULL host, a
// call returns RILLE_USAGE, and rille_host_error(NULL) says why.
#ifndef RILLE_H
#define RILLE_H

#include <stddef.h>
#include <stdint.h>

#include "rille_env.h"

#define RILLE_VERSION "0.1.0"

#ifdef __cplusplus
extern "C" {
#endif

// What calls return. But for the first, these are the command's exit statuses.
enum { RILLE_RUNNING = -1, RILLE_OK = 0, RILLE_FAILED = 1, RILLE_USAGE = 2, RILLE_INTERRUPTED = 130 };

// The library's version, such as "0.1.0".
const char *rille_version(void);

// ---- Hosts

typedef struct rille_host rille_host;

// Returns NULL when memory or file descriptors run out, or the program exports another Lua's functions.
rille_host *rille_host_create(void);
// Runs that have not ended are dropped, and can be resumed from their last checkpoints. `host` may be NULL.
// A host that has joined an MPI job waits for the other ranks to destroy theirs, unless one of its collectives is under
// way or has timed out.
void rille_host_destroy(rille_host *host);

// Why the last call returned a status above 0. Valid until the next call.
const char *rille_host_error(const rille_host *host);

// Asks the call under way, or else the next, to stop, and every run with it. Returns how many such requests are still
// unanswered, this one included, or -1 for a NULL host. Safe in a signal handler, in a callback and from any thread.
// A run finishes and saves its step first; a second request during a wait gives that step up.
int rille_host_interrupt(rille_host *host);

// Does what the `rille` command does with these arguments (argv[0] is the program's name). Unlike the other
// calls it prints, a script's os.exit may end the process, and its REPL handles signals.
int rille_host_command(rille_host *host, int argc, char *const *argv);

// ---- Values

// A tensor's elements.
typedef struct {
    void *data;
    const char *dtype; // "f32", "bf16", "i32", "i64", "u8" or "bool"
    int rank;
    const int64_t *shape;
    const int64_t *strides; // in elements; NULL for row-major order. Those from Rille are always NULL
    const char *device;     // "cpu", or NULL for that; no other is taken yet
} rille_buffer;

typedef enum { RILLE_NIL, RILLE_BOOLEAN, RILLE_NUMBER, RILLE_STRING, RILLE_JSON, RILLE_TENSOR } rille_kind;

// A Lua value; a table travels as JSON text. Rille's own are only to be read. A tensor is copied on its way to
// Lua, and on its way to C only if it is on a GPU or not contiguous.
typedef struct {
    rille_kind kind;
    double number;    // also a boolean, as 0 or 1
    const char *text; // Rille's ends with NUL
    size_t length;    // of the text; the application may give SIZE_MAX for one that ends with NUL
    rille_buffer tensor;
} rille_value;

// ---- Lua code

// Runs a chunk to its end. The global `rille` is loaded, and globals stay from chunk to chunk.
int rille_host_eval(rille_host *host, const char *code);

// Calls a function that is named like "act" or "rille.json.decode". Its first result goes to `result`, unless that is
// NULL, and is valid until the next call.
int rille_host_call(rille_host *host, const char *function, int count, const rille_value *arguments,
                    rille_value *result);

// ---- Runs

// Runs a built-in recipe or a Lua file to its end. `options` are the command's, with NULL after the last, or NULL.
// Relative paths start from the working folder at this call, for the whole run.
int rille_host_run(rille_host *host, const char *recipe, const char *const *options);

// The same, but returns once the recipe has loaded what it needs. The run goes on while the host is polled, attached or
// waited for. Lua has it as `rille.app.NAME`, with its metrics and its live model.
int rille_host_start(rille_host *host, const char *name, const char *recipe, const char *const *options);
// RILLE_RUNNING, or how the run has ended.
int rille_host_status(rille_host *host, const char *name);
// Asks the run to stop. If it writes checkpoints, it first finishes and saves its step. It ends as RILLE_INTERRUPTED.
int rille_host_cancel(rille_host *host, const char *name);
// Works until the run has ended, and returns how.
int rille_host_wait(rille_host *host, const char *name);

// Works for about so long, and never sleeps: call it once per frame. Returns RILLE_RUNNING while work is left, RILLE_OK
// when none is, and once the failure of each run or task that nobody waits for.
int rille_host_poll(rille_host *host, double seconds);

// Has the application's libuv loop do the polling, and keeps that loop alive while work is left. NULL detaches the
// host, as destroying it does; the loop must then run once more before it is closed.
struct uv_loop_s;
int rille_host_attach(rille_host *host, struct uv_loop_s *loop);

// The numbers of one line of metrics.jsonl.
typedef struct {
    const char *run; // its name in rille_host_start, or ""
    int64_t step;
    int count;
    const char *const *names;
    const double *values;
} rille_metrics;

// The metric of that name, or NaN.
double rille_metrics_get(const rille_metrics *metrics, const char *name);

// Each replaces the callback before it, and NULL removes that. Messages are the lines that the command would show.
typedef void (*rille_metrics_callback)(void *user_data, const rille_metrics *metrics);
typedef void (*rille_message_callback)(void *user_data, const char *line);
int rille_host_on_metrics(rille_host *host, rille_metrics_callback callback, void *user_data);
int rille_host_on_message(rille_host *host, rille_message_callback callback, void *user_data);

// ---- What the application adds. Lua has each as `rille.app.NAME`. A callback that returns text gives NULL, or a
// message that becomes an error. `user_data` must stay valid for as long as the host lives.

// The arguments are valid during the call. `result` starts as nil, and is copied once the function has returned.
typedef const char *(*rille_function)(void *user_data, int count, const rille_value *arguments, rille_value *result);
int rille_host_add_function(rille_host *host, const char *name, rille_function function, void *user_data);

// What a reward is given; valid during the call.
typedef struct {
    const char *prompt;
    const char *text; // the completion
    size_t length;
    const char *finish; // "stop" or "length"
    int token_count;
    const int32_t *tokens;
    const rille_buffer *picture; // an image model's sample, whose text is empty; otherwise NULL
    int column_count;            // of the data's row. What is not a string there comes as JSON
    const char *const *column_names;
    const char *const *column_values;
} rille_sample;

// As in Lua: the value in the column spelled so, else in the one that differs only in case and outer spaces, else NULL.
const char *rille_sample_column(const rille_sample *sample, const char *name);

// For `--reward NAME`. `reward` starts as NaN, which means not scored.
typedef const char *(*rille_reward)(void *user_data, const rille_sample *sample, double *reward);
int rille_host_add_reward(rille_host *host, const char *name, rille_reward reward, void *user_data);

// For `--env NAME`.
int rille_host_add_env(rille_host *host, const char *name, const rille_env_definition *definition);

// Makes a tensor of the application's memory, with no copy; either side may write to it. `release`, unless NULL, is
// called with `owner` when Lua has no more use for the memory, at the latest by rille_host_destroy. After a failure it
// is not called. Strides may be 0, but not negative. The application may write only between calls: backward cannot tell
// that such a write has changed what it saved, and an optimizer may move a bf16 weight by one more step.
int rille_host_lend(rille_host *host, const char *name, const rille_buffer *buffer, void (*release)(void *owner),
                    void *owner);
// The same for a DLPack tensor on the CPU, whose deleter is the release.
struct DLManagedTensor;
int rille_host_lend_dlpack(rille_host *host, const char *name, struct DLManagedTensor *tensor);

// Frees the name. Lent memory is released at once, unless Lua still holds a view of it.
int rille_host_remove(rille_host *host, const char *name);

#ifdef __cplusplus
}
#endif
#endif
