// Asking every rank what it is doing, by messages that are outside the order of any collective.
#pragma once

#include "host/comm/mpi/transfer.h"

typedef struct {
    rille_mpi_state *answers; // one for each rank that may ask, since a send keeps its buffer for a while
    int64_t deadline;         // of this rank's own roll call
} mpi_roll;

// The rank whose question has come, or -1.
int roll_take_question(const mpi_group *staff);
void roll_answer(mpi_roll *roll, const mpi_group *staff, int asker, const rille_mpi_state *state);
// As transfer_advance, for a ROLL_CALL. A rank asks itself too.
int roll_advance(mpi_roll *roll, mpi_transfer *transfer, bool *has_moved);
