#include "core/kernel.h"

#include <map>

namespace ggnb {
namespace {

std::map<std::string, Kernel>& table() {
  static auto& kernels = *new std::map<std::string, Kernel>;  // outlives threads that still run
  return kernels;
}

}  // namespace

Kernel::Kernel(const char* op, void (*run)(const Node&), int target) : run(run), target(target) {
  table().emplace(op, *this);
}

const Kernel& Kernel::find(const std::string& op) {
  const auto found = table().find(op);
  require(found != table().end(), "the native backend has no kernel for this op");
  return found->second;
}

std::vector<std::string> Kernel::names() {
  std::vector<std::string> names;
  for (const auto& entry : table()) names.push_back(entry.first);
  return names;
}

void Node::round_to(Type type, float* values, int64_t count) const {
  if (!rounding || type == Type::f32) return;
  alignas(8) uint8_t stored[kLargestBlock * sizeof(double)];
  const Tensor buffer = Layout::dense(type, {kLargestBlock, 1, 1, 1}).over(stored);
  for (int64_t first = 0; first < count; first += kLargestBlock) {
    const int64_t part = std::min<int64_t>(kLargestBlock, count - first);
    buffer.write({}, 0, part, values + first);
    buffer.read_into({}, 0, part, values + first);
  }
}

}  // namespace ggnb
