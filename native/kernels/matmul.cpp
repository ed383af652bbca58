// Matrix products: deals the work into tasks for simd/matmul.cpp and the codecs' dot products.
#include "kernels/matmul.h"

#include "core/routines.h"
#include "kernels/copy.h"

namespace ggnb {
namespace {

// A row of the second operand, and the row of the result that it gives.
struct Column {
  Row in, out;
};

// Collects columns with the matrix that each is to meet, and multiplies them a batch at a time.
class Multiplier {
 public:
  Multiplier(const Node& node, const Tensor& a, const Tensor& b, const Tensor& dst)
      : node_(node), a_(a), b_(b), dst_(dst), lanes_(routines().tile_columns) {
    require(a.ne[0] == b.ne[0] && a.ne[1] == dst.ne[0], "the operands' shapes do not fit together");
    require(dst.type == Type::f32 && dst.rows_contiguous(), "the result must have f32 rows");
    if (!a.rows_contiguous()) {
      dense_ = allocate(bytes_of(a.type, a.size()));
      a_ = Layout::dense(a.type, a.ne).over(dense_.get());
      copy(node, a, a_);
    }
    whole_ = {a.type, node.rounding && is_quantised(a.type), nullptr, a.ne[1], a.ne[0], a_.nb[1]};
    chunks_ = ceil_div(whole_.depth, kChunkDepth);
    chunk_bytes_ = routines().chunk_bytes(whole_.integer);
  }

  // Lets a later product with the same second operand, as K and V have after Q, use its prepared
  // form. Only where the shapes alone decide the columns.
  void share(int64_t buffer) {
    key_.reserve(24);
    key_ = {buffer,
            reinterpret_cast<intptr_t>(b_.data),
            static_cast<int>(b_.type),
            static_cast<int>(a_.type),
            a_.ne[2],
            a_.ne[3],
            dst_.ne[1],
            dst_.ne[2],
            dst_.ne[3],
            lanes_};
    for (const Four& four : {b_.ne, b_.nb}) key_.insert(key_.end(), four.begin(), four.end());
    key_.push_back(0);  // counts the batches
  }

  // `column(i)` gives each of the `count` columns for the matrix at `matrix`.
  template <class Columns>
  void add(Row matrix, int64_t count, const Columns& column) {
    for (int64_t first = 0; first < count; first += kStripColumns) {
      const int size = std::min<int64_t>(kStripColumns, count - first);
      const Strip strip{whole_.depth ? a_.at(matrix) : nullptr, columns_.size(), size, bytes_};
      for (int i = 0; i < size; ++i) columns_.push_back(column(first + i));
      for (int i = 0; i < size; i += strip.tiled() ? lanes_ : 1) {
        parts_.push_back({strips_.size(), i});
        bytes_ += strip.tiled() ? chunks_ * chunk_bytes_ : column_bytes();
      }
      strips_.push_back(strip);
      if (bytes_ >= kBatchBytes || columns_.size() >= kBatchColumns) finish();
    }
  }

  void finish() {
    if (whole_.depth == 0) {
      for (const Column& column : columns_) std::memset(dst_.at(column.out), 0, 4 * whole_.rows);
    } else if (!strips_.empty()) {
      prepare_all();
      multiply_all();
    }
    strips_.clear(), parts_.clear(), columns_.clear(), bytes_ = 0;
  }

 private:
  static constexpr int64_t kBatchBytes = 1 << 20;
  // The multiplications in a task: enough to pay for handing it over, and few enough for Ctrl-C.
  static constexpr int64_t kLeastWork = 1 << 13, kMostWork = 1 << 24;
  static constexpr int64_t kCachedWeights = 1 << 16;
  static constexpr size_t kBatchColumns = 4096;

  // Columns that meet one matrix. So few that they would leave a tile's lanes idle go one by one.
  struct Strip {
    const uint8_t* matrix;
    size_t first;
    int count;
    int64_t offset;  // of their prepared form
    bool tiled() const { return count > 2; }
  };

  // The tile, or the lone column, that starts at a strip's column `first`.
  struct Part {
    size_t strip;
    int first;
  };

  int64_t column_bytes() const { return round_up(whole_.depth * 4, 64); }

  const float* read(const Column& column, int64_t first, int64_t count, float* spare) const {
    const Type rounded = info(a_.type).dot;
    if (!node_.rounding || whole_.integer || rounded == Type::f32) {
      return b_.read(column.in, first, count, spare);
    }
    b_.read_into(column.in, first, count, spare);
    node_.round_to(rounded, spare, count);
    return spare;
  }

  void prepare_all() {
    Memo& memo = node_.memo;
    if (!key_.empty()) ++key_.back();
    if (!key_.empty() && key_ == memo.key) return;
    if (bytes_ > memo.size) memo.bytes = allocate(memo.size = bytes_);
    const int64_t cost = 2 * whole_.depth * columns_.size() / parts_.size();
    node_.for_each(parts_.size(), cost, [&](int64_t i) { prepare(parts_[i]); });
    memo.key = key_;
  }

