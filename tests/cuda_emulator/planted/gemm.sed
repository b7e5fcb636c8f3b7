# The large tile writes nothing.
s/multiply_square_bf16<SIZE, A_BY_ROWS, B_BY_ROWS>(p, own_square(p, SIZE));/if (SIZE == 64) &/
