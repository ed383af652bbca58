// What the recorder needs of ggml's binary interface, found at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ggnb {

constexpr int kSlots = 10;
constexpr size_t kLongestName = 1024;  // with its zero

struct Backend;
struct Buffer;
struct Context;
struct Device;
struct Gguf;
struct Scheduler;

enum Flag { kInput = 1, kOutput = 2, kParam = 4, kLoss = 8, kCompute = 16 };
enum Usage { kWeightsBuffer = 1, kComputeBuffer = 2 };

struct Tensor {
  int type;
  Buffer* buffer;
  int64_t ne[4];
  size_t nb[4];
  int op;
  uint8_t op_params[64];
  int flags;
  Tensor* src[kSlots];
  Tensor* view_src;
  size_t view_offs;
  uint8_t* data;
  char name[16];  // its start: a build chooses its length, GGML_MAX_NAME
};

// The start of ggml's private graph struct. Ask `Api::knows` before reading it.
struct Graph {
  int size, n_nodes, n_leafs;
  Tensor **nodes, **grads, **grad_accs, **leafs;
};

struct ContextParams {
  size_t size;
  void* memory;
  bool no_alloc;
};

struct GgufParams {
  bool no_alloc;
  Context** context;
};

// `ggml_cplan`, with room for the fields that differ between releases.
struct Plan {
  size_t work_size;
  uint8_t* work_data;
  uint8_t rest[240];
};

using EvalCallback = bool (*)(Tensor*, bool ask, void* data);

// The functions of one copy of ggml, under their own names. A process may hold several copies.
#define GGNB_GGML_FUNCTIONS(F)                                                   \
  F(ggml_backend_buffer_get_base, void*(Buffer*))                                \
  F(ggml_backend_buffer_get_size, size_t(Buffer*))                               \
  F(ggml_backend_buffer_get_usage, int(Buffer*))                                 \
  F(ggml_backend_buffer_is_host, bool(Buffer*))                                  \
  F(ggml_backend_buffer_name, const char*(Buffer*))                              \
  F(ggml_backend_name, const char*(Backend*))                                    \
  F(ggml_backend_sched_get_tensor_backend, Backend*(Scheduler*, Tensor*))        \
  F(ggml_backend_sched_set_eval_callback, void(Scheduler*, EvalCallback, void*)) \
  F(ggml_backend_sched_synchronize, void(Scheduler*))                            \
  F(ggml_backend_synchronize, void(Backend*))                                    \
  F(ggml_backend_tensor_get, void(const Tensor*, void*, size_t, size_t))         \
  F(ggml_backend_tensor_set, void(Tensor*, const void*, size_t, size_t))         \
  F(ggml_blck_size, int64_t(int))                                                \
  F(ggml_free, void(Context*))                                                   \
  F(ggml_get_mem_buffer, void*(const Context*))                                  \
  F(ggml_get_mem_size, size_t(const Context*))                                   \
  F(ggml_graph_add_node, void(Graph*, Tensor*))                                  \
  F(ggml_graph_clear, void(Graph*))                                              \
  F(ggml_graph_dup, Graph*(Context*, Graph*, bool))                              \
  F(ggml_graph_n_nodes, int(Graph*))                                             \
  F(ggml_graph_nodes, Tensor**(Graph*))                                          \
  F(ggml_graph_overhead_custom, size_t(size_t, bool))                            \
  F(ggml_init, Context*(ContextParams))                                          \
  F(ggml_nbytes, size_t(const Tensor*))                                          \
  F(ggml_new_graph_custom, Graph*(Context*, size_t, bool))                       \
  F(ggml_op_desc, const char*(const Tensor*))                                    \
  F(ggml_set_name, Tensor*(Tensor*, const char*))                                \
  F(ggml_tensor_overhead, size_t())                                              \
  F(ggml_type_name, const char*(int))                                            \
  F(ggml_type_size, size_t(int))                                                 \
  F(gguf_get_data_offset, size_t(const Gguf*))                                   \
  F(gguf_get_n_tensors, int64_t(const Gguf*))                                    \
  F(gguf_get_tensor_name, const char*(const Gguf*, int64_t))                     \
  F(gguf_get_tensor_offset, size_t(const Gguf*, int64_t))                        \
  F(gguf_get_tensor_type, int(const Gguf*, int64_t))

// These are null in releases that lack them.
#define GGNB_OPTIONAL_FUNCTIONS(F)                             \
  F(ggml_backend_dev_description, const char*(Device*))        \
  F(ggml_backend_dev_type, int(Device*))                       \
  F(ggml_backend_get_device, Device*(Backend*))                \
  F(ggml_build_forward_select, void())                         \
  F(ggml_commit, const char*())                                \
  F(ggml_graph_get_grad, Tensor*(const Graph*, const Tensor*)) \
  F(ggml_version, const char*())

struct Api {
  template <class Signature>
  using Pointer = Signature*;
#define GGNB_MEMBER(name, ...) Pointer<__VA_ARGS__> name = nullptr;
  GGNB_GGML_FUNCTIONS(GGNB_MEMBER)
  GGNB_OPTIONAL_FUNCTIONS(GGNB_MEMBER)
#undef GGNB_MEMBER

  const char* missing = nullptr;  // a function that is needed and was not found
  bool has_known_tensors = false;
  std::string folder;  // of libggml-base

  // Throws unless this ggml has every function, and `Tensor`'s layout.
  void require() const;
  // Whether `graph` is laid out as `Graph` says, and is more than a slice of another.
  bool knows(Graph* graph) const;
};

// The function that a hook stands in for, and the ggml that it belongs to.
struct Target {
  void* function;
  const Api* api;
};

// What `caller`'s call to `name` would have reached without the recorder. `name` is a literal.
Target resolve(const char* name, void* caller);

// `name` in the library that has `function`, or null.
void* beside(const void* function, const char* name);

// The library that has `address`, as the loader names it.
const char* path_of(const void* address);

std::string_view name_of(const Tensor* tensor);

}  // namespace ggnb
