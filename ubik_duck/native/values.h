/* Numbers, times and text, in those plain spellings that schema/convert.py is certain to read alike. */
#pragma once

#include <stdio.h>

#include "columns.h"

HOT bool is_digit(unsigned char byte) { return (unsigned)(byte - '0') < 10; }

HOT bool is_at(Cursor at, Cursor end, unsigned char byte) { return at < end && *at == byte; }

HOT Cursor read_word(Cursor at, Cursor end, const char *word) {
    size_t size = strlen(word);
    return (size_t)(end - at) >= size && !memcmp(at, word, size) ? at + size : NULL;
}

#define ONES UINT64_C(0x0101010101010101)

/* Return eight bytes as one number, with zeros for those past the end. */
HOT uint64_t word_within(Cursor at, Cursor end) {
    uint64_t word = 0;
    if (__builtin_expect(end - at >= 8, true))
        memcpy(&word, at, 8);
    else
        for (int i = 0; i < end - at; i++) word |= (uint64_t)at[i] << 8 * i;
    return word;
}

/* Return the first byte that is `one`, `other`, a control character or not ASCII, or else `end`. */
HOT Cursor find_special(Cursor at, Cursor end, unsigned char one, unsigned char other) {
    for (;; at += 8) {
        /* A byte's high bit is set if it was, or if a subtraction wraps. Borrows only reach later bytes. */
        uint64_t word = word_within(at, end);
        uint64_t marks = word | (word - ONES * ' ') | ((word ^ ONES * one) - ONES) | ((word ^ ONES * other) - ONES);
        if ((marks &= ONES * 0x80)) return at + __builtin_ctzll(marks) / 8;
    }
}

/* Read one character beyond ASCII. Overlong forms and surrogates are not UTF-8. */
static Cursor read_utf8(Cursor at, Cursor end) {
    static const uint32_t LEAST[] = {0, 0, 0x80, 0x800, 0x10000};
    int size = *at < 0xC0 ? 0 : *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : *at < 0xF8 ? 4 : 0;
    if (!size || end - at < size) return NULL;
    uint32_t code = *at & (0x7F >> size);
    for (int i = 1; i < size; i++) {
        if ((at[i] & 0xC0) != 0x80) return NULL;
        code = code << 6 | (at[i] & 0x3F);
    }
    return code < LEAST[size] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? NULL : at + size;
}

HOT bool put_text(Column *column, size_t row, Text text) {
    unsigned char *room = reserve_text(column, (size_t)offsets(column)[row], text.size);
    if (!room) return false;
    memcpy(room, text.start, text.size);
    put_size(column, row, text.size);
    return true;
}

/* Numbers */

#define EXACT_DIGITS 15 /* so many survive a double, through which DuckDB passes JSON's fractions */
#define MOST_DIGITS 19  /* so many fit in 64 bits */
#define LONGEST_NUMBER 50

typedef struct {
    bool is_negative;
    Cursor first;    /* digit */
    uint64_t digits; /* without the point; meaningless if there are more than MOST_DIGITS */
    size_t whole_digits, decimals;
    bool has_exponent;
    int exponent;
} Number;

