// A game that trains its own player with PPO while that player plays. Each frame gives Rille a few milliseconds.
// In a terminal you watch it learn; otherwise it runs flat out. Its arguments go to the recipe ppo_control.
//
//   cc -O2 examples/game/*.c -o paddle $(pkg-config --cflags --libs rille) -lm && ./paddle
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "paddle.h"
#include "rille.h"

static const double FRAME_SECONDS = 1.0 / 60, TRAINING_SECONDS = 0.004;
enum { TRIAL_BALLS = 100, MOST_OPTIONS = 64 };

// Training plays copies of the game that nobody sees.
typedef struct {
    int count;
    game games[];
} copies;

static const char *create(void **batch, int count, void *user_data) {
    (void)user_data;
    copies *all = *batch = calloc(1, sizeof(copies) + (size_t)count * sizeof(game));
    if (all)
        all->count = count;
    return all ? NULL : "out of memory";
}

static const char *reset(void *batch, int copy, uint64_t seed, float *observation) {
    game *g = &((copies *)batch)->games[copy];
    game_serve(g, seed);
    game_view(g, observation);
    return NULL;
}

static const char *step(void *batch, const rille_env_buffers *buffers) {
    copies *all = batch;
    for (int i = 0; i < all->count; i++) {
        outcome result = game_advance(&all->games[i], buffers->discrete_actions[i]);
        game_view(&all->games[i], buffers->observations + (size_t)i * VIEW_SIZE);
        buffers->rewards[i] = result == CAUGHT ? 1.0F : 0.0F;
        buffers->terminated[i] = result != FALLING;
    }
    return NULL;
}

static const rille_env_definition ENVIRONMENT = {.abi = RILLE_ENV_ABI,
                                                 .observation_size = VIEW_SIZE,
                                                 .action_count = MOVES,
                                                 .max_steps = 100,
                                                 .create = create,
                                                 .destroy = free,
                                                 .reset = reset,
                                                 .step = step};

// The game that is seen. Lua reads `view` where it lies.
typedef struct {
    rille_host *host;
    game game;
    float view[VIEW_SIZE];
    double trained_frames;
} session;

static const char PLAYER[] = "function choose_move() return rille.app.training.model:act(rille.app.view):item() end";

static int need(const session *s, int status) {
    if (status > RILLE_OK) {
        fprintf(stderr, "paddle: %s\n", rille_host_error(s->host));
        rille_host_destroy(s->host);
        exit(status);
    }
    return status;
}

static outcome play_frame(session *s) {
    rille_value move;
    game_view(&s->game, s->view);
    need(s, rille_host_call(s->host, "choose_move", 0, NULL, &move));
    return game_advance(&s->game, (int)move.number);
}

static int caught_in_trial(session *s) {
    int caught = 0;
    for (int ball = 0; ball < TRIAL_BALLS; ball++) {
        outcome result = FALLING;
        for (game_serve(&s->game, (uint64_t)ball); result == FALLING;)
            result = play_frame(s);
        caught += result == CAUGHT;
    }
    return caught;
}

static void on_metrics(void *user_data, const rille_metrics *metrics) {
    session *s = user_data;
    s->trained_frames = fmax(s->trained_frames, rille_metrics_get(metrics, "env_steps"));
}

static void play_while_training(session *s, bool is_watched) {
    int balls = 0, caught = 0;
    game_serve(&s->game, 0);
    fputs(is_watched ? "\033[2J" : "", stdout);
    while (need(s, rille_host_status(s->host, "training")) == RILLE_RUNNING) {
        outcome result = play_frame(s);
        caught += result == CAUGHT;
        if (result != FALLING)
            game_serve(&s->game, (uint64_t)++balls);
        need(s, rille_host_poll(s->host, TRAINING_SECONDS));
        if (is_watched) {
            game_draw(&s->game);
            printf("caught %d of %d, with %.0f frames of training\033[K\n", caught, balls, s->trained_frames);
            nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * (FRAME_SECONDS - TRAINING_SECONDS))}, NULL);
        }
    }
    printf("Played %d balls during %.0f frames of training\n", balls, s->trained_frames);
}

int main(int argc, char **argv) {
    const char *options[MOST_OPTIONS] = {"--env", "paddle", "--total-steps", "300000", "--eval-every", "0"};
    for (int i = 1; i < argc && i + 6 < MOST_OPTIONS; i++)
        options[i + 5] = argv[i];

    session s = {.host = rille_host_create()};
    if (!s.host)
        return 1;
    rille_buffer view = {.data = s.view, .dtype = "f32", .rank = 2, .shape = (int64_t[]){1, VIEW_SIZE}};
    need(&s, rille_host_lend(s.host, "view", &view, NULL, NULL));
    need(&s, rille_host_add_env(s.host, "paddle", &ENVIRONMENT));
    need(&s, rille_host_on_metrics(s.host, on_metrics, &s));
    need(&s, rille_host_eval(s.host, PLAYER));
    need(&s, rille_host_start(s.host, "training", "ppo_control", options));

    int before = caught_in_trial(&s);
    play_while_training(&s, isatty(STDOUT_FILENO));
    printf("Of %d balls it caught %d before, and %d after\n", TRIAL_BALLS, before, caught_in_trial(&s));
    rille_host_destroy(s.host);
    return 0;
}
