// The call stack under which each tensor was made.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "file.h"
#include "ggml.h"
#include "json.h"
#include "symbols.h"

namespace ggnb {

using Addresses = std::vector<uintptr_t>;  // within calls, innermost first

struct Frame {
  std::string function;
  Location location;
  bool is_ggml;  // in ggml or the recorder, or in a library that stands in for a function of ggml's
};

using Stack = std::vector<const Frame*>;  // from the first frame outside ggml

// This thread's, from the caller of the hook on.
Addresses call_stack();

// What the loader knows of a frame. No lock may be held while it is asked.
struct Sighting {
  Loaded loaded;
  bool stands_in;
};
Sighting sight(const Api& api, uintptr_t address);

// Every method is for use within `Session::attempt`.
class Origins {
 public:
  // Those that `made` needs to be told about.
  Addresses unknown(const Addresses& addresses) const;
  void learn(uintptr_t address, const Sighting& sighting);
  void made(const Tensor* tensor, const Addresses& addresses);
  // New tensors are about to be made in this memory, not all of them through a hook.
  void forget(const void* start, size_t size);

  // Null if it is not known.
  const Stack* of(const Tensor* tensor) const;
  // Adds a graph's "frames" and "stacks".
  void describe(const std::vector<const Stack*>& stacks, Json& json);
  // Asks the launcher, in NOTE records, for the lines of the frames that `describe` has met.
  void ask_for_lines(File& file);

 private:
  Symbols symbols_;
  std::unordered_map<uintptr_t, Frame> frames_;
  std::map<Addresses, Stack> stacks_;
  std::map<const void*, const Stack*> tensors_;
  std::unordered_set<const Frame*> described_;
  std::map<const Module*, std::vector<uint64_t>> unasked_;
};

}  // namespace ggnb
