// Recipes, and the three ways to give them time: waiting, polling and a shared loop.
#include <math.h>
#include <pthread.h>
#include <unistd.h>
#include <uv.h>

#include "cases.h"

enum { STEPS = 6 };

typedef struct {
    rille_host *host;
    char out[4096], run[16];
    double losses[STEPS + 1];
    int step, interrupt_at, messages;
} record;

static void on_metrics(void *user_data, const rille_metrics *metrics) {
    record *r = user_data;
    CHECK(isnan(rille_metrics_get(metrics, "nothing")));
    snprintf(r->run, sizeof r->run, "%s", metrics->run);
    if (!isnan(rille_metrics_get(metrics, "loss")) && metrics->step <= STEPS) {
        r->step = (int)metrics->step;
        r->losses[r->step] = rille_metrics_get(metrics, "loss");
        if (r->step == r->interrupt_at)
            rille_host_interrupt(r->host);
    }
}

static void on_message(void *user_data, const char *line) {
    ((record *)user_data)->messages += strncmp(line, "step ", 5) == 0;
}

#define CARTPOLE(r, ...)                                                                                               \
    (const char *[]) {                                                                                                 \
        "--steps", "6", "--eval-every", "0", "--out", (r)->out, __VA_ARGS__                                            \
    }

static void listen_to(rille_host *host, record *r, const char *folder, const char *name) {
    *r = (record){.host = host};
    snprintf(r->out, sizeof r->out, "%s/%s", folder, name);
    OK(rille_host_on_metrics(host, on_metrics, r));
    OK(rille_host_on_message(host, on_message, r));
}

// The same run, undisturbed, in a host of its own.
static void check_losses(const record *r, const char *folder) {
    record plain;
    rille_host *host = rille_host_create();
    listen_to(host, &plain, folder, "plain");
    OK(rille_host_run(host, "ppo_control", CARTPOLE(&plain, NULL)));
    CHECK(plain.step == STEPS && plain.messages == STEPS && plain.run[0] == '\0');
    for (int step = 1; step <= STEPS; step++)
        CHECK(plain.losses[step] == r->losses[step] && plain.losses[step] != plain.losses[step - 1]);
    rille_host_destroy(host);
}

static void is_polled(rille_host *host, const char *folder) {
    record r;
    listen_to(host, &r, folder, "polled");
    OK(rille_host_start(host, "pole", "ppo_control", CARTPOLE(&r, NULL)));
    FAILS(rille_host_start(host, "pole", "ppo_control", NULL), RILLE_USAGE, "taken");
    FAILS(rille_host_remove(host, "pole"), RILLE_USAGE, "still running");
    OK(rille_host_eval(host, "function act() return rille.app.pole.model:act({ 0, 0, 0, 0 }) end"));
    CHECK(rille_host_status(host, "pole") == RILLE_RUNNING && r.step == 0);
    int frames = 0;
    for (; rille_host_poll(host, 0) == RILLE_RUNNING; frames++)
        CHECK(frames % 50 != 0 || number_from(host, "act") <= 1);
    // With no time to spend, a frame gets as far as the next step of the environments.
    CHECK(frames > STEPS * 64 && strcmp(r.run, "pole") == 0);
    OK(rille_host_status(host, "pole"));
    OK(rille_host_remove(host, "pole"));
    check_losses(&r, folder);
}

static void is_cancelled_and_resumed(rille_host *host, const char *folder) {
    record r;
    listen_to(host, &r, folder, "cancelled");
    OK(rille_host_start(host, "pole", "ppo_control", CARTPOLE(&r, NULL)));
    while (r.step < 1)
        CHECK(rille_host_poll(host, 0) == RILLE_RUNNING);
    OK(rille_host_cancel(host, "pole"));
    FAILS(rille_host_wait(host, "pole"), RILLE_INTERRUPTED, "go on with --resume");
    FAILS(rille_host_status(host, "pole"), RILLE_INTERRUPTED, "interrupted after step");
    CHECK(r.step <= 2);

    r.interrupt_at = 4;
    FAILS(rille_host_run(host, "ppo_control", CARTPOLE(&r, "--resume", NULL)), RILLE_INTERRUPTED, "after step 4");
    OK(rille_host_start(host, "pole", "ppo_control", CARTPOLE(&r, "--resume", NULL)));
    OK(rille_host_wait(host, "pole"));
    CHECK(r.messages == STEPS);
    check_losses(&r, folder);
}

