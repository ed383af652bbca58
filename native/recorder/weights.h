// Finds each weight's bytes in the GGUF files that the program has opened, or embeds them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "file.h"
#include "json.h"
#include "mappings.h"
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
  void setting(const Api& api, const Tensor* tensor, uint64_t offset, Span bytes);
  // It is about to write to this part of `tensor`, in whatever way.
  void writing(const Tensor* tensor, Range range);
  void forget(const Buffer* buffer);
  // Forgets a constant that the program has changed behind ggml's back, if a sample shows that.
  void verify(Memory& memory, const Tensor* root);
  // Whether it is better saved as a cache is, by the pages that change.
  bool keeps_changing(const Tensor* root) const;

  // The latest file that has a tensor of this name and type.
  std::optional<size_t> model_of(const Tensor* root) const;
  // Where the same bytes are on disk, if anywhere. A `constant` is read only once, and only if the
  // caller `may_read` it.
  std::optional<Reference> find(const Api& api, Memory& memory, Mappings& mappings,
                                const Tensor* root, bool constant, bool may_read);
  // The DATA record of a constant, which is written on first use; 0 if it cannot be read.
  uint64_t embed(Memory& memory, const Tensor* root);
  // The first shard of `model`, which has its metadata.
  size_t first_shard(size_t model) const;
  void describe(size_t model, Json& json);

  // Told of each write, by the root and the bytes in it. One for each running evaluation.
  std::map<const void*, std::function<void(const Tensor*, Range)>> listeners;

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
    uint32_t sample = 0;
  };
  struct Upload {  // what has been sent to a device, from the first byte on
    uint64_t size;
    uint32_t crc;
  };

  void forget(const Tensor* root);
  void learn_from_mapping(Mappings& mappings, const Tensor* root, Span bytes, uint32_t crc);
  std::optional<Reference> match(const Tensor* root, uint64_t size, std::optional<uint32_t> crc);

  const Options& options_;
  File& file_;
  std::vector<Model> models_;
  std::map<Place, Constant> constants_;
  std::map<Place, Upload> uploads_;
  std::map<Place, int> changes_;  // how often a constant has turned out not to be one
};

// A checksum of a small tensor in host memory, or of lines spread over a large one. Otherwise 0.
uint32_t sample_of(Memory& memory, const Tensor* root, bool is_stored = false);

}  // namespace ggnb
