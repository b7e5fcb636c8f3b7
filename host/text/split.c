#include "host/text/split.h"

#include "ffi/tokenizer.h"

static int fail_with_code(rille_host *host, const char *what, int code) {
    PCRE2_UCHAR cause[256];
    pcre2_get_error_message(code, cause, sizeof cause);
    return host_fail(host, "%s: %s", what, (const char *)cause);
}

// PCRE2 calls this before each item of a metered pattern. Its own match limit would not do: that starts afresh at each
// position, and does not count the bytes that an item scans.
static int pay(pcre2_callout_block *item, void *data) {
    split_walk *walk = data;
    *walk->steps_left -= 1 + llabs((long long)item->current_position - (long long)walk->paid_to);
    walk->paid_to = item->current_position;
    return *walk->steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

int split_compile(rille_host *host, split_pattern *result, text_span source, int kept, bool is_metered) {
    int code;
    PCRE2_SIZE offset;
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | (is_metered ? PCRE2_AUTO_CALLOUT : 0);
    *result = (split_pattern){.kept = kept};
    result->code = pcre2_compile((PCRE2_SPTR)source.data, source.size, options, &code, &offset, NULL);
    if (!result->code)
        return fail_with_code(host, "invalid pattern", code);
    // Where the system allows no JIT, PCRE2 interprets the pattern instead.
    (void)pcre2_jit_compile(result->code, PCRE2_JIT_COMPLETE);
    result->match = pcre2_match_data_create(1, NULL);
    result->context = pcre2_match_context_create(NULL);
    if (!result->match || !result->context) {
        split_free(result);
        return text_no_memory(host);
    }
    pcre2_set_match_limit(result->context, UINT32_MAX);
    return 0;
}

void split_free(split_pattern *pattern) {
    pcre2_match_context_free(pattern->context);
    pcre2_match_data_free(pattern->match);
    pcre2_code_free(pattern->code);
}

// With no match left, reports an empty one at the end of the text.
static int search(rille_host *host, split_walk *walk, split_pattern *pattern) {
    text_span text = walk->text;
    pcre2_set_callout(pattern->context, pay, walk);
    // Checking the UTF-8 again at every search would take quadratic time.
    int code = pcre2_match(pattern->code, (PCRE2_SPTR)text.data, text.size, walk->searched, PCRE2_NO_UTF_CHECK,
                           pattern->match, pattern->context);
    if (code == PCRE2_ERROR_NOMATCH) {
        walk->match_start = walk->match_end = text.size;
        return 0;
    }
    if (code == PCRE2_ERROR_MATCHLIMIT)
        return host_fail(host, "the tokenizer's Split pattern takes more steps on this text than the limit allows");
    if (code < 0)
        return fail_with_code(host, "the tokenizer's Split pattern failed on this text", code);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(pattern->match);
    walk->match_start = bounds[0];
    walk->match_end = walk->searched = bounds[1];
    if (bounds[0] == bounds[1] && walk->searched < text.size)
        text_next(text, &walk->searched);
    return 0;
}

int split_next(rille_host *host, text_span *piece, split_walk *walk, split_pattern *pattern) {
    while (walk->taken < walk->text.size) {
        while (walk->taken == walk->match_end) {
            if (search(host, walk, pattern) < 0)
                return -1;
        }
        bool is_gap = walk->taken < walk->match_start && !(pattern->kept & RILLE_SPLIT_MERGED);
        size_t end = is_gap ? walk->match_start : walk->match_end;
        *piece = text_slice(walk->text, walk->taken, end);
        walk->taken = end;
        if (pattern->kept & (is_gap ? RILLE_SPLIT_GAPS : RILLE_SPLIT_MATCHES))
            return 1;
    }
    return 0;
}
