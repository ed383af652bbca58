// The windows and relative positions of Segment Anything's image encoder.
#include "core/kernel.h"

namespace ggnb {
namespace {

void win_part(const Node& node) {
  const Tensor& a = node.src(0);
  const int64_t w = node.dst.ne[1], across = ceil_div(a.ne[1], w);
  require(across > 0, "the image is empty");
  node.generate(8, [&](int64_t channel, int64_t i, int64_t j, int64_t window) {
    const int64_t x = window % across * w + i, y = window / across * w + j;
    return x < a.ne[1] && y < a.ne[2] ? a.get(channel, x, y) : 0;
  });
}

void win_unpart(const Node& node) {
  const Tensor& a = node.src(0);
  require(a.size() > 0, "there are no windows");
  const int64_t w = a.ne[1], across = ceil_div(node.dst.ne[1], w);
  node.generate(8, [&](int64_t channel, int64_t x, int64_t y, int64_t) {
    return a.get(channel, x % w, y % w, y / w * across + x / w);
  });
}

void get_rel_pos(const Node& node) {
  node.generate(8, [&](int64_t channel, int64_t key, int64_t query, int64_t) {
    return node.src(0).get(channel, query - key + node.dst.ne[1] - 1);
  });
}

void add_rel_pos(const Node& node) {
  const Tensor &a = node.src(0), &pw = node.src(1), &ph = node.src(2);
  require(pw.size() > 0, "there are no positions");
  node.generate(8, [&](int64_t key, int64_t query, int64_t image, int64_t) {
    const Row r{query % pw.ne[1], query / pw.ne[1], image};
    return a.get(key, query, image) + pw.get(key % pw.ne[0], r) + ph.get(key / pw.ne[0], r);
  });
}

const Kernel kAddRelPos("ADD_REL_POS", add_rel_pos);
const Kernel kGetRelPos("GET_REL_POS", get_rel_pos);
const Kernel kWinPart("WIN_PART", win_part);
const Kernel kWinUnpart("WIN_UNPART", win_unpart);

}  // namespace
}  // namespace ggnb