static void is_cancelled_without_checkpoints(rille_host *host, const char *folder) {
    const char *options[] = {"--steps", "1000000", "--save-every", "0", "--out", folder, NULL};
    OK(rille_host_start(host, "pole", "ppo_control", options));
    OK(rille_host_command(host, 3, (char *[]){"rille", "-e", "rille.async.sleep(0.1)"}));
    CHECK(rille_host_poll(host, 0.01) == RILLE_RUNNING && rille_host_status(host, "pole") == RILLE_RUNNING);
    OK(rille_host_cancel(host, "pole"));
    CHECK(rille_host_wait(host, "pole") == RILLE_INTERRUPTED);
    OK(rille_host_poll(host, 1));
}

static void is_destroyed_while_running(rille_host *unused, const char *folder) {
    (void)unused;
    record r;
    rille_host *host = rille_host_create();
    listen_to(host, &r, folder, "dropped");
    OK(rille_host_start(host, "pole", "ppo_control", CARTPOLE(&r, "--save-every", "1", NULL)));
    while (r.step < 3)
        CHECK(rille_host_poll(host, 0) == RILLE_RUNNING);
    rille_host_destroy(host);
    host = r.host = rille_host_create();
    OK(rille_host_on_metrics(host, on_metrics, &r));
    OK(rille_host_run(host, "ppo_control", CARTPOLE(&r, "--resume", NULL)));
    rille_host_destroy(host);
    check_losses(&r, folder);
}

static void *train(void *argument) {
    record *r = argument;
    rille_host *host = r->host;
    OK(rille_host_run(host, "ppo_control", CARTPOLE(r, NULL)));
    return NULL;
}

static void trains_on_two_threads(rille_host *host, const char *folder) {
    record first, second;
    listen_to(host, &first, folder, "first");
    listen_to(rille_host_create(), &second, folder, "second");
    pthread_t thread;
    pthread_create(&thread, NULL, train, &second);
    train(&first);
    pthread_join(thread, NULL);
    rille_host_destroy(second.host);
    for (int step = 1; step <= STEPS; step++)
        CHECK(first.losses[step] == second.losses[step]);
    check_losses(&second, folder);
}

static void count_turn(uv_check_t *check) {
    ++*(int *)check->data;
}

static void shares_a_loop(rille_host *host, const char *folder) {
    uv_loop_t loop;
    uv_check_t own;
    int turns = 0;
    uv_loop_init(&loop);
    uv_check_init(&loop, &own);
    own.data = &turns;
    uv_check_start(&own, count_turn);
    uv_unref((uv_handle_t *)&own);

    record r;
    rille_host *other = rille_host_create();
    listen_to(host, &r, folder, "attached");
    OK(rille_host_attach(host, &loop));
    OK(rille_host_attach(other, &loop));
    OK(rille_host_start(host, "pole", "ppo_control", CARTPOLE(&r, NULL)));
    OK(rille_host_eval(other, "rille.async.spawn(function() said = rille.async.exec({ 'echo', 'hi' }).stdout end)"));
    uv_run(&loop, UV_RUN_DEFAULT);
    OK(rille_host_status(host, "pole"));
    OK(rille_host_eval(other, "assert(said == 'hi\\n')"));
    check_losses(&r, folder);

    // A loop that spun while the task sleeps would turn thousands of times.
    turns = 0;
    OK(rille_host_eval(host, "rille.async.spawn(function() rille.async.sleep(0.2) has_slept = true end)"));
    uv_run(&loop, UV_RUN_DEFAULT);
    OK(rille_host_eval(host, "assert(has_slept)"));
    CHECK(turns > 0 && turns < 20);

    rille_host_destroy(other);
    OK(rille_host_attach(host, NULL));
    uv_close((uv_handle_t *)&own, NULL);
    uv_run(&loop, UV_RUN_NOWAIT);
    CHECK(uv_loop_close(&loop) == 0);
}

