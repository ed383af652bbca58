#include "core/program.h"

#include <atomic>
#include <chrono>
#include <unordered_map>
#include <utility>

namespace ggnb {
namespace {

// Rounds up by at most a quarter, so that buffers of nearly one size can take turns in a slot.
int64_t size_class(int64_t bytes) {
  int64_t step = 64;
  while (step * 8 < bytes) step *= 2;
  return round_up(bytes, step);
}

template <class Action>
void blaming(int64_t step, const Action& action) {
  try {
    action();
  } catch (const Failure& failure) {
    throw StepFailure{step, failure.what(), std::nullopt};
  } catch (const BadIndex& index) {
    throw StepFailure{step, "an index is out of range", index};
  } catch (const std::length_error&) {
    throw std::bad_alloc();
  }
}

// A new buffer's bytes before its kernel runs: those of `old`, or zeros.
void initialise(uint8_t* buffer, const uint8_t* old, int64_t size, Team& team) {
  constexpr int64_t kPiece = 1 << 18;
  team.for_each(ceil_div(size, kPiece), [&](int64_t piece) {
    const int64_t first = piece * kPiece, count = std::min(kPiece, size - first);
    old ? std::memcpy(buffer + first, old + first, count) : std::memset(buffer + first, 0, count);
  });
}

}  // namespace

// Keeps one spare allocation for each slot, since touching fresh pages takes longer than most
// kernels. It takes no lock, so a fork cannot leave one held.
class Program::Slots : public std::enable_shared_from_this<Slots> {
 public:
  explicit Slots(std::vector<int64_t> sizes) : sizes_(std::move(sizes)), spares_(sizes_.size()) {}
  ~Slots() {
    for (size_t slot = 0; slot < sizes_.size(); ++slot) std::free(exchange(slot, nullptr));
  }

  std::vector<std::shared_ptr<uint8_t>> take_all() {
    int64_t total = 0;
    for (const int64_t size : sizes_) require_memory(total += size);
    std::vector<std::shared_ptr<uint8_t>> taken;
    taken.reserve(sizes_.size());
    for (size_t slot = 0; slot < sizes_.size(); ++slot) {
      uint8_t* memory = exchange(slot, nullptr);
      if (!memory) memory = allocate(sizes_[slot]).release();
      taken.emplace_back(memory, [slot, home = weak_from_this()](uint8_t* used) {
        const auto slots = home.lock();
        const bool wanted = slots && all_spare + slots->sizes_[slot] <= installed_memory() / 16;
        std::free(wanted ? slots->exchange(slot, used) : used);
      });
    }
    return taken;
  }

 private:
  uint8_t* exchange(size_t slot, uint8_t* memory) {
    uint8_t* old = spares_[slot].exchange(memory);
    all_spare += sizes_[slot] * ((memory != nullptr) - (old != nullptr));
    return old;
  }

