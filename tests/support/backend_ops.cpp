// Runs a sample of ggml's test-backend-ops on the CPU: of each op, the cases that are small enough,
// evenly spaced. Usage: backend_ops CASES_PER_OP [OP]. It prints each case that ran.
#define main backend_ops_main
#include "test-backend-ops.cpp"
#undef main

#include <map>

namespace {

constexpr int64_t kMostElements = 300000;  // in all of a case's tensors together

// The case's op, or nothing if it is too large or the CPU lacks it.
std::string sampled_op(test_case& test, ggml_backend_t cpu) {
  const ggml_init_params room{ggml_tensor_overhead() * 4096 + ggml_graph_overhead(), nullptr, true};
  const ggml_context_ptr context(ggml_init(room));
  test.mode = MODE_SUPPORT;
  test.gf = ggml_new_graph(context.get());
  ggml_tensor* out =
      test.build_graph(context.get(), test.use_weight_context() ? context.get() : nullptr);
  int64_t elements = 0;
  for (auto* t = ggml_get_first_tensor(context.get()); t;
       t = ggml_get_next_tensor(context.get(), t)) {
    if (!ggml_backend_supports_op(cpu, t)) return "";
    if (!t->view_src) elements += ggml_nelements(t);
  }
  return elements <= kMostElements ? test.op_desc(out) : "";
}

}  // namespace

int main(int count, char** arguments) {
  ggml_backend_load_all();
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  auto* registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu.get()));
  reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"))(cpu.get(), 1);

  const auto tests = make_test_cases_eval();
  std::map<std::string, std::vector<test_case*>> by_op;
  for (const auto& test : tests) by_op[sampled_op(*test, cpu.get())].push_back(test.get());
  for (const auto& [op, cases] : by_op) {
    if (op.empty() || (count > 2 && op != arguments[2])) continue;
    const size_t taken = std::min<size_t>(cases.size(), std::stoul(arguments[1]));
    for (size_t i = 0; i < taken; ++i) {
      test_case& test = *cases[i * cases.size() / taken];
      if (test.eval(cpu.get(), cpu.get(), nullptr, nullptr) != test_status_t::OK) continue;
      std::printf("case %s(%s)\n", op.c_str(), test.vars().c_str());
    }
  }
}
