#include "memory.h"

#include <algorithm>
#include <string_view>

namespace ggnb {
namespace {

constexpr uint64_t kGapWorthSkipping = 1 << 16;  // a transfer from a device has a fixed cost

uint64_t offset_of(const Tensor* tensor) { return tensor->view_src ? tensor->view_offs : 0; }

uint64_t end_of(const Range& range) { return range.start + range.length; }

// The range after those, from `first` on, that are best transferred as one.
size_t next_apart(const Ranges& ranges, size_t first) {
  size_t next = first + 1;
  while (next < ranges.size() &&
         ranges[next].start - end_of(ranges[next - 1]) < kGapWorthSkipping) {
    ++next;
  }
  return next;
}

}  // namespace

void add_ranges(const Api& api, const Tensor* tensor, Ranges& ranges) {
  struct Axis {
    uint64_t count, step;
  } axes[4];
  for (int i = 0; i < 4; ++i) {
    const int64_t count = tensor->ne[i] / (i ? 1 : api.ggml_blck_size(tensor->type));
    if (count <= 0) return;
    axes[i] = {static_cast<uint64_t>(count), tensor->nb[i]};
  }
  std::sort(axes, axes + 4, [](const Axis& a, const Axis& b) { return a.step < b.step; });
  uint64_t run = api.ggml_type_size(tensor->type);
  for (Axis& axis : axes) {
    if (axis.step > run) continue;
    run += (axis.count - 1) * axis.step;
    axis.count = 1;
  }
  for (uint64_t d = 0; d < axes[3].count; ++d) {
    for (uint64_t c = 0; c < axes[2].count; ++c) {
      for (uint64_t b = 0; b < axes[1].count; ++b) {
        const uint64_t start = d * axes[3].step + c * axes[2].step + b * axes[1].step;
        for (uint64_t a = 0; a < axes[0].count; ++a) {
          ranges.push_back({offset_of(tensor) + start + a * axes[0].step, run});
        }
      }
    }
  }
}

Ranges merged(Ranges ranges, uint64_t capacity) {
  std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.start < b.start; });
  Ranges joined;
  for (const auto& [start, length] : ranges) {
    if (start >= capacity || length == 0) continue;
    const uint64_t end = start + std::min(length, capacity - start);
    if (!joined.empty() && start <= joined.back().start + joined.back().length) {
      joined.back().length = std::max(joined.back().length, end - joined.back().start);
    } else {
      joined.push_back({start, end - start});
    }
  }
  return joined;
}

Ranges without(const Ranges& ranges, const Ranges& holes) {
  Ranges rest;
  auto hole = holes.begin();
  for (const Range& range : ranges) {
    uint64_t start = range.start;
    for (; hole != holes.end() && hole->start < end_of(range); ++hole) {
      if (hole->start > start) rest.push_back({start, hole->start - start});
      start = std::max(start, end_of(*hole));
      if (start > end_of(range)) break;  // it may reach into the next range
    }
    if (start < end_of(range)) rest.push_back({start, end_of(range) - start});
  }
  return rest;
}

bool Memory::is_host(const Tensor* root) const {
  return !root->buffer || (api_.ggml_backend_buffer_is_host(root->buffer) && !is_split(root));
}

bool Memory::can_read(const Tensor* root) const {
  if (!root->data) return api_.ggml_nbytes(root) == 0;
  return !is_repacked(root) && !is_split(root) && !overhang(root);
}

bool Memory::is_repacked(const Tensor* root) const {
  if (!root->data || is_host(root)) return false;
  const std::string_view kind = api_.ggml_backend_buffer_name(root->buffer);
  return kind.substr(0, 4) == "CPU_" || kind == "AMX";
}

bool Memory::is_split(const Tensor* root) const {
  return root->buffer && is_meta(api_.ggml_backend_buffer_name(root->buffer));
}

