#pragma once

// Reads a line from the terminal, with editing and history. Valid until the next call; NULL at the end of input.
const char *rille_line_read(const char *prompt);
