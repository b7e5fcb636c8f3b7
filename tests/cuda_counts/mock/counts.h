// What the mock of an H100 counts. It runs no kernel, so a step at a real model's size takes seconds.
#pragma once

struct Counts {
    long launches; // of kernels, products and memsets, outside graphs
    long uploads, downloads, uploaded_bytes;
    long waits;           // for work that the host has not yet seen the end of
    long captures, nodes; // and those of the graph that was launched last
    long heuristics, repeated_heuristics;
    long allocations;
    long peak_bytes;
};
extern Counts counts;

// Into the graph that is being captured, if there is one.
void count_launch();

// Appends the counts so far, and the thread's seconds on the CPU, to the JSON Lines file that RILLE_COUNTS_LOG names.
extern "C" void log_counts(const char *event);