  void prepare(const Part& part) const {
    const Strip& strip = strips_[part.strip];
    const Column* columns = &columns_[strip.first + part.first];
    uint8_t* to = node_.memo.bytes.get() + strip.offset;
    if (!strip.tiled()) {
      Scratch spare(whole_.depth);
      const float* values = read(*columns, 0, whole_.depth, spare);
      to += part.first * column_bytes();
      if (whole_.integer) return routines().round_column(a_.type, values, whole_.depth, to);
      std::memcpy(to, values, whole_.depth * 4);
      return;
    }
    const int count = std::min(lanes_, strip.count - part.first);
    to += part.first / lanes_ * chunks_ * chunk_bytes_;
    for (int64_t first = 0; first < whole_.depth; first += kChunkDepth, to += chunk_bytes_) {
      const int depth = std::min<int64_t>(kChunkDepth, whole_.depth - first);
      float spare[kMaxTile][kChunkDepth];
      const float* values[kMaxTile];
      for (int i = 0; i < count; ++i) values[i] = read(columns[i], first, depth, spare[i]);
      routines().pack_chunk(whole_, values, count, depth, to);
    }
  }

  // Deals out the panels of all strips.
  void multiply_all() const {
    const int64_t panels = ceil_div(whole_.rows, kPanelRows);
    const int64_t work = std::min<int64_t>(whole_.rows, kPanelRows) * whole_.depth *
                         ceil_div(columns_.size(), strips_.size());
    node_.team.for_shares(strips_.size() * panels, ceil_div(kLeastWork, work),
                          ceil_div(kMostWork, work), [&](int64_t at, int64_t end) {
                            while (at < end) {
                              const int64_t first = at % panels,
                                            count = std::min(panels - first, end - at);
                              multiply(strips_[at / panels], first * kPanelRows,
                                       std::min((first + count) * kPanelRows, whole_.rows));
                              at += count;
                            }
                          });
  }

  void multiply(const Strip& strip, int64_t first, int64_t end) const {
    const uint8_t* prepared = node_.memo.bytes.get() + strip.offset;
    uint8_t* out[kStripColumns];
    for (int i = 0; i < strip.count; ++i)
      out[i] = dst_.at(columns_[strip.first + i].out) + 4 * first;
    // A second lone column should find the rows still in the cache.
    const int64_t cached = kPanelRows * ceil_div(kCachedWeights, kPanelRows * whole_.depth);
    const int64_t most = strip.tiled() ? kPanelRows : strip.count > 1 ? cached : end - first;
    for (Panel panel = whole_; first < end; first += most) {
      panel.data = strip.matrix + first * panel.stride;
      panel.rows = std::min(most, end - first);
      if (strip.tiled()) routines().multiply_tiles(panel, prepared, strip.count, out);
      for (int i = 0; i < strip.count; out[i++] += 4 * panel.rows) {
        if (!strip.tiled()) codec(a_.type).dot(panel, prepared + i * column_bytes(), out[i]);
      }
    }
  }

  const Node& node_;
  Tensor a_;
  const Tensor &b_, &dst_;
  const int lanes_;
  Panel whole_;  // any one matrix, but for its address
  Memory dense_;
  std::vector<int64_t> key_;  // of the prepared columns, if they are shared
  int64_t chunks_, chunk_bytes_, bytes_ = 0;
  std::vector<Column> columns_;
  std::vector<Strip> strips_;
  std::vector<Part> parts_;
};

// An index of -1 gives a row of zeros.
void mul_mat_id(const Node& node) {
  const Tensor &experts = node.src(0), &b = node.src(1), &ids = node.src(2), &dst = node.dst;
  Multiplier multiplier(node, experts, b, dst);
  struct Choice {
    int64_t expert, row;
  };
  Scratch<Choice> room(dst.rows());
  Choice *choices = room, *end = choices;
  for (int64_t row = 0; row < dst.rows(); ++row) {
    const Row r = dst.row(row);
    if (ids.integer(r.i1, r.i2) == -1) {
      std::memset(dst.at(r), 0, 4 * dst.ne[0]);
    } else {
      *end++ = {node.index(2, experts.ne[2], r.i1, r.i2), row};
    }
  }
  const auto before = [](const Choice& x, const Choice& y) { return x.expert < y.expert; };
  std::stable_sort(choices, end, before);
  while (choices < end) {
    Choice* next = std::upper_bound(choices, end, *choices, before);
    multiplier.add({0, choices->expert}, next - choices, [&](int64_t i) {
      const Row r = dst.row(choices[i].row);
      return Column{b.repeated(r), r};
    });
    choices = next;
  }
  multiplier.finish();
}

void mul_mat(const Node& node) { matmul(node, node.src(0), node.src(1), node.dst); }

const Kernel kMulMat("MUL_MAT", mul_mat);
const Kernel kMulMatId("MUL_MAT_ID", mul_mat_id);

}  // namespace

void matmul(const Node& node, const Tensor& a, const Tensor& b, const Tensor& dst) {
  if (dst.size() == 0) return;
  require(a.ne[2] && a.ne[3] && dst.ne[2] % a.ne[2] == 0 && dst.ne[3] % a.ne[3] == 0,
          "along axes 2 and 3, the second operand must be a multiple of the first");
  const int64_t rows = dst.ne[1], share2 = dst.ne[2] / a.ne[2], share3 = dst.ne[3] / a.ne[3];
  Multiplier multiplier(node, a, b, dst);
  if (node.has(1) && &b == &node.src(1)) multiplier.share(node.buffers[1]);
  for (int64_t i3 = 0; i3 < a.ne[3]; ++i3) {
    for (int64_t i2 = 0; i2 < a.ne[2]; ++i2) {
      multiplier.add({0, i2, i3}, rows * share2 * share3, [&](int64_t i) {
        const Row r{i % rows, i2 * share2 + i / rows % share2, i3 * share3 + i / rows / share2};
        return Column{r, r};
      });
    }
  }
  multiplier.finish();
}

}  // namespace ggnb
