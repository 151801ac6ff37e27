/* The compiled module's Python side. _native.pyi describes its functions. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "coupons.h"
#include "csv.h"
#include "json.h"

/* Build a column from (kind, key, precision, scale, is_closed, members). Its key stays in the tuple, which is immutable. */
static bool describe(PyObject *description, Column *column) {
    int kind, is_closed;
    const char *key;
    Py_ssize_t key_size;
    PyObject *members;
    if (!PyArg_Parse(description, "(iy#iipO!)", &kind, &key, &key_size, &column->precision, &column->scale,
                     &is_closed, &PyTuple_Type, &members))
        return false;
    size_t count = (size_t)PyTuple_Size(members);
    if (kind < 0 || kind >= KINDS || (kind != STRUCT && count != (kind == LIST)) || column->precision > 38 ||
        (kind == TIMESTAMP && column->scale > 9)) {
        PyErr_SetString(PyExc_ValueError, "not a column that the scanner can fill");
        return false;
    }
    column->kind = (Kind)kind;
    column->is_closed = is_closed;
    column->key = (Text){(Cursor)key, (size_t)key_size};
    if (!(column->members = calloc(count + 1, sizeof(Column)))) return PyErr_NoMemory();
    column->member_count = count;
    for (size_t i = 0; i < count; i++)
        if (!describe(PyTuple_GetItem(members, (Py_ssize_t)i), &column->members[i])) return false;
    return true;
}

/* Return (rows, validity, values, text, members), with each buffer as its address and size. */
static PyObject *filled(const Column *column, size_t rows) {
    bool has_offsets = column->kind == VARCHAR || column->kind == LIST;
    size_t items = has_offsets ? (size_t)offsets(column)[rows] : rows;
    PyObject *members = PyList_New((Py_ssize_t)column->member_count);
    for (size_t i = 0; members && i < column->member_count; i++) {
        PyObject *member = filled(&column->members[i], items);
        if (!member || PyList_SetItem(members, (Py_ssize_t)i, member)) Py_CLEAR(members);
    }
    return Py_BuildValue("n(Nn)(Nn)(Nn)N", (Py_ssize_t)rows, PyLong_FromVoidPtr(column->validity),
                         (Py_ssize_t)(rows + 7) / 8, PyLong_FromVoidPtr(column->values),
                         (Py_ssize_t)((rows + has_offsets) * WIDTHS[column->kind]), PyLong_FromVoidPtr(column->text),
                         (Py_ssize_t)(column->kind == VARCHAR ? items : 0), members);
}

static void free_table(PyObject *owner) {
    Column *table = PyCapsule_GetPointer(owner, NULL);
    free_column(table);
    free(table);
}

/* Return an empty table with room for so many rows, in a capsule that owns its memory. */
static PyObject *new_table(PyObject *description, size_t rows) {
    Column *table = calloc(1, sizeof(Column));
    PyObject *owner = table ? PyCapsule_New(table, NULL, free_table) : PyErr_NoMemory();
    if (!owner) free(table);
    if (owner && (!describe(description, table) || (!reserve(table, rows) && !PyErr_NoMemory()))) Py_CLEAR(owner);
    return owner;
}

static bool has_places(const Dialect *dialect, const Column *table) {
    size_t count = 0;
    for (size_t i = 0; i < dialect->width; i++)
        if (dialect->places[i] >= 0 && dialect->places[i] != (int64_t)count++) return false;
    return count == table->member_count;
}

static PyObject *scan_records(PyObject *description, Text data, const int64_t *bounds, size_t count, const Dialect *dialect) {
    PyObject *owner = new_table(description, count);
    if (!owner) return NULL;
    Column *table = PyCapsule_GetPointer(owner, NULL);
    PyObject *marks = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)count);
    bool is_sound = marks && table->kind == STRUCT && (!dialect || has_places(dialect, table));
    char *is_certain = marks ? PyBytes_AsString(marks) : NULL;
    size_t rows = 0;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; is_sound && i < count; i++) {
        if (!(is_sound = 0 <= bounds[i] && bounds[i] <= bounds[i + 1] && (size_t)bounds[i + 1] <= data.size)) break;
        Cursor at = data.start + bounds[i], end = data.start + bounds[i + 1];
        is_certain[i] = dialect ? put_csv_record(dialect, table, rows, at, end) : put_json_record(table, rows, at, end);
        rows += (size_t)is_certain[i];
    }
    Py_END_ALLOW_THREADS
    if (marks && !is_sound) PyErr_SetString(PyExc_ValueError, "the records or the places do not fit");
    return Py_BuildValue("NNN", owner, is_sound ? filled(table, rows) : NULL, marks);
}

