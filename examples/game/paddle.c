#include "paddle.h"

#include <math.h>
#include <stdio.h>

enum { COLUMNS = 60, ROWS = 18 };
static const float FALL = 1.0F / 30, PADDLE_SPEED = 0.04F, PADDLE_REACH = 0.08F, TOP_BALL_SPEED = 0.025F;

static float next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (float)(*state >> 40) / (1 << 24);
}

void game_serve(game *g, uint64_t seed) {
    seed *= 0x9E3779B97F4A7C15U; // so that seeds 1, 2, 3 give serves that are not alike
    g->ball_x = next_random(&seed);
    g->ball_y = 1;
    g->ball_speed = (2 * next_random(&seed) - 1) * TOP_BALL_SPEED;
    g->paddle_x = next_random(&seed);
}

outcome game_advance(game *g, int move) {
    g->paddle_x = fminf(1, fmaxf(0, g->paddle_x + (float)(move - STAY) * PADDLE_SPEED));
    if (g->ball_x + g->ball_speed < 0 || g->ball_x + g->ball_speed > 1)
        g->ball_speed = -g->ball_speed;
    g->ball_x += g->ball_speed;
    g->ball_y -= FALL;
    if (g->ball_y > 0)
        return FALLING;
    return fabsf(g->ball_x - g->paddle_x) <= PADDLE_REACH ? CAUGHT : MISSED;
}

void game_view(const game *g, float view[VIEW_SIZE]) {
    view[0] = g->ball_x;
    view[1] = g->ball_y;
    view[2] = g->ball_speed;
    view[3] = g->ball_x - g->paddle_x;
}

void game_draw(const game *g) {
    long ball_row = lroundf(g->ball_y * (ROWS - 1)), ball_column = lroundf(g->ball_x * (COLUMNS - 1));
    fputs("\033[H", stdout);
    for (int row = ROWS - 1; row >= 0; row--) {
        putchar('|');
        for (int column = 0; column < COLUMNS; column++) {
            int is_paddle = row == 0 && fabsf((float)column / (COLUMNS - 1) - g->paddle_x) <= PADDLE_REACH;
            putchar(row == ball_row && column == ball_column ? 'o' : is_paddle ? '=' : ' ');
        }
        puts("|");
    }
}