/* Read digits onto the end of a number. Taking up to eight at once spares a branch that cannot be predicted. */
HOT Cursor read_digits(Cursor at, Cursor end, uint64_t *digits) {
    static const uint64_t SHIFTS[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    for (int count = 8; count == 8; at += count) {
        uint64_t word = word_within(at, end) ^ ONES * '0', marks = (word | (word + ONES * 0x76)) & ONES * 0x80;
        count = marks ? __builtin_ctzll(marks) / 8 : 8;
        word = word << (32 - 4 * count) << (32 - 4 * count);     /* as eight digits, with leading zeros */
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;   /* as four numbers of two */
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF; /* as two of four */
        *digits = *digits * SHIFTS[count] + (uint32_t)(word * 10000 + (word >> 32));
    }
    return at;
}

/* Read a number as JSON spells it. */
HOT Cursor read_number(Cursor at, Cursor end, Number *number) {
    *number = (Number){.is_negative = is_at(at, end, '-')};
    Cursor first = number->first = at + number->is_negative;
    at = read_digits(first, end, &number->digits);
    number->whole_digits = (size_t)(at - first);
    if (!number->whole_digits || (number->whole_digits > 1 && *first == '0')) return NULL;
    if (is_at(at, end, '.')) {
        at = read_digits(first = at + 1, end, &number->digits);
        if (!(number->decimals = (size_t)(at - first))) return NULL;
    }
    if (at < end && (*at | 0x20) == 'e') {
        bool is_small = is_at(++at, end, '-');
        uint64_t exponent = 0;
        at = read_digits(first = at + (is_small || is_at(at, end, '+')), end, &exponent);
        if (at == first || at - first > 3 || exponent > 250) return NULL;
        number->has_exponent = true;
        number->exponent = is_small ? -(int)exponent : (int)exponent;
    }
    return number->whole_digits + number->decimals > LONGEST_NUMBER ? NULL : at; /* so none overflows a double */
}

HOT bool as_integer(const Number *number, int64_t *value) {
    if (number->decimals || number->has_exponent || number->whole_digits > MOST_DIGITS) return false;
    if (number->digits > INT64_MAX || (number->is_negative && !number->digits)) return false;
    *value = number->is_negative ? -(int64_t)number->digits : (int64_t)number->digits;
    return true;
}

HOT bool as_double(const Number *number, double *value) {
    static const double POWERS[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    int exponent = number->exponent - (int)number->decimals;
    size_t whole = number->whole_digits, count = whole + number->decimals;
    if (number->is_negative && !number->digits) return false;
    if (count <= MOST_DIGITS && number->digits <= 1ull << 53 && abs(exponent) <= 22) {
        /* Both operands are exact, so the one operation rounds rightly. */
        *value = exponent < 0 ? (double)number->digits / POWERS[-exponent] : (double)number->digits * POWERS[exponent];
    } else {
        char text[LONGEST_NUMBER + 16]; /* with no point, which strtod would read by the locale */
        for (size_t i = 0; i < count; i++) text[i] = (char)number->first[i + (i >= whole)];
        snprintf(text + count, sizeof text - count, "e%d", exponent);
        *value = strtod(text, NULL);
    }
    if (number->is_negative) *value = -*value;
    return true;
}

/* The number times 10^scale, if that is whole and has at most `precision` digits. */
HOT bool as_decimal(const Number *number, int precision, int scale, __int128 *value) {
    size_t count = number->whole_digits + number->decimals;
    if (number->has_exponent || count > (number->decimals ? EXACT_DIGITS : MOST_DIGITS)) return false;
    if ((int)number->decimals > scale || (int)number->whole_digits > precision - scale) return false;
    *value = number->is_negative ? -(__int128)number->digits : (__int128)number->digits;
    for (int i = (int)number->decimals; i < scale; i++) *value *= 10;
    return true;
}

/* Microseconds since 1970 within the years 1 to 9999, from a number that has nanoseconds at `scale` decimals. */
HOT bool as_epoch(const Number *number, int scale, int64_t *micros) {
    __int128 nanos;
    if (number->decimals > 6 || !as_decimal(number, 38, scale, &nanos)) return false;
    __int128 floored = (nanos < 0 ? nanos - 999 : nanos) / 1000;
    *micros = (int64_t)floored;
    if (floored > 0 && floored < INT64_C(4200000000000)) return false; /* it may be in a coarser unit */
    return floored >= INT64_C(-62135596800000000) && floored < INT64_C(253402300800000000);
}

/* Times */

/* The number that two digits spell, or one too large for any part of a time. */
HOT int two_digits(Cursor at) { return is_digit(at[0]) && is_digit(at[1]) ? at[0] * 10 + at[1] - '0' * 11 : 100; }

/* Read 2026-01-31, as days since 1970. */
HOT Cursor read_date(Cursor at, Cursor end, int32_t *days) {
    static const int BEFORE[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
    if (end - at < 10 || at[4] != '-' || at[7] != '-') return NULL;
    int century = two_digits(at), within = two_digits(at + 2), month = two_digits(at + 5), day = two_digits(at + 8);
    if (century > 99 || within > 99 || !century || month < 1 || month > 12 || day < 1) return NULL;
    bool is_leap = (within ? within : century) % 4 == 0;
    if (day > BEFORE[month] - BEFORE[month - 1] + (is_leap && month == 2)) return NULL;
    int past = century * 100 + within - 1; /* whole years since the year 1 */
    *days = past * 365 + past / 4 - past / 100 + past / 400 + BEFORE[month - 1] + (is_leap && month > 2) + day - 719163;
    return at + 10;
}

/* Read Z, +01, +0130, +01:30 or nothing, as seconds ahead of UTC. */
HOT Cursor read_offset(Cursor at, Cursor end, int *seconds) {
    *seconds = 0;
    if (is_at(at, end, 'Z')) return at + 1;
    if (end - at < 3 || (*at != '+' && *at != '-')) return at;
    int sign = *at == '-' ? -1 : 1, hours = two_digits(at + 1), minutes = 0;
    at += 3;
    Cursor more = at + is_at(at, end, ':');
    if (end - more >= 2 && is_digit(*more)) minutes = two_digits(more), at = more + 2;
    *seconds = sign * (hours * 60 + minutes) * 60;
    return hours > 15 || minutes > 59 ? NULL : at;
}

/* Read a date, and perhaps a time to the second or finer, as microseconds since 1970 in UTC. */
HOT Cursor read_timestamp(Cursor at, Cursor end, int64_t *micros) {
    static const uint64_t TO_NANOS[] = {0, 100000000, 10000000, 1000000, 100000, 10000, 1000, 100, 10, 1};
    int32_t days;
    if (!(at = read_date(at, end, &days))) return NULL;
    *micros = days * INT64_C(86400000000);
    if (end - at < 9 || (*at != 'T' && *at != ' ')) return at;
    int hour = two_digits(at + 1), minute = two_digits(at + 4), second = two_digits(at + 7), ahead;
    if (at[3] != ':' || at[6] != ':' || hour > 23 || minute > 59 || second > 59) return NULL;
    if (is_at(at += 9, end, '.')) {
        uint64_t fraction = 0;
        Cursor first = at + 1;
        at = read_digits(first, end, &fraction);
        if (at == first || at - first > 9) return NULL;
        *micros += (int64_t)(fraction * TO_NANOS[at - first] / 1000);
    }
    at = read_offset(at, end, &ahead);
    *micros += ((hour * 60 + minute) * 60 + second - ahead) * INT64_C(1000000);
    return at;
}

/* Values, by the column's kind */

HOT Cursor put_number(Column *column, size_t row, Cursor at, Cursor end) {
    Number number;
    int64_t whole;
    double real;
    __int128 scaled;
    Cursor after = read_number(at, end, &number);
    if (!after) return NULL;
    if (column->kind == DOUBLE && as_double(&number, &real))
        put(column, row, &real, sizeof real);
    else if (column->kind == BIGINT && as_integer(&number, &whole))
        put(column, row, &whole, sizeof whole);
    else if (column->kind == INTEGER && as_integer(&number, &whole) && whole == (int32_t)whole)
        put(column, row, &whole, sizeof(int32_t));
    else if (column->kind == TIMESTAMP && as_epoch(&number, column->scale, &whole))
        put(column, row, &whole, sizeof whole);
    else if (column->kind == DECIMAL && as_decimal(&number, column->precision, column->scale, &scaled))
        put(column, row, &scaled, sizeof scaled);
    else if (column->kind == VARCHAR && as_integer(&number, &whole)) /* DuckDB may spell any other number anew */
        return put_text(column, row, (Text){at, (size_t)(after - at)}) ? after : NULL;
    else
        return NULL;
    return after;
}

/* Read a value that JSON writes without quotes: a number, true or false. */
HOT Cursor put_bare(Column *column, size_t row, Cursor at, Cursor end) {
    bool truth = is_at(at, end, 't');
    if (!truth && !is_at(at, end, 'f')) return put_number(column, row, at, end);
    Cursor after = read_word(at, end, truth ? "true" : "false");
    if (after && column->kind == VARCHAR) return put_text(column, row, (Text){at, (size_t)(after - at)}) ? after : NULL;
    if (!after || column->kind != BOOLEAN) return NULL;
    put(column, row, &truth, 1);
    return after;
}

/* Read a value that is not text from within quotes, or from a cell. */
HOT Cursor put_spelled(Column *column, size_t row, Cursor at, Cursor end) {
    int64_t micros;
    int32_t days;
    Cursor after;
    if (column->kind == TIMESTAMP && (after = read_timestamp(at, end, &micros)))
        put(column, row, &micros, sizeof micros);
    else if (column->kind == DATE && (after = read_date(at, end, &days)))
        put(column, row, &days, sizeof days);
    else
        return put_bare(column, row, at, end);
    return after;
}
