#include "host/text/bpe.h"

// A word is a linked list of symbols. A merge keeps the left one and unlinks the right.
typedef struct {
    int32_t id;
    int32_t previous, next; // -1 at the ends
    int32_t rank;           // of the merge with the next symbol; -1 if there is none
} symbol;

// A min-heap of rank << 32 | position, so that of equal merges the leftmost comes first.
typedef struct {
    uint64_t *items;
    size_t count;
} merge_queue;

static void push(merge_queue *queue, uint64_t item) {
    size_t i = queue->count++;
    for (; i > 0 && item < queue->items[(i - 1) / 2]; i = (i - 1) / 2)
        queue->items[i] = queue->items[(i - 1) / 2];
    queue->items[i] = item;
}

static uint64_t pop(merge_queue *queue) {
    uint64_t least = queue->items[0];
    uint64_t last = queue->items[--queue->count];
    size_t i = 0;
    for (size_t child = 1; child < queue->count; child = 2 * i + 1) {
        child += child + 1 < queue->count && queue->items[child + 1] < queue->items[child];
        if (last <= queue->items[child])
            break;
        queue->items[i] = queue->items[child];
        i = child;
    }
    queue->items[i] = last;
    return least;
}

static void offer_merge(merge_queue *queue, const bpe_model *model, symbol *symbols, int32_t position) {
    symbol *left = &symbols[position];
    left->rank = left->next < 0 ? -1 : pair_map_get(&model->ranks, left->id, symbols[left->next].id);
    if (left->rank >= 0)
        push(queue, (uint64_t)left->rank << 32 | (uint32_t)position);
}

static void merge_all(merge_queue *queue, const bpe_model *model, symbol *symbols, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        offer_merge(queue, model, symbols, i);
    while (queue->count > 0) {
        uint64_t item = pop(queue);
        int32_t position = (int32_t)(item & UINT32_MAX);
        symbol *left = &symbols[position];
        // One of the pair has since merged with its other neighbour.
        if (left->rank != (int32_t)(item >> 32))
            continue;
        symbol *right = &symbols[left->next];
        left->id = model->merged_ids[left->rank];
        left->next = right->next;
        right->rank = -1;
        if (left->next >= 0)
            symbols[left->next].previous = position;
        if (left->previous >= 0)
            offer_merge(queue, model, symbols, left->previous);
        offer_merge(queue, model, symbols, position);
    }
}

// -1 unless the model itself has a token of this name.
static int32_t find_own(const bpe_model *model, text_span name) {
    int32_t id = vocabulary_find(&model->vocab, name);
    return id < model->size ? id : -1;
}

static bool has_all_bytes(const bpe_model *model, text_span character) {
    for (size_t i = 0; i < character.size; i++) {
        if (model->byte_ids[(uint8_t)character.data[i]] < 0)
            return false;
    }
    return true;
}

// Returns the new count. An id of -1 is left out.
static int32_t link_symbol(symbol *symbols, int32_t count, int32_t id) {
    if (id < 0)
        return count;
    symbols[count] = (symbol){.id = id, .previous = count - 1, .next = count + 1};
    return count + 1;
}

// Makes a symbol of each byte or character, and returns how many there are: at most one for each byte.
static int32_t link_symbols(symbol *symbols, const bpe_model *model, text_span word) {
    bool is_byte_level = model->options & RILLE_BPE_BYTE_LEVEL;
    int32_t count = 0;
    int32_t unknown = -1; // waits for the next known character, so as in `tokenizers` fallback bytes overtake it
    for (size_t offset = 0; offset < word.size;) {
        size_t start = offset;
        if (is_byte_level)
            offset++;
        else
            text_next(word, &offset);
        text_span unit = text_slice(word, start, offset);
        int32_t id = is_byte_level ? model->byte_ids[(uint8_t)unit.data[0]] : find_own(model, unit);
        if (id >= 0) {
            count = link_symbol(symbols, count, unknown);
            count = link_symbol(symbols, count, id);
            unknown = -1;
        } else if (has_all_bytes(model, unit)) {
            for (size_t i = 0; i < unit.size; i++)
                count = link_symbol(symbols, count, model->byte_ids[(uint8_t)unit.data[i]]);
        } else {
            if (!(model->options & RILLE_BPE_FUSE_UNK))
                count = link_symbol(symbols, count, unknown);
            unknown = model->unknown_id;
        }
    }
    count = link_symbol(symbols, count, unknown);
    if (count > 0)
        symbols[count - 1].next = -1;
    return count;
}

bool bpe_encode(text_buffer *ids, const bpe_model *model, text_span word, text_buffer *scratch) {
    if (model->options & RILLE_BPE_IGNORE_MERGES) {
        bool is_byte_level = model->options & RILLE_BPE_BYTE_LEVEL;
        if (is_byte_level && !vocabulary_spell(scratch, word))
            return false;
        int32_t id = find_own(model, is_byte_level ? text_view(scratch) : word);
        if (id >= 0)
            return text_append(ids, &id, sizeof id);
    }

    // The queue starts with fewer than n items, and each of the fewer than n merges takes one and adds at most two.
    scratch->size = 0;
    symbol *symbols = text_reserve(scratch, word.size * (sizeof(symbol) + 2 * sizeof(uint64_t)));
    if (!symbols)
        return false;
    merge_queue queue = {.items = (uint64_t *)(symbols + word.size)};
    int32_t count = link_symbols(symbols, model, word);
    merge_all(&queue, model, symbols, count);
    for (int32_t i = 0; count > 0 && i >= 0; i = symbols[i].next) {
        if (!text_append(ids, &symbols[i].id, sizeof symbols[i].id))
            return false;
    }
    return true;
}