// A tensor that starts outside its buffer was put elsewhere on purpose.
uint64_t Memory::overhang(const Tensor* root) const {
  if (!root->buffer || !root->data || is_split(root)) return 0;
  const uint64_t size = api_.ggml_backend_buffer_get_size(root->buffer);
  const uint64_t start =
      reinterpret_cast<uintptr_t>(root->data) -
      reinterpret_cast<uintptr_t>(api_.ggml_backend_buffer_get_base(root->buffer));
  const uint64_t length = api_.ggml_nbytes(root);
  return start < size && length > size - start ? length - (size - start) : 0;
}

Ranges Memory::whole(const Tensor* root) const {
  return merged({{0, UINT64_MAX}}, api_.ggml_nbytes(root));
}

Ranges Memory::written_by(const Tensor* node) {
  if (!node->view_src) return whole(node);
  Ranges ranges;
  if (std::string_view(api_.ggml_op_desc(node)) != "SET_ROWS" || !add_rows(node, ranges)) {
    add_ranges(api_, node, ranges);
  }
  return merged(std::move(ranges), api_.ggml_nbytes(node->view_src));
}

bool Memory::add_rows(const Tensor* node, Ranges& ranges) {
  const Tensor* ids = node->src[1];
  if (!ids || !can_read(root_of(ids))) return false;
  const uint64_t width = api_.ggml_type_size(ids->type), extent = api_.ggml_nbytes(ids);
  if (width != 4 && width != 8) return false;
  const Span bytes =
      read(root_of(ids), merged({{offset_of(ids), extent}}, api_.ggml_nbytes(root_of(ids))));
  if (bytes.size != extent) return false;
  const uint64_t row_size =
      node->ne[0] / api_.ggml_blck_size(node->type) * api_.ggml_type_size(node->type);
  for (int64_t i3 = 0; extent && i3 < node->ne[3]; ++i3) {
    for (int64_t i2 = 0; i2 < node->ne[2]; ++i2) {
      const uint64_t plane = node->view_offs + i2 * node->nb[2] + i3 * node->nb[3];
      const uint8_t* list =
          bytes.data + i2 % ids->ne[1] * ids->nb[1] + i3 % ids->ne[2] * ids->nb[2];
      for (int64_t i = 0; i < ids->ne[0]; ++i) {
        uint64_t row = 0;
        std::memcpy(&row, list + i * ids->nb[0], width);
        ranges.push_back({plane + row * node->nb[1], row_size});
      }
    }
  }
  return true;
}

Span Memory::read(const Tensor* root, const Ranges& ranges) {
  const bool host = is_host(root);
  packed_.clear();
  for (size_t first = 0, last; first < ranges.size(); first = last) {
    auto end = [&](size_t i) { return end_of(ranges[i]); };
    last = next_apart(ranges, first);
    const uint64_t start = ranges[first].start;
    if (!host) {
      fetched_.resize(end(last - 1) - start);
      api_.ggml_backend_tensor_get(root, fetched_.data(), start, fetched_.size());
    }
    const uint8_t* bytes = host ? root->data + start : fetched_.data();
    if (ranges.size() == 1) return {bytes, ranges[0].length};
    for (size_t i = first; i < last; ++i) {
      packed_.insert(packed_.end(), bytes + (ranges[i].start - start), bytes + (end(i) - start));
    }
  }
  return packed_;
}

void Memory::write(Tensor* root, const Ranges& ranges, Span bytes) {
  const bool host = is_host(root);
  const uint8_t* next = bytes.data;
  for (size_t first = 0, last; first < ranges.size(); first = last) {
    last = next_apart(ranges, first);
    const uint64_t start = ranges[first].start, size = end_of(ranges[last - 1]) - start;
    if (!host) {
      fetched_.resize(size);
      if (last - first > 1) api_.ggml_backend_tensor_get(root, fetched_.data(), start, size);
    }
    uint8_t* target = host ? root->data + start : fetched_.data();
    for (size_t i = first; i < last; next += ranges[i++].length) {
      std::memcpy(target + (ranges[i].start - start), next, ranges[i].length);
    }
    if (!host) api_.ggml_backend_tensor_set(root, target, start, size);
  }
}

}  // namespace ggnb
