// softmax(scale × q·k + slope × mask) · v, for a tile of queries at a time. Cells that the mask
// hides from the whole tile are not read.
#include <cfloat>
#include <numeric>

#include "kernels/mask.h"

namespace ggnb {
namespace {

// Queries that share their keys and values, each at (token, head, batch).
class Tile {
 public:
  Tile(const Node& node, const Row* queries, int count)
      : node_(node),
        k_(node.src(1)),
        v_(node.src(2)),
        queries_(queries),
        lanes_(routines().tile_columns),
        // ggml multiplies a Q4_1 or Q5_1 block's minimum by an f16 sum of the query's block. What
        // that adds is a product too, so keys gain their minima and queries their sums' errors.
        extra_(node.rounding && info(k_.type).dot == Type::q8_1 && codec(k_.type).minima
                   ? k_.ne[0] / 32
                   : 0),
        q_((k_.ne[0] + extra_) * lanes_),
        mixed_(v_.ne[0] * lanes_),
        state_{
            count, k_.ne[0] + extra_, v_.ne[0], node.real(0), node.real(2), false, q_, mixed_, {},
            {}} {
    Scratch room(count * state_.key_size);
    const float* rows[kMaxTile];
    for (int lane = 0; lane < count; ++lane)
      rows[lane] = load_query(lane, room + lane * state_.key_size);
    routines().to_lanes(rows, count, state_.key_size, q_);
  }

  // 0 × NaN is rare, so it is guarded against only after it may have happened.
  void run() {
    attend();
    if (store()) return;
    state_.guarded = true;
    attend();
    store();
  }

 private:
  const float* load_query(int lane, float* row) {
    const int64_t size = k_.ne[0];
    node_.src(0).read_into(queries_[lane], 0, size, row);
    for (int64_t block = 0; block < extra_; ++block) {
      int8_t quants[32];
      const auto [scale, sum] = routines().round_q8(row + 32 * block, quants);
      row[size + block] = from_f16(to_f16(scale * sum)) -
                          from_f16(to_f16(scale)) * std::accumulate(quants, quants + 32, 0);
    }
    node_.round_to(info(k_.type).dot, row, size);
    slopes_[lane] = alibi_slope(node_.real(1), queries_[lane].i2, node_.src(0).ne[2]);
    return row;
  }

  // Whether the mask adds the same for this query as for the one before.
  bool repeats_mask(int lane) const {
    return lane > 0 && queries_[lane].i1 == queries_[lane - 1].i1 &&
           slopes_[lane] == slopes_[lane - 1] && node_.src(3).ne[2] == 1;
  }

  Row shared(const Tensor& t) const {
    const Four& ne = node_.src(0).ne;
    return {0, queries_->i2 / (ne[2] / t.ne[2]), queries_->i3 / (ne[3] / t.ne[3])};
  }

  const float* read_key(Row r, float* spare) const {
    if (!extra_) return k_.read(r, spare);
    k_.read_into(r, 0, k_.ne[0], spare);
    for (int64_t block = 0; block < extra_; ++block) {
      spare[k_.ne[0] + block] = from_f16(load<uint16_t>(k_.at(32 * block, r.i1, r.i2, r.i3) + 2));
    }
    return spare;
  }

  void attend() {
    std::fill_n(&mixed_[0], v_.ne[0] * lanes_, 0.0f);
    for (int lane = 0; lane < lanes_; ++lane) {
      const bool sunk = node_.has(4) && lane < state_.queries;
      const float sink = sunk ? node_.src(4).get(queries_[lane].i2) : -INFINITY;
      state_.top[lane] = std::max(sink, -FLT_MAX);
      state_.total[lane] = sunk ? std::exp(sink - state_.top[lane]) : 0;
    }
    Scratch keys(Cells::kMost * state_.key_size), values(Cells::kMost * v_.ne[0]);
    Row key = shared(k_), value = shared(v_);
    Cells cells{};
    const int64_t columns = node_.has(5) ? node_.src(5).ne[0] : k_.ne[1];
    for (int64_t first = 0; first < columns; first += Cells::kMost) {
      const int count = std::min<int64_t>(Cells::kMost, columns - first);
      int seen[Cells::kMost] = {};
      for (int lane = 0; lane < state_.queries; ++lane) {
        float* terms = cells.terms[lane];
        if (node_.has(3) && repeats_mask(lane)) {
          std::memcpy(terms, cells.terms[lane - 1], sizeof cells.terms[lane]);
          continue;
        }
        if (node_.has(3))
          read_mask(node_.src(3), queries_[lane], slopes_[lane], first, count, terms);
        for (int i = 0; i < Cells::kMost; ++i) seen[i] |= terms[i] != -INFINITY;
      }
      cells.count = 0;
      for (int i = 0; i < count; ++i) {
        if (!seen[i]) continue;
        key.i1 = value.i1 =
            node_.has(5) ? node_.src(5).integer(first + i, queries_->i3) : first + i;
        if (key.i1 < 0) continue;
        const int cell = cells.count++;
        cells.column[cell] = i;
        cells.keys[cell] = read_key(key, keys + cell * state_.key_size);
        cells.values[cell] = v_.read(value, values + cell * v_.ne[0]);
      }
      if (cells.count) routines().attend(state_, cells);
    }
  }

