/* Columns under construction, laid out as Arrow arrays.
 *
 * A value is written at a row's index, not appended. So a record that proves doubtful halfway needs no undoing:
 * the next record overwrites it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The scanner needs a little-endian machine."
#endif

/* For the functions that run for every value. Left to choose, compilers make the scanner up to a quarter slower. */
#define HOT static inline __attribute__((always_inline))

/* A place in the input. Each reader takes one, and the end that it must not pass. It returns the place after what
 * it has read, or NULL if DuckDB has to decide. Running out of memory is such a doubt too. */
typedef const unsigned char *Cursor;

typedef struct {
    Cursor start;
    size_t size;
} Text;

/* In the order of `_Kind` in formats/scanner.py. */
typedef enum { NOTHING, BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL, DATE, TIMESTAMP, VARCHAR, LIST, STRUCT, KINDS } Kind;

/* The bytes of a value, or of an offset. */
static const size_t WIDTHS[KINDS] = {0, 1, 4, 8, 8, 16, 4, 8, 4, 4, 0};

typedef struct Column Column;

/* What stood before some value of the last object: a comma, a key, a colon and their spaces. */
typedef struct {
    Text text;
    uint64_t head;    /* its first eight bytes */
    Column *member;   /* NULL if the key is not wanted */
    bool may_be_twin; /* it may be a wanted key in another letter case */
} Guess;

struct Column {
    Kind kind;
    Text key;
    int precision, scale; /* of a DECIMAL. A TIMESTAMP's scale turns its epochs into nanoseconds, or is negative */
    bool is_closed;       /* in a STRUCT, whether a key that is not wanted must be null */
    Column *members;      /* a LIST's element, or a STRUCT's fields in the order of `compare_keys` */
    size_t member_count;

    size_t capacity; /* in rows */
    unsigned char *validity, *values;
    size_t text_capacity;
    unsigned char *text; /* a VARCHAR's bytes; in a STRUCT, room to unescape a key */

    Guess *guesses; /* by place in the object */
    size_t guess_count;
    size_t objects; /* how many a STRUCT has begun */
    size_t seen_in; /* the last of its STRUCT's objects that had this key */
};

HOT int32_t *offsets(const Column *column) { return (int32_t *)column->values; }

static bool resize(unsigned char **buffer, size_t size) {
    unsigned char *moved = realloc(*buffer, size);
    if (moved) *buffer = moved;
    return moved;
}

/* Make room for so many rows. */
static bool reserve(Column *column, size_t rows) {
    if (column->values && rows <= column->capacity) return true;
    if (rows > INT32_MAX) return false;
    size_t capacity = rows > 2 * column->capacity ? rows : 2 * column->capacity;
    bool is_new = !column->values;
    if (!resize(&column->validity, capacity / 8 + 1)) return false;
    if (!resize(&column->values, (capacity + 1) * WIDTHS[column->kind] + sizeof(int32_t))) return false;
    if (is_new) offsets(column)[0] = 0;
    for (size_t i = 0; i < column->member_count; i++)
        if (!reserve(&column->members[i], column->kind == STRUCT ? capacity : 0)) return false;
    column->capacity = capacity;
    return true;
}

/* Return room for `size` bytes of text from `offset` on. */
HOT unsigned char *reserve_text(Column *column, size_t offset, size_t size) {
    size_t end = offset + size;
    if (end >= column->text_capacity) {
        if (end > INT32_MAX || !resize(&column->text, 2 * end + 4096)) return NULL;
        column->text_capacity = 2 * end + 4096;
    }
    return column->text + offset;
}

/* Rows are written in order, so the bits above a row's own are free to clear. */
HOT void set_validity(Column *column, size_t row, bool is_valid) {
    unsigned bit = row % 8, earlier = bit ? column->validity[row / 8] & ((1u << bit) - 1) : 0;
    column->validity[row / 8] = (unsigned char)(earlier | (unsigned)is_valid << bit);
}

HOT bool is_valid(const Column *column, size_t row) { return column->validity[row / 8] >> row % 8 & 1; }

HOT void put(Column *column, size_t row, const void *value, size_t width) {
    memcpy(column->values + row * width, value, width);
    set_validity(column, row, true);
}

/* End a VARCHAR of so many bytes, or a LIST of so many elements. */
HOT void put_size(Column *column, size_t row, size_t size) {
    offsets(column)[row + 1] = offsets(column)[row] + (int32_t)size;
    set_validity(column, row, true);
}

static void put_null(Column *column, size_t row) {
    if (column->kind == VARCHAR || column->kind == LIST)
        put_size(column, row, 0);
    else
        memset(column->values + row * WIDTHS[column->kind], 0, WIDTHS[column->kind]);
    for (size_t i = 0; column->kind == STRUCT && i < column->member_count; i++) put_null(&column->members[i], row);
    set_validity(column, row, false);
}

static void free_column(Column *column) {
    for (size_t i = 0; i < column->member_count; i++) free_column(&column->members[i]);
    free(column->members);
    free(column->validity);
    free(column->values);
    free(column->text);
    free(column->guesses);
}
