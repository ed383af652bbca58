// Attention with an online softmax. Each query has a lane, so no sum or maximum crosses lanes.
#include "simd/functions.h"
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {
namespace {

constexpr int kCellStep = 6, kValueStep = 4;  // what fits in registers
static_assert(Cells::kMost % kCellStep == 0);

template <int vectors>
class Step {
 public:
  Step(Attention& attention, const Cells& cells) : a_(attention), cells_(cells) {
    for (int cell = 0; cell < cells.count; cell += kCellStep) score(cell);
    for (int v = 0; v < vectors; ++v) weigh(v);
    int64_t at = 0;
    for (; !a_.guarded && at + kValueStep <= a_.value_size; at += kValueStep) {
      mix<kValueStep, false>(at);
    }
    for (; at < a_.value_size; ++at) mix<1, true>(at);
  }

 private:
  void score(int first) {
    const float* keys[kCellStep];
    for (int c = 0; c < kCellStep; ++c)
      keys[c] = cells_.keys[first + c < cells_.count ? first + c : 0];
    Floats sum[kCellStep][vectors] = {};
    const float* q = a_.q;
    for (int64_t k = 0, size = a_.key_size; k < size; ++k, q += kTile) {
      GGNB_UNROLL
      for (int c = 0; c < kCellStep; ++c) {
        GGNB_UNROLL
        for (int v = 0; v < vectors; ++v) {
          sum[c][v] = fma(splat(keys[c][k]), load<Floats>(q + v * kLanes), sum[c][v]);
        }
      }
    }
    GGNB_UNROLL
    for (int c = 0; c < kCellStep; ++c) {
      GGNB_UNROLL
      for (int v = 0; v < vectors; ++v) shares_[first + c][v] = sum[c][v] * a_.scale;
    }
  }

  // Turns scores into exp(score - top), under the new top.
  void weigh(int v) {
    Floats terms[Cells::kMost];
    for (int first = 0; first <= cells_.column[cells_.count - 1]; first += kLanes) {
      Floats square[kLanes];
      GGNB_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = load<Floats>(&cells_.terms[v * kLanes + lane][first]);
      }
      transpose(square);
      GGNB_UNROLL
      for (int i = 0; i < kLanes; ++i) terms[first + i] = square[i];
    }
    const Floats old_top = load<Floats>(a_.top + v * kLanes);
    Floats top = old_top;
    for (int cell = 0; cell < cells_.count; ++cell) {
      const Floats term = terms[cells_.column[cell]];
      Floats score = shares_[cell][v];
      if (a_.softcap != 0) score = a_.softcap * tanh(score / a_.softcap);
      visible_[cell][v] = term != -INFINITY;
      shares_[cell][v] = visible_[cell][v] ? score + term : term;
      top = max(shares_[cell][v], top);
    }
    Floats total = {};
    for (int cell = 0; cell < cells_.count; ++cell) {
      total += shares_[cell][v] = exp(shares_[cell][v] - top);
    }
    fading_[v] = exp(old_top - top);
    store(a_.top + v * kLanes, top);
    store(a_.total + v * kLanes, fma(load<Floats>(a_.total + v * kLanes), fading_[v], total));
  }

  template <int width, bool guarded>
  void mix(int64_t at) {
    Floats sum[width][vectors] = {};
    for (int cell = 0; cell < cells_.count; ++cell) {
      const float* values = cells_.values[cell] + at;
      GGNB_UNROLL
      for (int i = 0; i < width; ++i) {
        GGNB_UNROLL
        for (int v = 0; v < vectors; ++v) {
          Floats value = splat(values[i]);
          if (guarded) value = Floats(Ints(value) & visible_[cell][v]);
          sum[i][v] = fma(value, shares_[cell][v], sum[i][v]);
        }
      }
    }
    GGNB_UNROLL
    for (int i = 0; i < width; ++i) {
      GGNB_UNROLL
      for (int v = 0; v < vectors; ++v) {
        float* mixed = a_.mixed + (at + i) * kTile + v * kLanes;
        store(mixed, fma(load<Floats>(mixed), fading_[v], sum[i][v]));
      }
    }
  }

  Attention& a_;
  const Cells& cells_;
  Floats shares_[Cells::kMost][vectors], fading_[vectors];
  Ints visible_[Cells::kMost][vectors];
};

}  // namespace

void attend(Attention& attention, const Cells& cells) {
  if (attention.queries > kLanes) {
    Step<2>{attention, cells};
  } else {
    Step<1>{attention, cells};
  }
}

}  // namespace ggnb::GGNB_TARGET
