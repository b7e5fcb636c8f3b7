// Unicode's normalization form C, as the `tokenizers` library applies it.
#pragma once

#include "host/text/span.h"

// Sets `result` to the normalized form of valid UTF-8, in O(n log n) time. False if memory has run out.
bool nfc_normalize(text_buffer *result, text_span text);