static PyObject *scan(PyObject *module, PyObject *args) {
    PyObject *description;
    Py_buffer data, bounds;
    Dialect dialect = {0};
    Py_ssize_t places_size = 0, nulls_size = 0;
    if (!PyArg_ParseTuple(args, "O!y*y*|(bbby#y#)", &PyTuple_Type, &description, &data, &bounds, &dialect.delimiter,
                          &dialect.quote, &dialect.escape, &dialect.places, &places_size, &dialect.nulls.start,
                          &nulls_size))
        return NULL;
    dialect.width = (size_t)places_size / sizeof(int64_t);
    dialect.nulls.size = (size_t)nulls_size;
    size_t count = bounds.len < 8 ? 0 : (size_t)bounds.len / sizeof(int64_t) - 1;
    Text text = {data.len ? data.buf : (Cursor) "", (size_t)data.len};
    PyObject *result = scan_records(description, text, bounds.buf, count, dialect.places ? &dialect : NULL);
    PyBuffer_Release(&data);
    PyBuffer_Release(&bounds);
    return result;
}

static PyObject *find(PyObject *module, PyObject *args) {
    Py_buffer data;
    unsigned char byte, *found = NULL;
    size_t size = 0, capacity = 0;
    bool has_room = true;
    if (!PyArg_ParseTuple(args, "y*b", &data, &byte)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    Cursor start = data.buf, at = start;
    for (; data.len && (at = memchr(at, byte, (size_t)(start + data.len - at))); at++, size += sizeof(int64_t)) {
        if (size == capacity && !(has_room = resize(&found, capacity = 2 * capacity + 65536))) break;
        memcpy(found + size, &(int64_t){at - start}, sizeof(int64_t));
    }
    Py_END_ALLOW_THREADS
    PyObject *result = has_room ? PyByteArray_FromStringAndSize((char *)found, (Py_ssize_t)size) : PyErr_NoMemory();
    free(found);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *join(PyObject *module, PyObject *values) {
    Py_ssize_t count = PyList_Size(values), total = 0;
    PyObject *sizes = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(int64_t));
    int64_t *size = sizes ? (int64_t *)PyBytes_AsString(sizes) : NULL;
    for (Py_ssize_t i = 0; sizes && i < count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        total += size[i] = value == Py_None ? 0 : PyBytes_Size(value);
        if (size[i] < 0) Py_CLEAR(sizes);
    }
    PyObject *data = sizes ? PyBytes_FromStringAndSize(NULL, total) : NULL;
    char *room = data ? PyBytes_AsString(data) : NULL;
    for (Py_ssize_t i = 0; data && i < count; room += size[i++])
        if (size[i]) memcpy(room, PyBytes_AsString(PyList_GetItem(values, i)), (size_t)size[i]);
    return Py_BuildValue("NN", data, sizes);
}

static PyObject *coupons(PyObject *module, PyObject *args) {
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "y*", &values)) return NULL;
    PyObject *runs = PyList_New(0);
    for (size_t next = 0, count = (size_t)values.len / sizeof(uint64_t); runs && next < count;) {
        uint32_t found[MOST_COUPONS];
        size_t size = distinct_coupons(values.buf, count, &next, found) * sizeof *found;
        PyObject *run = PyBytes_FromStringAndSize((char *)found, (Py_ssize_t)size);
        if (!run || PyList_Append(runs, run)) Py_CLEAR(runs);
        Py_XDECREF(run);
    }
    PyBuffer_Release(&values);
    return runs;
}

static PyMethodDef FUNCTIONS[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"find", find, METH_VARARGS, NULL},
    {"join", join, METH_O, NULL},
    {"coupons", coupons, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&MODULE); }
