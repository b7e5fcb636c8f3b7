// The game, which knows nothing of Rille: a ball falls and bounces off the walls, and a paddle must be under it.
#pragma once

#include <stdint.h>

enum { LEFT, STAY, RIGHT, MOVES };
enum { VIEW_SIZE = 4 };
typedef enum { FALLING, CAUGHT, MISSED } outcome;

// The field is a unit square, with the paddle at height 0.
typedef struct {
    float ball_x, ball_y, ball_speed, paddle_x;
} game;

void game_serve(game *g, uint64_t seed);
outcome game_advance(game *g, int move);
// What a player sees.
void game_view(const game *g, float view[VIEW_SIZE]);
void game_draw(const game *g);
