// The hooks that see weights being loaded and changed.
#include <cstdio>
#include <string>

#include "hook.h"
#include "session.h"

using namespace ggnb;

namespace {

template <class Step>
void tell_weights(const Api& api, Step&& step) {
  Session::get().attempt(api, [&] { step(Session::get().weights); });
}

void setting(const Api& api, const Tensor* tensor, uint64_t offset, Span bytes) {
  if (!tensor) return;  // ggml will say so
  tell_weights(api, [&](Weights& weights) { weights.setting(api, tensor, offset, bytes); });
}

void writing(const Api& api, const Tensor* tensor, uint64_t offset = 0,
             std::optional<uint64_t> size = {}) {
  if (!tensor) return;
  tell_weights(api, [&](Weights& weights) {
    weights.writing(tensor, {offset, size ? *size : api.ggml_nbytes(tensor)});
  });
}

}  // namespace

HOOK Gguf* gguf_init_from_file(const char* path, GgufParams params) {
  RESOLVE(gguf_init_from_file);
  Gguf* gguf = real(path, params);
  if (gguf) tell_weights(api, [&](Weights& weights) { weights.opened(api, path, gguf); });
  return gguf;
}

HOOK Gguf* gguf_init_from_file_ptr(FILE* file, GgufParams params) {
  RESOLVE(gguf_init_from_file_ptr);
  Gguf* gguf = real(file, params);
  if (!gguf) return nullptr;
  const std::string path = "/proc/self/fd/" + std::to_string(fileno(file));
  tell_weights(api, [&](Weights& weights) { weights.opened(api, path.c_str(), gguf); });
  return gguf;
}

HOOK void ggml_backend_tensor_set(Tensor* tensor, const void* data, size_t offset, size_t size) {
  RESOLVE(ggml_backend_tensor_set);
  setting(api, tensor, offset, {data, size});
  real(tensor, data, offset, size);
}

HOOK void ggml_backend_tensor_set_async(Backend* backend, Tensor* tensor, const void* data,
                                        size_t offset, size_t size) {
  RESOLVE(ggml_backend_tensor_set_async);
  setting(api, tensor, offset, {data, size});
  real(backend, tensor, data, offset, size);
}

HOOK void ggml_backend_tensor_set_2d(Tensor* tensor, const void* data, size_t offset, size_t size,
                                     size_t rows, size_t stride, size_t data_stride) {
  RESOLVE(ggml_backend_tensor_set_2d);
  if (rows) writing(api, tensor, offset, (rows - 1) * stride + size);
  real(tensor, data, offset, size, rows, stride, data_stride);
}

HOOK void ggml_backend_tensor_set_2d_async(Backend* backend, Tensor* tensor, const void* data,
                                           size_t offset, size_t size, size_t rows, size_t stride,
                                           size_t data_stride) {
  RESOLVE(ggml_backend_tensor_set_2d_async);
  if (rows) writing(api, tensor, offset, (rows - 1) * stride + size);
  real(backend, tensor, data, offset, size, rows, stride, data_stride);
}

HOOK void ggml_backend_tensor_set_n(Tensor* const* tensors, const void* data, const size_t* offsets,
                                    const size_t* sizes, const size_t* data_offsets, size_t count) {
  RESOLVE(ggml_backend_tensor_set_n);
  for (size_t i = 0; i < count; ++i) writing(api, tensors[i], offsets[i], sizes[i]);
  real(tensors, data, offsets, sizes, data_offsets, count);
}

HOOK void ggml_backend_tensor_memset(Tensor* tensor, uint8_t value, size_t offset, size_t size) {
  RESOLVE(ggml_backend_tensor_memset);
  writing(api, tensor, offset, size);
  real(tensor, value, offset, size);
}

HOOK void ggml_backend_tensor_copy(const Tensor* from, Tensor* to) {
  RESOLVE(ggml_backend_tensor_copy);
  writing(api, to);
  real(from, to);
}

HOOK void ggml_backend_tensor_copy_async(Backend* sender, Backend* receiver, const Tensor* from,
                                         Tensor* to) {
  RESOLVE(ggml_backend_tensor_copy_async);
  writing(api, to);
  real(sender, receiver, from, to);
}

HOOK void ggml_backend_tensor_copy_n(const Tensor* const* from, Tensor* const* to, size_t count) {
  RESOLVE(ggml_backend_tensor_copy_n);
  for (size_t i = 0; i < count; ++i) writing(api, to[i]);
  real(from, to, count);
}

HOOK void ggml_backend_buffer_clear(Buffer* buffer, uint8_t value) {
  RESOLVE(ggml_backend_buffer_clear);
  tell_weights(api, [&](Weights& weights) { weights.forget(buffer); });
  real(buffer, value);
}

HOOK void ggml_backend_buffer_free(Buffer* buffer) {
  RESOLVE(ggml_backend_buffer_free);
  tell_weights(api, [&](Weights& weights) { weights.forget(buffer); });
  real(buffer);
}