static const char *count_letters(void *calls, const rille_sample *sample, double *reward) {
    CHECK(strcmp(rille_sample_column(sample, "n"), "[1,2]") == 0 ||
          strcmp(rille_sample_column(sample, "n"), "[1, 2]") == 0);
    CHECK(strcmp(rille_sample_column(sample, "prompt"), sample->prompt) == 0 && !rille_sample_column(sample, "other"));
    CHECK(strcmp(rille_sample_column(sample, "z"), "null") == 0);
    CHECK(sample->token_count == 3 && sample->tokens[2] >= 0 && strcmp(sample->finish, "length") == 0);
    CHECK(!sample->picture && sample->text[sample->length] == '\0');
    int call = ++*(int *)calls;
    if (call > 1)
        *reward = call;
    return call > 4 ? "out of patience" : NULL;
}

static void scores_in_c(rille_host *host, const char *folder) {
    char data[4096], out[4096];
    snprintf(data, sizeof data, "%s/data.jsonl", folder);
    snprintf(out, sizeof out, "%s/run", folder);
    FILE *file = fopen(data, "w");
    CHECK(file && fputs("{\"prompt\": \"hello\", \"n\": [1, 2], \"z\": null}\n", file) >= 0 && fclose(file) == 0);
    int calls = 0, status;
    OK(rille_host_add_reward(host, "mine", count_letters, &calls));
    // clang-format off
    const char *options[] = {"--model", "tests/fixtures/models/llama", "--data", data, "--reward", "mine", "--out", out,
        "--batch-size", "1", "--group-size", "4", "--max-new-tokens", "3", "--ignore-eos", "--chat", "off", NULL};
    // clang-format on
    OK(rille_host_start(host, "lm", "grpo", options));
    while ((status = rille_host_poll(host, 0.005)) == RILLE_RUNNING) {
    }
    FAILS(status, RILLE_FAILED, "data.jsonl:1: the reward mine failed: out of patience");
    FAILS(rille_host_status(host, "lm"), RILLE_FAILED, "out of patience");
    OK(rille_host_eval(host,
                       "local m = rille.app.lm:latest() assert(m.step == 1 and m.unscored == 1 and m.reward == 3)"));
    OK(rille_host_poll(host, 1));
}

static void changes_its_folder(rille_host *host, const char *folder) {
    char model[4096];
    CHECK(realpath("tests/fixtures/models/llama", model) && chdir(folder) == 0 && symlink(model, "llama") == 0);
    FILE *file = fopen("data.csv", "w");
    CHECK(file && fputs("prompt,answer\nhello,a\n", file) >= 0 && fclose(file) == 0);
    // clang-format off
    const char *options[] = {"--model", "llama", "--data", "data.csv", "--out", "run", "--steps", "2", "--beta", "0.1",
        "--batch-size", "1", "--max-new-tokens", "3", NULL};
    // clang-format on
    OK(rille_host_start(host, "lm", "grpo", options));
    CHECK(chdir("run") == 0);
    OK(rille_host_wait(host, "lm"));
    CHECK(access("final/tokenizer.json", R_OK) == 0 && access("checkpoints/step-2", R_OK) == 0);
    CHECK(access("run", F_OK) != 0);
}

int main(int argc, char **argv) {
    const test_case cases[] = {
        {"trains frame by frame to the same bits, while its policy acts", is_polled},
        {"saves when it is cancelled or interrupted, and resumes to the same bits", is_cancelled_and_resumed},
        {"goes on beside a command, and stops at once if it writes no checkpoints", is_cancelled_without_checkpoints},
        {"resumes a run whose host was destroyed", is_destroyed_while_running},
        {"trains on two threads at once, to the same bits", trains_on_two_threads},
        {"runs two hosts on the application's loop, which ends with their work", shares_a_loop},
        {"scores with a C reward, and reports its failure once", scores_in_c},
        {"changes its working folder during a run, to no effect", changes_its_folder},
        {NULL, NULL},
    };
    return run_cases(cases, argc, argv);
}