  // Says whether the result has no NaN.
  bool store() {
    const int64_t size = v_.ne[0];
    const auto place = [&](int lane) {
      return Row{queries_[lane].i2, queries_[lane].i1, queries_[lane].i3};
    };
    Scratch spare(state_.queries * size);
    float factors[kMaxTile] = {}, *rows[kMaxTile];
    for (int lane = 0; lane < state_.queries; ++lane) {
      factors[lane] = state_.total[lane] == 0 ? 1 : 1 / state_.total[lane];
      rows[lane] = node_.dst.destination(place(lane), spare + lane * size);
    }
    routines().from_lanes(mixed_, factors, state_.queries, size, rows);
    bool clean = true;
    for (int lane = 0; lane < state_.queries; ++lane) {
      clean &= !std::isnan(routines().total(rows[lane], size));
      node_.dst.write(place(lane), rows[lane]);
    }
    return clean;
  }

  const Node& node_;
  const Tensor &k_, &v_;
  const Row* queries_;
  const int lanes_;
  const int64_t extra_;
  Scratch<> q_, mixed_;
  float slopes_[kMaxTile];
  Attention state_;
};

void check_rows(const Node& node) {
  const Tensor& rows = node.src(5);
  const int64_t bound = node.src(1).ne[1];
  node.for_rows(rows, rows.ne[0], [&](Row r) {
    for (int64_t i = 0; i < rows.ne[0]; ++i) {
      if (rows.integer(i, r.i1) >= 0) node.index(5, bound, i, r.i1);
    }
  });
}

void flash_attn(const Node& node) {
  const Tensor &q = node.src(0), &k = node.src(1), &v = node.src(2);
  const auto [size, tokens, heads, batches] = q.ne;
  require(node.dst.ne == Four{v.ne[0], heads, tokens, batches} && size == k.ne[0],
          "the operands' shapes do not fit together");
  for (const Tensor* t : {&k, &v}) {
    require(t->ne[2] && t->ne[3] && heads % t->ne[2] == 0 && batches % t->ne[3] == 0,
            "along axes 2 and 3, q must be a multiple of k and of v");
  }
  if (node.has(5)) check_rows(node);

  // A tile takes a token's heads before the next token, so that its masks are nearly alike.
  const int64_t sharing = std::gcd(heads / k.ne[2], heads / v.ne[2]), families = heads / sharing;
  const int64_t lanes = routines().tile_columns, queries = tokens * sharing;
  const int64_t tiles = ceil_div(queries, lanes);
  const int64_t cost = std::min<int64_t>(k.ne[1] + 8, 1 << 20) * (size + v.ne[0]);
  node.for_each(tiles * families * batches, cost, [&](int64_t task) {
    const int64_t first = (tiles - 1 - task % tiles) * lanes;  // a causal mask's longest first
    const int64_t family = task / tiles % families, batch = task / tiles / families;
    const int count = std::min(lanes, queries - first);
    Row rows[kMaxTile];
    for (int i = 0; i < count; ++i) {
      rows[i] = {(first + i) / sharing, family * sharing + (first + i) % sharing, batch};
    }
    Tile(node, rows, count).run();
  });
}

const Kernel kFlashAttn("FLASH_ATTN_EXT", flash_attn);

}  // namespace
}  // namespace ggnb
