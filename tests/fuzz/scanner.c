/* A libFuzzer target for all of the compiled module that reads users' bytes: `make fuzz`.
 *
 * An input's first byte chooses the format. The rest is records, with 0xFF between them, as that is never UTF-8.
 * Each record is copied to a block of just its size, so that AddressSanitizer sees a read past either end.
 */
#include <assert.h>

#include "coupons.h"
#include "csv.h"
#include "json.h"

#define MOST_RECORDS 64

/* A column of each kind, under the keys a, b, c and so on. A list's element is such a struct again. */
static Column every_kind(int depth) {
    static const unsigned char KEYS[] = "abcdefghijk";
    size_t count = depth ? KINDS : LIST;
    Column table = {.kind = STRUCT, .members = calloc(count, sizeof(Column)), .member_count = count};
    for (size_t i = 0; i < count; i++) {
        Column *member = &table.members[i];
        *member = i == STRUCT ? every_kind(depth - 1) : (Column){.kind = (Kind)i, .precision = 38, .scale = 3 * (depth + 1)};
        member->is_closed = depth == 1;
        member->key = (Text){KEYS + i, 1};
        if (i == LIST) {
            member->members = calloc(member->member_count = 1, sizeof(Column));
            *member->members = depth > 1 ? every_kind(depth - 1) : (Column){.kind = VARCHAR};
        }
    }
    return table;
}

/* What Arrow and DuckDB take on trust: offsets rise and stay in their buffers, and each text is UTF-8. */
static void check(const Column *column, size_t rows) {
    bool has_offsets = column->kind == VARCHAR || column->kind == LIST;
    assert(rows <= column->capacity);
    for (size_t row = 0; has_offsets && row < rows; row++) {
        int32_t start = offsets(column)[row], stop = offsets(column)[row + 1];
        assert(0 <= start && start <= stop && (is_valid(column, row) || start == stop));
        if (column->kind == LIST || start == stop) continue;
        for (Cursor at = column->text + start, end = column->text + stop; at < end;) {
            at = *at < 0x80 ? at + 1 : read_utf8(at, end);
            assert(at);
        }
    }
    for (size_t i = 0; i < column->member_count; i++)
        check(&column->members[i], has_offsets ? (size_t)offsets(column)[rows] : rows);
}

int LLVMFuzzerTestOneInput(const unsigned char *data, size_t size) {
    static const int64_t PLACES[] = {-1, 0, 1, 2, 3, 4, 5, 6, 7, 8};
    if (!size--) return 0;
    unsigned char choice = *data++, *records[MOST_RECORDS];
    Dialect dialect = {",;\t-"[choice >> 1 & 3], choice & 8 ? 0 : '"', choice & 16 ? '\\' : '"', PLACES, 10, {(Cursor) "\nNA\n", 4}};
    Column table = every_kind(choice & 1 ? 0 : 2);
    size_t count = 0, rows = 0;
    assert(reserve(&table, MOST_RECORDS));
    for (Cursor at = data, end = data + size, stop; at < end && count < MOST_RECORDS; at = stop + 1) {
        if (!(stop = memchr(at, 0xFF, (size_t)(end - at)))) stop = end;
        size_t length = (size_t)(stop - at);
        Cursor record = records[count++] = memcpy(malloc(length), at, length);
        rows += choice & 1 ? put_csv_record(&dialect, &table, rows, record, record + length)
                           : put_json_record(&table, rows, record, record + length);
    }
    check(&table, rows);
    while (count) free(records[--count]);
    free_column(&table);

    uint32_t coupons[MOST_COUPONS];
    for (size_t next = 0; next < size / 8;) assert(distinct_coupons(data, size / 8, &next, coupons));
    return 0;
}
