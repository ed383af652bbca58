// Which nodes `keep=` and `layers=` choose.
#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "graph.h"

namespace ggnb {
namespace {

// The number that `text` starts with, or -1.
int leading_number(std::string_view text) {
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return std::max(number, -1);
}

// "Qcur-3", "cache_k_l3 (view)" and "blk.3.attn_q.weight" are all of layer 3.
int layer_in_name(std::string_view name) {
  name = name.substr(0, name.find(" ("));
  if (size_t mark = name.find("blk."); mark != name.npos) {
    return leading_number(name.substr(mark + 4));
  }
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  const bool marked =
      digits >= 2 && (name[digits - 1] == '-' || name.substr(digits - 2, 2) == "_l");
  return marked ? leading_number(name.substr(digits)) : -1;
}

bool is_unnamed(std::string_view name) {
  return name.empty() || name[0] == ' ' || name.substr(0, 5) == "node_";
}

// A node that has no name of its own is of the latest layer among its sources.
std::vector<int> layers_of(Table& table) {
  std::vector<int> layers;
  for (int i = 0; i < table.size(); ++i) layers.push_back(layer_in_name(name_of(table[i].tensor)));
  for (int i = 0; i < table.nodes(); ++i) {
    if (layers[i] >= 0 || !is_unnamed(name_of(table[i].tensor))) continue;
    for (int source : table[i].src) {
      if (source >= 0) layers[i] = std::max(layers[i], layers[table.behind(source)]);
    }
  }
  return layers;
}

bool matches(const std::vector<std::string>& patterns, const Entry& entry, int index) {
  std::string name(name_of(entry.tensor));
  if (name.empty()) name = "node_" + std::to_string(index);
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return pattern == name || fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
  });
}

}  // namespace

void select(Table& table, const Options& options) {
  if (options.mode == Mode::kStructure) return;
  const std::vector<int> layers = options.layers ? layers_of(table) : std::vector<int>();
  // Choices are made by root: a view has its root's values, and a write those of earlier writes.
  std::vector<bool> wanted(table.size());
  auto want = [&](int index) { wanted[table[table.behind(table[index].root)].root] = true; };
  for (int i = 0; i < table.nodes(); ++i) {
    if (table[i].tensor->flags & kOutput || i == table.nodes() - 1) want(i);
    if (options.layers && (layers[i] < 0 || !contains(*options.layers, layers[i]))) continue;
    if (options.keep && !matches(*options.keep, table[i], i)) continue;
    want(i);
    // With its inputs, every node of a whole layer can be replayed.
    for (int source : table[i].src) {
      if (!options.keep && source >= 0) want(source);
    }
  }
  for (int i = 0; i < table.nodes(); ++i)
    table[i].kept = table[i].computes && !table[i].split && wanted[table[i].root];
}

}  // namespace ggnb
