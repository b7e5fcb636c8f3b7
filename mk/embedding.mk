# Programs that embed Rille: the examples in C, and the specs of rille.h.
