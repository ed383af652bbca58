#include "weights.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>

#include "crc32.h"

namespace ggnb {
namespace {

std::optional<uint32_t> crc_in_file(const std::string& path, uint64_t offset, uint64_t size) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::vector<uint8_t> chunk(std::min<uint64_t>(size, 1 << 16));
  uint32_t crc = 0;
  for (uint64_t done = 0, length; done < size; done += length) {
    length = std::min<uint64_t>(chunk.size(), size - done);
    if (!read_at(file.fd, chunk.data(), length, offset + done)) return {};
    crc = crc32(chunk.data(), length, crc);
  }
  return crc;
}

}  // namespace

void Weights::opened(const Api& api, const char* path, const Gguf* gguf) {
  // A pipe, or a file that has no name, cannot be referred to. Its weights are embedded.
  std::unique_ptr<char, void (*)(void*)> real(realpath(path, nullptr), std::free);
  struct stat status;
  if (!real || stat(real.get(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  const uint64_t size = status.st_size, start = api.gguf_get_data_offset(gguf);
  Model model = {real.get(), size, std::min(start, size), {}, {}, 0};
  for (int64_t i = 0; i < api.gguf_get_n_tensors(gguf); ++i) {
    model.tensors[api.gguf_get_tensor_name(gguf, i)] = {
        start + api.gguf_get_tensor_offset(gguf, i), api.gguf_get_tensor_type(gguf, i), {}};
  }
  models_.push_back(std::move(model));
}

void Weights::setting(const Api& api, const Tensor* tensor, Span bytes) {
  forget(root_of(tensor));
  if (options_.mode == Mode::kStructure || tensor->view_src || Memory(api).can_read(tensor) ||
      bytes.size != api.ggml_nbytes(tensor)) {
    return;
  }
  Constant constant = {match(tensor, bytes.size, crc32(bytes.data, bytes.size)), 0};
  if (!constant.reference || options_.embed_weights) {
    constant.record = file_.append_lasting(bytes);
  }
  constants_[place_of(tensor)] = constant;
}

void Weights::forget(const Buffer* buffer) {
  auto entry = constants_.lower_bound({buffer, nullptr});
  while (entry != constants_.end() && entry->first.first == buffer) entry = constants_.erase(entry);
}

std::optional<size_t> Weights::model_of(const Tensor* root) const {
  for (size_t model = models_.size(); model--;) {
    auto found = models_[model].tensors.find(name_of(root));
    if (found != models_[model].tensors.end() && found->second.type == root->type) return model;
  }
  return {};
}

// Names alone do not do: a draft model has the same ones, and a program may change a weight.
std::optional<Reference> Weights::match(const Tensor* root, uint64_t size,
                                        std::optional<uint32_t> crc) {
  for (size_t model = models_.size(); model--;) {
    auto found = models_[model].tensors.find(name_of(root));
    if (found == models_[model].tensors.end() || found->second.type != root->type) continue;
    Stored& stored = found->second;
    if (!stored.crc) stored.crc = crc_in_file(models_[model].path, stored.offset, size);
    if (stored.crc && (!crc || crc == stored.crc)) return {{model, stored.offset, *stored.crc}};
  }
  return {};
}

std::optional<Reference> Weights::find(const Api& api, Memory& memory, const Tensor* root,
                                       bool constant) {
  if (!constant) forget(root);
  if (auto known = constants_.find(place_of(root)); known != constants_.end()) {
    return known->second.reference;
  }
  std::optional<Reference> reference;
  if (model_of(root)) {
    std::optional<uint32_t> crc;
    if (memory.can_read(root)) {
      const Span bytes = memory.read(root, memory.whole(root));
      crc = crc32(bytes.data, bytes.size);
    }
    reference = match(root, api.ggml_nbytes(root), crc);
  }
  if (constant) constants_[place_of(root)] = {reference, 0};
  return reference;
}

uint64_t Weights::embed(Memory& memory, const Tensor* root) {
  auto known = constants_.find(place_of(root));
  if (known == constants_.end()) return 0;
  if (!known->second.record && memory.can_read(root)) {
    known->second.record = file_.append_lasting(memory.read(root, memory.whole(root)));
  }
  return known->second.record;
}

size_t Weights::first_shard(size_t model) const {
  std::string path = models_[model].path;
  const size_t mark = path.rfind("-of-");
  if (mark == path.npos || mark < 5) return model;
  path.replace(mark - 5, 5, "00001");
  for (size_t first = model; first--;) {
    if (models_[first].path == path) return first;
  }
  return model;
}

void Weights::describe(size_t index, Json& json) {
  Model& model = models_[index];
  if (!model.header_crc) {
    std::vector<uint8_t> header(model.header_size);
    read_at(Descriptor(open(model.path.c_str(), O_RDONLY | O_CLOEXEC)).fd, header.data(),
            header.size(), 0);
    model.header_crc = crc32(header.data(), header.size());
    if (options_.embed_weights) model.header_record = file_.append_lasting(header);
  }
  json.open('{').field("path", model.path).field("size", model.size);
  json.field("header_size", model.header_size).field("header_crc", *model.header_crc);
  if (model.header_record) json.field("header", model.header_record);
  json.close('}');
}

}  // namespace ggnb
