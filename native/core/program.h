// A graph's steps, checked once and given memory once, to be run many times.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/kernel.h"

namespace ggnb {

// Buffers are numbered: the given ones first, then one for each step.
struct Operand {
  int64_t buffer;
  Layout layout;
};

struct Step {
  std::string op;
  std::array<int32_t, kParamSlots> params;
  std::vector<std::optional<Operand>> sources;
  Layout layout;     // of the result
  int64_t capacity;  // of its buffer
  int64_t over;      // the buffer that its own starts as a copy of, or -1
  bool kept;
};

// Thrown when a step is refused or its kernel fails.
struct StepFailure {
  int64_t step;
  std::string message;
  std::optional<BadIndex> index;
};

struct Span {
  const uint8_t* data;
  int64_t size;
};

// What a run made of one step. Dropping the buffer hands its memory to the program's next run.
struct Result {
  std::shared_ptr<uint8_t> buffer;  // null unless the step is kept
  int64_t size;
  double seconds;
};

class Program {
 public:
  // `given` has the size of each given buffer.
  Program(std::vector<int64_t> given, std::vector<Step> steps);

  // Never writes to `given`. Several threads may run one program at once.
  std::vector<Result> run(const std::vector<Span>& given, bool rounding, Team& team) const;

 private:
  class Slots;
  struct Placed : Step {
    const Kernel* kernel;
    int64_t slot;  // the memory that its buffer is in
  };

  void check(const Step& step) const;
  void place();
  bool can_write_in_place(const Placed& step) const;

  std::vector<int64_t> given_;
  std::vector<Placed> steps_;
  std::shared_ptr<Slots> slots_;
};

}  // namespace ggnb
