/* A record of CSV as a row. */
#pragma once

#include "values.h"

typedef struct {
    unsigned char delimiter, quote, escape; /* ASCII; a quote of 0 is none */
    const int64_t *places;                  /* for each cell, the index of the table's member, or -1 */
    size_t width;
    Text nulls; /* what stands for NULL outside text, each followed by a line break */
} Dialect;

/* Return the first `one` or `other`, or else `end`. Of the control characters, only those in `allowed` may come before. */
HOT Cursor find_mark(Cursor at, Cursor end, unsigned char one, unsigned char other, const char *allowed) {
    while (at && (at = find_special(at, end, one, other)) < end && *at != one && *at != other)
        at = *at && strchr(allowed, *at) ? at + 1 : read_utf8(at, end);
    return at;
}

/* Read a cell. `text` is without the quotes around it, but those within are still doubled. */
HOT Cursor read_cell(const Dialect *dialect, Cursor at, Cursor end, Text *text, bool *has_quotes) {
    bool is_quoted = dialect->quote && is_at(at, end, dialect->quote);
    text->start = at += is_quoted;
    *has_quotes = false;
    if (!is_quoted) at = find_mark(at, end, dialect->delimiter, dialect->quote, "\t");
    while (is_quoted) {
        at = find_mark(at, end, dialect->quote, dialect->escape, "\t\n");
        if (!at || !is_at(at, end, dialect->quote)) return NULL;
        if (!is_at(at + 1, end, dialect->quote)) break;
        at += 2;
        *has_quotes = true;
    }
    if (!at) return NULL;
    text->size = (size_t)(at - text->start);
    return at + is_quoted;
}

static bool means_null(const Dialect *dialect, Text text) {
    for (Cursor at = dialect->nulls.start, end = at + dialect->nulls.size, stop; at < end; at = stop + 1) {
        if (!(stop = memchr(at, '\n', (size_t)(end - at)))) break;
        if ((size_t)(stop - at) == text.size && !memcmp(at, text.start, text.size)) return true;
    }
    return false;
}

static bool put_undoubled(Column *column, size_t row, Text text, unsigned char quote) {
    unsigned char *room = reserve_text(column, (size_t)offsets(column)[row], text.size);
    size_t size = 0;
    if (!room) return false;
    for (size_t i = 0; i < text.size; i += 1 + (text.start[i] == quote)) room[size++] = text.start[i];
    put_size(column, row, size);
    return true;
}

HOT bool put_cell(const Dialect *dialect, Column *column, size_t row, Text text, bool has_quotes) {
    Cursor end = text.start + text.size;
    if (text.size && column->kind == VARCHAR)
        return has_quotes ? put_undoubled(column, row, text, dialect->quote) : put_text(column, row, text);
    if (text.size && put_spelled(column, row, text.start, end) == end) return true;
    put_null(column, row);
    return !text.size || means_null(dialect, text);
}

/* Return whether the record is certain. Only then is it a row of `table`, each of whose members has one place. */
HOT bool put_csv_record(const Dialect *dialect, Column *table, size_t row, Cursor at, Cursor end) {
    if (at < end && end[-1] == '\n') end -= 1 + (end - at > 1 && end[-2] == '\r');
    if (read_word(at, end, "\xEF\xBB\xBF")) return false; /* a byte order mark */
    Cursor filled = at;
    while (filled < end && (*filled <= ' ' || *filled == dialect->delimiter)) filled++;
    if (filled == end) return false; /* an empty row is no row */
    for (size_t i = 0; i < dialect->width; i++) {
        Text text;
        bool has_quotes;
        if (i && (at == end || *at++ != dialect->delimiter)) return false;
        if (!(at = read_cell(dialect, at, end, &text, &has_quotes))) return false;
        int64_t place = dialect->places[i];
        if (place >= 0 && !put_cell(dialect, &table->members[place], row, text, has_quotes)) return false;
    }
    set_validity(table, row, true);
    return at == end;
}
