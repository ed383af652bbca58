"""The fixed parts of the program. It has only those functions that it calls."""

import re

INCLUDES = """\
#include <ggml.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>
"""

# Each comes after those that it calls.
_FUNCTIONS = {
    "set_raw": """\
// Repeats the list until the tensor is full.
template <typename T> static void set_raw(ggml_tensor * t, const std::vector<T> & list) {
    std::vector<T> all(ggml_nbytes(t) / sizeof(T));
    for (size_t i = 0; i < all.size(); i++) all[i] = list[i % list.size()];
    ggml_backend_tensor_set(t, all.data(), 0, ggml_nbytes(t));
}
""",
    "set_numbers": """\
// The same for numbers, which are multiplied by a factor and converted to the tensor's type.
static void set_numbers(ggml_tensor * t, const std::vector<float> & list, float factor) {
    std::vector<float> all(ggml_nelements(t));
    for (size_t i = 0; i < all.size(); i++) all[i] = list[i % list.size()] * factor;
    std::vector<uint8_t> bytes(ggml_nbytes(t));
    ggml_quantize_chunk(t->type, all.data(), bytes.data(), 0, ggml_nrows(t), t->ne[0], nullptr);
    set_raw(t, bytes);
}
""",
    "get_raw": """\
template <typename T> static std::vector<T> get_raw(const ggml_tensor * t) {
    std::vector<T> all(ggml_nbytes(t) / sizeof(T));
    ggml_backend_tensor_get(t, all.data(), 0, ggml_nbytes(t));
    return all;
}
""",
    "get_numbers": """\
static std::vector<float> get_numbers(const ggml_tensor * t) {
    std::vector<float> all(ggml_nelements(t));
    ggml_get_type_traits(t->type)->to_float(get_raw<uint8_t>(t).data(), all.data(), all.size());
    return all;
}
""",
    "sorted_rows": """\
// ggml leaves the order within a row open.
static std::vector<int32_t> sorted_rows(std::vector<int32_t> all, int length) {
    for (auto row = all.begin(); row != all.end(); row += length) std::sort(row, row + length);
    return all;
}
""",
    "in_place": """\
// Makes a node write over one of its sources, as ggml's allocator may.
static void in_place(ggml_tensor * node, ggml_tensor * source) {
    node->view_src  = source->view_src ? source->view_src : source;
    node->view_offs = source->view_offs;
    std::copy(source->nb, source->nb + GGML_MAX_DIMS, node->nb);
}
""",
    "padded": """\
// Releases before December 2025 want a mask to have a round number of rows.
static ggml_tensor * padded([[maybe_unused]] ggml_context * ctx, ggml_tensor * mask) {
#ifdef GGML_KQ_MASK_PAD
    const int more = GGML_PAD(mask->ne[1], GGML_KQ_MASK_PAD) - mask->ne[1];
    mask = ggml_pad(ctx, ggml_cast(ctx, mask, GGML_TYPE_F32), 0, more, 0, 0);
    mask = ggml_cast(ctx, mask, GGML_TYPE_F16);
#endif
    return mask;
}
""",
    "repack": """\
// Puts a weight where llama.cpp would, if this ggml has a layout and kernels of its own for it.
static void repack(ggml_backend_t backend, ggml_tensor * weight, const ggml_tensor * user,
                   const char * name) {
    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    auto get = (ggml_backend_dev_get_extra_bufts_t) ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t * type = get ? get(device) : nullptr; type && *type; type++) {
        if (std::strcmp(ggml_backend_buft_name(*type), name) != 0) continue;
        const size_t size = ggml_backend_buft_get_alloc_size(*type, weight);
        ggml_backend_buffer_t buffer = weight->buffer = ggml_backend_buft_alloc_buffer(*type, size);
        const bool fits = ggml_backend_dev_supports_op(device, user);
        weight->buffer = nullptr;
        if (fits) {
            ggml_backend_tensor_alloc(buffer, weight, ggml_backend_buffer_get_base(buffer));
            return;
        }
        ggml_backend_buffer_free(buffer);
    }
}
""",
    "is_right": """\
template <typename T>
static bool is_right(const char * name, const std::vector<T> & got,
                     const std::vector<Element> & expected) {
    for (const Element & e : expected) {
        const double value = got[e.index];
        if (value == e.value || std::fabs(value - e.value) <= e.tolerance) continue;
        std::snprintf(complaint, sizeof complaint, "%s[%zu] is %.9g, but should be %.9g +- %.2g",
                      name, e.index, value, e.value, e.tolerance);
        return false;
    }
    return true;
}
""",
    "is_unscaled": """\
// Rounding errors average out over the elements, and a wrong factor does not.
template <typename T>
static bool is_unscaled(const char * name, const std::vector<T> & got,
                        const std::vector<Element> & expected, double allowed) {
    double overlap = 0, energy = 0;
    for (const Element & e : expected) {
        overlap += got[e.index] * e.value / (e.tolerance * e.tolerance);
        energy  += e.value * e.value / (e.tolerance * e.tolerance);
    }
    std::snprintf(complaint, sizeof complaint, "%s is %.6f times what it should be", name,
                  overlap / energy);
    return std::fabs(overlap / energy - 1) <= allowed;
}
""",
    "is_unchanged": """\
static bool is_unchanged(const ggml_tensor * input, const std::vector<uint8_t> & before) {
    if (get_raw<uint8_t>(input) == before) return true;
    std::snprintf(complaint, sizeof complaint, "the input %s was overwritten", input->name);
    return false;
}
""",
    "start": """\
static void die(int number) {
    std::fprintf(stderr, "FAIL: ggml was stopped by signal %d\\n", number);
    std::_Exit(1);
}

static ggml_backend_t start(const char * device, int threads) {
    ggml_backend_load_all();
    ggml_backend_t backend = ggml_backend_init_by_name(device, nullptr);
    if (!backend) {
        std::fprintf(stderr, "This ggml has no device %s.\\n", device);
        std::exit(2);
    }
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    if (void * set = ggml_backend_reg_get_proc_address(reg, "ggml_backend_set_n_threads")) {
        ((ggml_backend_set_n_threads_t) set)(backend, threads);
    }
    for (int number : {SIGABRT, SIGSEGV, SIGFPE, SIGILL}) std::signal(number, die);
#ifdef SIGBUS
    for (int number : {SIGBUS, SIGALRM, SIGTRAP}) std::signal(number, die);
#endif
    return backend;
}
""",
}

ELEMENT = """\
struct Element {
    size_t index;  // in the result's memory
    double value, tolerance;
};
"""

ALLOCATE = """\
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor * node = ggml_graph_node(graph, i);
        if (!ggml_backend_supports_op(backend, node)) {
            std::fprintf(stderr, "This device does not support the %s.\\n", ggml_op_desc(node));
            return 2;
        }
    }
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
"""

END = """\
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
    ggml_backend_free(backend);
    std::printf(ok ? "OK\\n" : "FAIL: %s\\n", complaint);
    return ok ? 0 : 1;
}
"""


def functions_for(code: str) -> list[str]:
    """Those that `code` calls, and those that they call."""
    code, found = re.sub(r'"[^"\n]*"|//.*', "", code), []
    for name, function in reversed(_FUNCTIONS.items()):
        if re.search(rf"\b{name}(<\w+>)?\(", code):
            found.append(function)
            code += function
    return found[::-1]
