// Finds each weight's bytes in the GGUF files that the program has opened, or embeds them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "file.h"
#include "json.h"
#include "memory.h"

namespace ggnb {

// Where in a GGUF a tensor's bytes are.
struct Reference {
  size_t model;
  uint64_t offset;
  uint32_t crc;
};

class Weights {
 public:
  Weights(const Options& options, File& file) : options_(options), file_(file) {}

  void opened(const Api& api, const char* path, const Gguf* gguf);
  // The program is about to set `tensor`. For a repacked weight this is the only sight of its
  // bytes in their stored layout.
  void setting(const Api& api, const Tensor* tensor, Span bytes);
  void forget(const Tensor* root) { constants_.erase(place_of(root)); }
  void forget(const Buffer* buffer);

  // The latest file that has a tensor of this name and type.
  std::optional<size_t> model_of(const Tensor* root) const;
  // Where the same bytes are on disk, if anywhere. A `constant` is read only once.
  std::optional<Reference> find(const Api& api, Memory& memory, const Tensor* root, bool constant);
  // The DATA record of a constant, which is written on first use; 0 if it cannot be read.
  uint64_t embed(Memory& memory, const Tensor* root);
  // The first shard of `model`, which has its metadata.
  size_t first_shard(size_t model) const;
  void describe(size_t model, Json& json);

 private:
  struct Stored {
    uint64_t offset;
    int type;
    std::optional<uint32_t> crc;
  };
  struct Model {
    std::string path;
    uint64_t size, header_size;
    std::map<std::string, Stored, std::less<>> tensors;
    std::optional<uint32_t> header_crc;
    uint64_t header_record;
  };
  struct Constant {
    std::optional<Reference> reference;
    uint64_t record;
  };

  std::optional<Reference> match(const Tensor* root, uint64_t size, std::optional<uint32_t> crc);

  const Options& options_;
  File& file_;
  std::vector<Model> models_;
  std::map<Place, Constant> constants_;
};

}  // namespace ggnb
