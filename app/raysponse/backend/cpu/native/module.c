// The Python module. _kernels.pyi describes it.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#include "draw.h"
#include "model.h"
#include "packing.h"

#define CAPSULE "raysponse.backend.cpu._kernels.model"

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (const struct instruction_set *const *each = usable_instruction_sets(); list && *each; each++) {
        const struct instruction_set *set = *each;
        PyObject *multiplies_bytes = set->multiplies_bytes ? Py_True : Py_False;
        PyObject *entry = Py_BuildValue("siiO", set->name, set->side, set->tile_rows, multiplies_bytes);
        if (!entry || PyList_Append(list, entry)) Py_CLEAR(list);
        Py_XDECREF(entry);
    }
    return list;
}

static int to_instruction_set(PyObject *name, const struct instruction_set **result) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) return false;
    for (const struct instruction_set *const *set = usable_instruction_sets(); (*result = *set); set++)
        if (!strcmp(text, (*set)->name)) return true;
    PyErr_Format(PyExc_ValueError, "This processor doesn't run %s.", text);
    return false;
}

static int to_address(PyObject *number, void **address) {
    *address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int to_model(PyObject *capsule, struct model **model) {
    *model = PyCapsule_GetPointer(capsule, CAPSULE);
    return *model != NULL;
}

static void destroy(PyObject *capsule) { model_free(PyCapsule_GetPointer(capsule, CAPSULE)); }

static PyObject *create(PyObject *module, PyObject *arguments) {
    const struct instruction_set *instructions;
    const struct sizes *sizes;
    int threads;
    if (!PyArg_ParseTuple(arguments, "O&O&i", to_instruction_set, &instructions, to_address, &sizes, &threads))
        return NULL;
    if (threads < 1 || sizes->rows < 1)
        return PyErr_Format(PyExc_ValueError, "threads and step_tokens must be at least 1.");
    struct model *model = model_create(instructions, sizes, threads);
    if (!model) return PyErr_Format(PyExc_MemoryError, "The system refused the KV cache or the threads.");
    PyObject *capsule = PyCapsule_New(model, CAPSULE, destroy);
    if (!capsule) model_free(model);
    return capsule;
}

static PyObject *cache_addresses(PyObject *module, PyObject *capsule) {
    struct model *model;
    if (!to_model(capsule, &model)) return NULL;
    return Py_BuildValue("NN", PyLong_FromVoidPtr(model->cache), PyLong_FromVoidPtr(model->states));
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    struct model *model;
    const struct program *program;
    Py_buffer spans, tokens, blocks;
    struct step step = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&y*y*y*O&|O&i", to_model, &model, to_address, &program, &spans, &tokens,
                          &blocks, to_address, &step.logits, to_address, &step.embeddings, &step.embedding_count))
        return NULL;
    step.spans = spans.buf;
    step.span_count = spans.len / sizeof(struct span);
    step.tokens = tokens.buf;
    step.token_count = tokens.len / sizeof(int32_t);
    step.blocks = blocks.buf;
    step.block_count = blocks.len / sizeof(int32_t);
    const char *problem;
    Py_BEGIN_ALLOW_THREADS
    problem = model_run(model, program, &step);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&spans);
    PyBuffer_Release(&tokens);
    PyBuffer_Release(&blocks);
    return problem ? PyErr_Format(PyExc_ValueError, "%s", problem) : Py_NewRef(Py_None);
}

static PyObject *draw(PyObject *module, PyObject *arguments) {
    const float *logits;
    int count;
    long long key;
    struct sampling sampling;
    if (!PyArg_ParseTuple(arguments, "O&iifffL", to_address, &logits, &count, &sampling.top_k, &sampling.top_p,
                          &sampling.min_p, &sampling.temperature, &key))
        return NULL;
    if (sampling.top_k < 1 || sampling.top_k > MAX_TOP_K)
        return PyErr_Format(PyExc_ValueError, "top_k is out of range.");
    sampling.key = key;
    return PyLong_FromLong(draw_token(logits, count, &sampling));
}

static PyObject *pack(PyObject *module, PyObject *arguments) {
    int format;
    struct chunk chunk = {0};
    if (!PyArg_ParseTuple(arguments, "iO&iiiO&|O&O&", &format, to_address, &chunk.weights, &chunk.outputs,
                          &chunk.inputs, &chunk.side, to_address, &chunk.planes, to_address, &chunk.scales, to_address,
                          &chunk.fine))
        return NULL;
    if (format != BFLOAT16 && format != INT16 && format != CODES4)
        return PyErr_Format(PyExc_ValueError, "This format is packed in torch.");
    Py_BEGIN_ALLOW_THREADS
    (format == BFLOAT16 ? pack_bfloat16 : format == INT16 ? pack_int16 : pack_4_bits)(&chunk);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef FUNCTIONS[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS},
    {"create", create, METH_VARARGS},
    {"cache_addresses", cache_addresses, METH_O},
    {"run", run, METH_VARARGS},
    {"draw", draw, METH_VARARGS},
    {"pack", pack, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&MODULE); }
