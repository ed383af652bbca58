#include "weights.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>

#include "crc32.h"

namespace ggnb {
namespace {

// Each line is a cache miss in every evaluation. A weight in a file is seldom written to.
constexpr uint64_t kSampledWhole = 1 << 14, kLines = 64, kLinesOfStored = 3, kLine = 64;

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

template <class Item>
void erase_within(std::map<Place, Item>& items, const Buffer* buffer) {
  auto entry = items.lower_bound({buffer, nullptr});
  while (entry != items.end() && entry->first.first == buffer) entry = items.erase(entry);
}

}  // namespace

uint32_t sample_of(Memory& memory, const Tensor* root, bool is_stored) {
  if (!memory.is_host(root) || !memory.can_read(root)) return 0;
  const Span bytes = memory.read(root, memory.whole(root));
  if (bytes.size <= kSampledWhole) return crc32(bytes.data, bytes.size);
  uint32_t crc = 0;
  const uint64_t lines = is_stored ? kLinesOfStored : kLines;
  for (uint64_t line = 0; line < lines; ++line) {
    crc = crc32(bytes.data + (bytes.size - kLine) / (lines - 1) * line, kLine, crc);
  }
  return crc;
}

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

void Weights::setting(const Api& api, const Tensor* tensor, uint64_t offset, Span bytes) {
  const auto known = uploads_.find(place_of(tensor));
  const Upload before = offset && known != uploads_.end() ? known->second : Upload{0, 0};
  writing(tensor, {offset, bytes.size});
  const Memory memory(api);
  if (options_.mode == Mode::kStructure || tensor->view_src || memory.is_host(tensor)) return;
  if (!memory.is_repacked(tensor)) {
    // Split tensors all have one address.
    const bool is_useful = options_.is_selective() && !memory.is_split(tensor);
    if (!is_useful || before.size != offset || !model_of(tensor)) return;
    uploads_[place_of(tensor)] = {offset + bytes.size, crc32(bytes.data, bytes.size, before.crc)};
  } else if (bytes.size == api.ggml_nbytes(tensor)) {
    Constant constant = {match(tensor, bytes.size, crc32(bytes.data, bytes.size)), 0};
    if (!constant.reference || options_.embed_weights) {
      constant.record = file_.append_lasting(bytes);
    }
    constants_[place_of(tensor)] = constant;
  }
}

void Weights::writing(const Tensor* tensor, Range range) {
  const Tensor* root = root_of(tensor);
  forget(root);
  uploads_.erase(place_of(root));
  if (tensor->view_src) range.start += tensor->view_offs;
  for (const auto& [owner, listener] : listeners) listener(root, range);
}

void Weights::forget(const Tensor* root) {
  if (constants_.erase(place_of(root))) ++changes_[place_of(root)];
}

void Weights::forget(const Buffer* buffer) {
  erase_within(constants_, buffer);
  erase_within(uploads_, buffer);
  erase_within(changes_, buffer);
}

void Weights::verify(Memory& memory, const Tensor* root) {
  const auto known = constants_.find(place_of(root));
  if (known == constants_.end()) return;
  const Constant& constant = known->second;
  if (constant.sample != sample_of(memory, root, constant.reference.has_value())) forget(root);
}

bool Weights::keeps_changing(const Tensor* root) const {
  const auto known = changes_.find(place_of(root));
  return known != changes_.end() && known->second > 1;
}

std::optional<size_t> Weights::model_of(const Tensor* root) const {
  for (size_t model = models_.size(); model--;) {
    auto found = models_[model].tensors.find(name_of(root));
    if (found != models_[model].tensors.end() && found->second.type == root->type) return model;
  }
  return {};
}

void Weights::learn_from_mapping(Mappings& mappings, const Tensor* root, Span bytes, uint32_t crc) {
  Model& model = models_[*model_of(root)];
  Stored& stored = model.tensors.find(name_of(root))->second;
  if (!stored.crc && mappings.shows(bytes, model.path, stored.offset)) stored.crc = crc;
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

std::optional<Reference> Weights::find(const Api& api, Memory& memory, Mappings& mappings,
                                       const Tensor* root, bool constant, bool may_read) {
  if (!constant) forget(root);
  if (auto known = constants_.find(place_of(root)); known != constants_.end()) {
    return known->second.reference;
  }
  std::optional<Reference> reference;
  may_read = may_read && memory.can_read(root);
  if (model_of(root)) {
    std::optional<uint32_t> crc;
    const auto sent = uploads_.find(place_of(root));
    if (constant && sent != uploads_.end() && sent->second.size == api.ggml_nbytes(root)) {
      crc = sent->second.crc;
    } else if (may_read) {
      const Span bytes = memory.read(root, memory.whole(root));
      crc = crc32(bytes.data, bytes.size);
      learn_from_mapping(mappings, root, bytes, *crc);
    }
    if (crc || memory.is_repacked(root)) reference = match(root, api.ggml_nbytes(root), crc);
  }
  if (constant && (reference || may_read)) {
    constants_[place_of(root)] = {reference, 0, sample_of(memory, root, reference.has_value())};
  }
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
