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

using Addresses = std::vector<uintptr_t>;  // within calls

struct Return {
  uintptr_t address;
  const uintptr_t* slot;  // where the stack holds it; null if that is not known
};
using Returns = std::vector<Return>;  // innermost first

// A function's frame, and the place that its hook was called from.
using Site = std::pair<const void*, const void*>;

struct Frame {
  std::string function;
  Location location;
  bool is_ggml;  // in ggml or the recorder, or in a library that stands in for a function of ggml's
};

using Stack = std::vector<const Frame*>;  // from the first frame outside ggml

// This thread's, from the frame of `site` on.
Returns call_stack(Site site);

// What the loader knows of a frame. No lock may be held while it is asked.
struct Sighting {
  Loaded loaded;
  bool stands_in;
};
Sighting sight(const Api& api, uintptr_t address);

// Every method is for use within `Session::attempt`.
class Origins {
 public:
  // As `made`, if the stack still holds the returns of an earlier call from this site. That is a
  // hundred times faster than unwinding it.
  bool made_as_before(const Tensor* tensor, Site site);
  // The frames that `made` needs to be told about.
  Addresses unknown(const Returns& returns) const;
  void learn(uintptr_t address, const Sighting& sighting);
  void made(const Tensor* tensor, Site site, const Returns& returns);
  void forget(const void* start, const void* end);

  // Null if it is not known.
  const Stack* of(const Tensor* tensor) const;
  // Adds a graph's "frames" and "stacks".
  void describe(const std::vector<const Stack*>& stacks, Json& json);
  // Asks the launcher, in NOTE records, for the lines of the frames that `describe` has met.
  void ask_for_lines(File& file);

 private:
  // Not every ggml makes all its tensors through a hook, so another may have taken the address.
  struct Made {
    const Stack* stack;
    uint64_t likeness;
  };

  Symbols symbols_;
  std::unordered_map<uintptr_t, Frame> frames_;
  std::map<Addresses, Stack> stacks_;
  std::map<Site, std::vector<std::pair<Returns, const Stack*>>> seen_;
  std::map<const void*, Made> tensors_;
  std::unordered_set<const Frame*> described_;
  std::map<const Module*, std::vector<uint64_t>> unasked_;
};

}  // namespace ggnb
