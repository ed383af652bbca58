// Names the function at an address, from the symbol table of the file that it was loaded from.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ggnb {

// The executable, or a library.
struct Module {
  struct Symbol {
    uint64_t start, size;
    uint32_t name;
  };

  std::string path;
  bool has_lines = false;       // it has debug information, or names a file that has
  uint64_t size = 0, time = 0;  // of the file; its last change in nanoseconds
  std::vector<Symbol> symbols;  // functions, by address
  std::string names;

  // As the linker has it. Empty between symbols: in a stripped file the nearest one is another's.
  const char* function_at(uint64_t address) const;
};

struct Location {
  const Module* module;  // null if no module has the address
  uint64_t address;      // as in the module's file
};

// Asks the loader, so no lock may be held that a library's constructor could want.
struct Loaded {
  std::string name;
  uintptr_t bias = 0;
  std::vector<std::pair<uint64_t, std::string>> notes;  // by address; they hold the build's id
  bool found = false;

  static Loaded at(uintptr_t address);
};

class Symbols {
 public:
  Location locate(uintptr_t address, const Loaded& loaded);

 private:
  std::map<std::pair<std::string, uintptr_t>, Module> modules_;
};

std::string demangled(const char* symbol);

}  // namespace ggnb
