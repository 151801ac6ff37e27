/* A JSON object as a row. What is not wanted is skipped, but must be strict JSON too. */
#pragma once

#include "values.h"

#define MOST_DEPTH 64
#define UNWANTED_GUESSES 256 /* an object's keys are guessed up to so many more than are wanted */

HOT Cursor skip_space(Cursor at, Cursor end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* Strings */

/* Read \u and four hex digits. */
static Cursor read_code_unit(Cursor at, Cursor end, uint32_t *unit) {
    if (!(at = read_word(at, end, "\\u")) || end - at < 4) return NULL;
    *unit = 0;
    for (int i = 0; i < 4; i++) {
        unsigned letter = (at[i] | 0x20u) - 'a';
        if (!is_digit(at[i]) && letter > 5) return NULL;
        *unit = *unit << 4 | (is_digit(at[i]) ? at[i] - (unsigned)'0' : letter + 10);
    }
    return at + 4;
}

static Cursor read_escape(Cursor at, Cursor end, uint32_t *code) {
    static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    const char *letter = end - at < 2 ? NULL : memchr(LETTERS, at[1], sizeof LETTERS - 1);
    if (letter) {
        *code = (uint32_t)MEANINGS[letter - LETTERS];
        return at + 2;
    }
    uint32_t low;
    if (!(at = read_code_unit(at, end, code)) || !*code) return NULL;
    if (*code < 0xD800 || *code >= 0xE000) return at;
    if (*code >= 0xDC00 || !(at = read_code_unit(at, end, &low)) || low < 0xDC00 || low >= 0xE000) return NULL;
    *code = 0x10000 + ((*code & 0x3FF) << 10 | (low & 0x3FF));
    return at;
}

/* Read a string from its opening quote. `text` is what stands between the quotes. */
HOT Cursor read_string(Cursor at, Cursor end, Text *text, bool *has_escapes) {
    text->start = ++at;
    *has_escapes = false;
    while (at && (at = find_special(at, end, '"', '\\')) < end) {
        if (*at == '"') {
            text->size = (size_t)(at - text->start);
            return at + 1;
        }
        uint32_t code;
        *has_escapes |= *at == '\\';
        at = *at == '\\' ? read_escape(at, end, &code) : read_utf8(at, end);
    }
    return NULL;
}

/* Write what `read_string` has checked as UTF-8, which is never longer, and return its size. */
static size_t unescape(Text text, unsigned char *room) {
    static const unsigned char LEADS[] = {0, 0xC0, 0xE0, 0xF0};
    unsigned char *out = room;
    for (Cursor at = text.start, end = at + text.size; at < end;) {
        if (*at != '\\') {
            *out++ = *at++;
            continue;
        }
        uint32_t code = 0;
        at = read_escape(at, end, &code);
        int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        *out++ = (unsigned char)(LEADS[more] | code >> 6 * more);
        while (more--) *out++ = 0x80 | (code >> 6 * more & 0x3F);
    }
    return (size_t)(out - room);
}

HOT Cursor put_string(Column *column, size_t row, Cursor at, Cursor end) {
    if (column->kind != VARCHAR) {
        at = put_spelled(column, row, at + 1, end);
        return at && is_at(at, end, '"') ? at + 1 : NULL;
    }
    Text text;
    bool has_escapes;
    if (!(at = read_string(at, end, &text, &has_escapes))) return NULL;
    if (!has_escapes) return put_text(column, row, text) ? at : NULL;
    unsigned char *room = reserve_text(column, (size_t)offsets(column)[row], text.size);
    if (!room) return NULL;
    put_size(column, row, unescape(text, room));
    return at;
}

/* Containers */

/* Read up to the next item of an array or object. Every item but the first follows a comma. */
HOT Cursor read_separator(Cursor at, Cursor end, bool is_first) {
    if (is_first) return at;
    return is_at(at, end, ',') ? skip_space(at + 1, end) : NULL;
}

/* Read a key and its colon, up to the value. */
HOT Cursor read_key(Cursor at, Cursor end, Text *key, bool *has_escapes) {
    if (!is_at(at, end, '"') || !(at = read_string(at, end, key, has_escapes))) return NULL;
    at = skip_space(at, end);
    return is_at(at, end, ':') ? skip_space(at + 1, end) : NULL;
}

static Cursor skip_container(Cursor at, Cursor end, int depth);

HOT Cursor skip_value(Cursor at, Cursor end, int depth) {
    Text text;
    Number number;
    bool has_escapes;
    if (at == end) return NULL;
    if (*at == '"') return read_string(at, end, &text, &has_escapes);
    if (*at <= '9') return read_number(at, end, &number);
    if (*at == '{' || *at == '[') return skip_container(at, end, depth + 1);
    return read_word(at, end, *at == 'n' ? "null" : *at == 't' ? "true" : "false");
}

static Cursor skip_container(Cursor at, Cursor end, int depth) {
    Text key;
    bool has_escapes, is_object = *at++ == '{';
    if (depth > MOST_DEPTH) return NULL;
    for (bool is_first = true; !is_at(at = skip_space(at, end), end, is_object ? '}' : ']'); is_first = false) {
        if (!(at = read_separator(at, end, is_first))) return NULL;
        if (is_object && !(at = read_key(at, end, &key, &has_escapes))) return NULL;
        if (!(at = skip_value(at, end, depth))) return NULL;
    }
    return at + 1;
}

static Cursor put_object(Column *column, size_t row, Cursor at, Cursor end, int depth);
static Cursor put_array(Column *column, size_t row, Cursor at, Cursor end, int depth);

HOT Cursor put_value(Column *column, size_t row, Cursor at, Cursor end, int depth) {
    if (at == end) return NULL;
    if (*at == '"') return put_string(column, row, at, end);
    if (*at == '{') return column->kind == STRUCT ? put_object(column, row, at, end, depth + 1) : NULL;
    if (*at == '[') return column->kind == LIST ? put_array(column, row, at, end, depth + 1) : NULL;
    if (*at != 'n') return put_bare(column, row, at, end);
    put_null(column, row);
    return read_word(at, end, "null");
}

static Cursor put_array(Column *column, size_t row, Cursor at, Cursor end, int depth) {
    size_t first = (size_t)offsets(column)[row], count = 0;
    if (depth > MOST_DEPTH) return NULL;
    for (at++; !is_at(at = skip_space(at, end), end, ']'); count++) {
        if (!(at = read_separator(at, end, !count)) || !reserve(column->members, first + count + 1)) return NULL;
        if (!(at = put_value(column->members, first + count, at, end, depth))) return NULL;
    }
    put_size(column, row, count);
    return at + 1;
}

/* Keys */

HOT int lower(unsigned char byte) { return byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte; }

/* For bsearch: by size, and then with ASCII letters in lower case. */
static int compare_keys(const void *sought, const void *member) {
    const Text *one = sought, *other = &((const Column *)member)->key;
    if (one->size != other->size) return one->size < other->size ? -1 : 1;
    for (size_t i = 0; i < one->size; i++)
        if (lower(one->start[i]) != lower(other->start[i])) return lower(one->start[i]) - lower(other->start[i]);
    return 0;
}

/* Read up to a member's value, and find out whose it is. */
static Cursor look_up(Column *object, bool is_first, Cursor start, Cursor end, Guess *found) {
    Text key;
    bool has_escapes;
    Cursor at = read_separator(skip_space(start, end), end, is_first);
    if (!at || !(at = read_key(at, end, &key, &has_escapes))) return NULL;
    if (has_escapes) {
        unsigned char *room = reserve_text(object, 0, key.size);
        if (!room) return NULL;
        key = (Text){room, unescape(key, room)};
    }
    Column *alike = bsearch(&key, object->members, object->member_count, sizeof(Column), compare_keys);
    bool is_wanted = alike && !memcmp(key.start, alike->key.start, key.size), may_be_twin = alike;
    for (size_t i = 0; i < key.size; i++) may_be_twin |= key.start[i] >= 0x80;
    *found = (Guess){{start, (size_t)(at - start)}, word_within(start, at), is_wanted ? alike : NULL, may_be_twin && !is_wanted};
    return at;
}

/* Most guesses are one or two words long, for which a call of memcmp would cost more than the comparing. */
HOT bool is_right(const Guess *guess, Cursor at, Cursor end) {
    Text text = guess->text;
    if (!text.size || (size_t)(end - at) < text.size) return false;
    if (text.size < 8) return !((word_within(at, end) ^ guess->head) << (64 - 8 * text.size));
    for (size_t i = 0; i < text.size - 8; i += 8)
        if (memcmp(at + i, text.start + i, 8)) return false;
    return !memcmp(at + text.size - 8, text.start + text.size - 8, 8);
}

/* An object's keys nearly always come as in the one before, which one comparison for each confirms. */
static Cursor put_object(Column *column, size_t row, Cursor at, Cursor end, int depth) {
    size_t object = ++column->objects, present = 0;
    bool may_have_twin = false;
    if (depth > MOST_DEPTH) return NULL;
    if (!column->guesses) {
        if (!(column->guesses = calloc(column->member_count + UNWANTED_GUESSES, sizeof(Guess)))) return NULL;
        column->guess_count = column->member_count + UNWANTED_GUESSES;
    }
    at++;
    for (size_t place = 0;; place++) {
        Guess *guess = &column->guesses[place < column->guess_count ? place : column->guess_count - 1];
        if (is_right(guess, at, end))
            at = skip_space(at + guess->text.size, end);
        else if (is_at(skip_space(at, end), end, '}'))
            break;
        else if (!(at = look_up(column, !place, at, end, guess)))
            return NULL;
        may_have_twin |= guess->may_be_twin;
        Column *member = guess->member;
        if (member ? member->seen_in == object : column->is_closed && !is_at(at, end, 'n')) return NULL;
        if (member) member->seen_in = object, present++;
        if (!(at = member ? put_value(member, row, at, end, depth) : skip_value(at, end, depth))) return NULL;
    }
    for (size_t i = 0; (may_have_twin || present < column->member_count) && i < column->member_count; i++) {
        if (column->members[i].seen_in != object) put_null(&column->members[i], row);
        if (may_have_twin && !is_valid(&column->members[i], row)) return NULL; /* DuckDB may find it under the twin */
    }
    set_validity(column, row, true);
    return skip_space(at, end) + 1;
}

/* Return whether the record is certain. Only then is it a row of `table`, which is a STRUCT. */
HOT bool put_json_record(Column *table, size_t row, Cursor at, Cursor end) {
    at = skip_space(at, end);
    if (!is_at(at, end, '{') || !(at = put_object(table, row, at, end, 0))) return false;
    return skip_space(at, end) == end;
}
