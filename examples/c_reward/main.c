// Fine-tunes a language model with GRPO and a reward in C: how near the completion is to the row's answer, by edit
// distance. Its arguments go to the recipe; with none, SmolLM2 learns the default task. Ctrl-C saves and stops.
//
//   cc -O2 examples/c_reward/main.c -o tune $(pkg-config --cflags --libs rille) -lm && ./tune --steps 10
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rille.h"

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

// 1 for the answer itself, and 0 for a text that has nothing in common with it.
static const char *nearness(void *user_data, const rille_sample *sample, double *reward) {
    const char *answer = rille_sample_column(sample, user_data);
    if (!answer || !*answer)
        return "the row has no answer";
    size_t size = strlen(answer), *edits = calloc(size + 1, sizeof *edits);
    if (!edits)
        return "out of memory";
    for (size_t j = 0; j <= size; j++)
        edits[j] = j;
    for (size_t i = 0; i < sample->length; i++) {
        size_t diagonal = edits[0]++;
        for (size_t j = 1; j <= size; j++) {
            size_t replacing = diagonal + (sample->text[i] != answer[j - 1]);
            diagonal = edits[j];
            edits[j] = least(replacing, least(edits[j], edits[j - 1]) + 1);
        }
    }
    *reward = 1 - (double)edits[size] / fmax((double)size, (double)sample->length);
    free(edits);
    return NULL;
}

static void on_metrics(void *user_data, const rille_metrics *metrics) {
    (void)user_data;
    double reward = rille_metrics_get(metrics, "reward"), held_out = rille_metrics_get(metrics, "eval_reward");
    printf("step %d: %s %.3f\n", (int)metrics->step, isnan(held_out) ? "reward" : "held out", fmax(reward, held_out));
    fflush(stdout);
}

static rille_host *host;

static void on_ctrl_c(int number) {
    (void)number;
    rille_host_interrupt(host); // NOLINT(bugprone-signal-handler): rille.h allows it
}

int main(int argc, char **argv) {
    const char **options = calloc((size_t)argc + 2, sizeof *options);
    host = options ? rille_host_create() : NULL;
    if (!host) {
        free(options);
        return 1;
    }
    options[0] = "--reward";
    options[1] = "nearness";
    for (int i = 1; i < argc; i++)
        options[i + 1] = argv[i];
    signal(SIGINT, on_ctrl_c);

    rille_host_add_reward(host, "nearness", nearness, "answer");
    rille_host_on_metrics(host, on_metrics, NULL);
    int status = rille_host_run(host, "grpo", options);
    if (status != RILLE_OK)
        fprintf(stderr, "tune: %s\n", rille_host_error(host));

    signal(SIGINT, SIG_DFL);
    rille_host_destroy(host);
    free(options);
    return status;
}