  static inline std::atomic<int64_t> all_spare{0};  // bytes, over all programs
  std::vector<int64_t> sizes_;
  std::vector<std::atomic<uint8_t*>> spares_;
};

Program::Program(std::vector<int64_t> given, std::vector<Step> steps) : given_(std::move(given)) {
  steps_.reserve(steps.size());
  for (Step& step : steps) {
    blaming(steps_.size(), [&] {
      check(step);
      const Kernel* kernel = &Kernel::find(step.op);
      steps_.push_back({std::move(step), kernel, -1});
    });
  }
  place();
}

void Program::check(const Step& step) const {
  const auto capacity = [&](int64_t buffer) {
    const int64_t given = given_.size(), made = steps_.size();
    require(buffer >= 0 && buffer < given + made, "an operand does not exist yet");
    return buffer < given ? given_[buffer] : steps_[buffer - given].capacity;
  };
  step.layout.check(step.capacity);
  require(step.over == -1 || capacity(step.over) == step.capacity,
          "a write cannot change its buffer's size");
  require(step.sources.size() <= kMaxSources, "there are too many operands");
  for (const auto& source : step.sources) {
    if (source) source->layout.check(capacity(source->buffer));
  }
}

bool Program::can_write_in_place(const Placed& step) const {
  for (int slot = 0; slot < static_cast<int>(step.sources.size()); ++slot) {
    const auto& source = step.sources[slot];
    if (source && source->buffer == step.over && slot != step.kernel->target) return false;
  }
  return true;
}

// Gives each step a slot. A buffer that is not kept frees its slot after its last reader.
void Program::place() {
  const int64_t given = given_.size(), count = steps_.size();
  std::vector<int64_t> last_use(count);
  for (int64_t i = 0; i < count; ++i) {
    last_use[i] = i;
    if (steps_[i].over >= given) last_use[steps_[i].over - given] = i;
    for (const auto& source : steps_[i].sources) {
      if (source && source->buffer >= given) last_use[source->buffer - given] = i;
    }
  }

  std::vector<int64_t> sizes;
  std::unordered_map<int64_t, std::vector<int64_t>> vacant;  // slots by size
  for (int64_t i = 0; i < count; ++i) {
    Placed& step = steps_[i];
    // The slot of a buffer whose life ends here, once; otherwise -1.
    const auto vacate = [&](int64_t buffer) -> int64_t {
      const int64_t maker = buffer - given;
      if (maker < 0 || steps_[maker].kept || last_use[maker] != i) return -1;
      last_use[maker] = -1;
      return steps_[maker].slot;
    };
    const auto release = [&](int64_t buffer) {
      if (const int64_t slot = vacate(buffer); slot >= 0) vacant[sizes[slot]].push_back(slot);
    };

    if (can_write_in_place(step)) step.slot = vacate(step.over);
    if (step.slot < 0) {
      const int64_t size = step.kept ? step.capacity : size_class(step.capacity);
      if (auto& slots = vacant[size]; !slots.empty()) {
        step.slot = slots.back();
        slots.pop_back();
      } else {
        step.slot = sizes.size();
        sizes.push_back(size);
      }
    }
    for (const auto& source : step.sources) {
      if (source) release(source->buffer);
    }
    release(step.over);
    release(given + i);
  }
  slots_ = std::make_shared<Slots>(std::move(sizes));
}

std::vector<Result> Program::run(const std::vector<Span>& given, bool rounding, Team& team) const {
  require(given.size() == given_.size(), "the number of buffers is wrong");
  std::vector<const uint8_t*> buffers;
  for (size_t i = 0; i < given.size(); ++i) {
    require(given[i].size >= given_[i], "a buffer is smaller than its tensor");
    buffers.push_back(given[i].data);
  }
  const auto memory = slots_->take_all();
  std::vector<Result> results;
  results.reserve(steps_.size());
  Memo memo;
  auto start = std::chrono::steady_clock::now();
  for (const Placed& step : steps_) {
    uint8_t* buffer = memory[step.slot].get();
    Node node{step.layout.over(buffer), {}, step.params, rounding, team, memo, {}};
    for (size_t slot = 0; slot < step.sources.size(); ++slot) {
      if (const auto& source = step.sources[slot]) {
        node.sources[slot] = source->layout.over(buffers[source->buffer]);
        node.buffers[slot] = source->buffer;
      }
    }
    const uint8_t* old = step.over < 0 ? nullptr : buffers[step.over];
    const bool filled = node.dst.contiguous() && step.kernel->target < 0 &&
                        bytes_of(node.dst.type, node.dst.size()) == step.capacity;
    if (old ? old != buffer : !filled) initialise(buffer, old, step.capacity, team);
    if (node.dst.size() > 0) {
      team.in_order = !filled && node.dst.may_overlap();
      blaming(results.size(), [&] { step.kernel->run(node); });
    }
    buffers.push_back(buffer);

    const auto end = std::chrono::steady_clock::now();
    const std::chrono::duration<double> seconds = end - std::exchange(start, end);
    results.push_back({step.kept ? memory[step.slot] : nullptr, step.capacity, seconds.count()});
    team.check_in();
  }
  return results;
}

}  // namespace ggnb
