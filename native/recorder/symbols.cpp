#include "symbols.h"

#include <cxxabi.h>
#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>
#include <string_view>

#include "io.h"

namespace ggnb {
namespace {

using Segment = ElfW(Phdr);
using Section = ElfW(Shdr);
using Owned = std::unique_ptr<char, void (*)(void*)>;

class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : file_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (file_.fd < 0 || fstat(file_.fd, &status) != 0) status = {};
  }

  // Empty if the file does not have all of it.
  template <class T>
  std::vector<T> items(uint64_t offset, uint64_t count) const {
    if (count > static_cast<uint64_t>(status.st_size) / sizeof(T)) return {};
    std::vector<T> found(count);
    if (!read_at(file_.fd, found.data(), count * sizeof(T), offset)) return {};
    return found;
  }

  std::string text(uint64_t offset, uint64_t size) const {
    const std::vector<char> bytes = items<char>(offset, size);
    return {bytes.begin(), bytes.end()};
  }

  struct stat status;

 private:
  Descriptor file_;
};

// False if the file has been rebuilt since it was loaded.
bool is_same_build(const ElfFile& file, const ElfW(Ehdr) & header, const Loaded& loaded) {
  std::vector<std::pair<uint64_t, std::string>> notes;
  for (const Segment& segment : file.items<Segment>(header.e_phoff, header.e_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    notes.emplace_back(segment.p_vaddr, file.text(segment.p_offset, segment.p_filesz));
  }
  return notes == loaded.notes;
}

void read_symbols(const ElfFile& file, const std::vector<Section>& sections, Module& module) {
  const Section* table = nullptr;
  for (const Section& section : sections) {
    if (section.sh_type == SHT_SYMTAB || (section.sh_type == SHT_DYNSYM && !table))
      table = &section;
  }
  if (!table || table->sh_link >= sections.size()) return;
  module.names = file.text(sections[table->sh_link].sh_offset, sections[table->sh_link].sh_size);
  using Entry = ElfW(Sym);
  for (const Entry& entry : file.items<Entry>(table->sh_offset, table->sh_size / sizeof(Entry))) {
    const bool is_function = ELF64_ST_TYPE(entry.st_info) == STT_FUNC && entry.st_shndx;
    if (is_function && entry.st_size && entry.st_name < module.names.size()) {
      module.symbols.push_back({entry.st_value, entry.st_size, entry.st_name});
    }
  }
  std::stable_sort(module.symbols.begin(), module.symbols.end(),
                   [](const auto& a, const auto& b) { return a.start < b.start; });
}

Module read_module(const Loaded& loaded) {
  const std::string name = loaded.name.empty() ? "/proc/self/exe" : loaded.name;
  const Owned real(realpath(name.c_str(), nullptr), std::free);
  const ElfFile file(name);
  Module module;
  module.path = real ? real.get() : name;
  module.size = file.status.st_size;
  module.time = file.status.st_mtim.tv_sec * 1'000'000'000ull + file.status.st_mtim.tv_nsec;
  const std::vector<ElfW(Ehdr)> header = file.items<ElfW(Ehdr)>(0, 1);
  if (header.empty() || std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) != 0) return module;
  if (!is_same_build(file, header[0], loaded)) return module;
  const std::vector<Section> sections = file.items<Section>(header[0].e_shoff, header[0].e_shnum);
  read_symbols(file, sections, module);
  // No graph is built in the C library, and unpacking its debug information takes a while.
  if (!real || module.path.find("/libc.so") != std::string::npos) return module;
  if (header[0].e_shstrndx >= sections.size()) return module;
  const Section& titles = sections[header[0].e_shstrndx];
  const std::string text = file.text(titles.sh_offset, titles.sh_size);
  for (const Section& section : sections) {
    const std::string_view title = section.sh_name < text.size() ? &text[section.sh_name] : "";
    module.has_lines |= title == ".debug_line" || title == ".gnu_debuglink";
  }
  return module;
}

}  // namespace

const char* Module::function_at(uint64_t address) const {
  auto next = std::upper_bound(symbols.begin(), symbols.end(), address,
                               [](uint64_t at, const Symbol& symbol) { return at < symbol.start; });
  if (next == symbols.begin() || address - next[-1].start >= next[-1].size) return "";
  return &names[next[-1].name];
}

Loaded Loaded::at(uintptr_t address) {
  std::pair<uintptr_t, Loaded> search = {address, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        auto& [wanted, loaded] = *static_cast<decltype(search)*>(data);
        const std::vector<Segment> segments(info->dlpi_phdr, info->dlpi_phdr + info->dlpi_phnum);
        for (const Segment& segment : segments) {
          const uintptr_t within = wanted - info->dlpi_addr - segment.p_vaddr;
          loaded.found |= segment.p_type == PT_LOAD && within < segment.p_memsz;
        }
        if (!loaded.found) return 0;
        loaded.name = info->dlpi_name;
        loaded.bias = info->dlpi_addr;
        for (const Segment& segment : segments) {
          if (segment.p_type != PT_NOTE) continue;
          const char* start = reinterpret_cast<const char*>(info->dlpi_addr + segment.p_vaddr);
          loaded.notes.emplace_back(segment.p_vaddr, std::string(start, segment.p_filesz));
        }
        return 1;
      },
      &search);
  return search.second;
}

Location Symbols::locate(uintptr_t address, const Loaded& loaded) {
  if (!loaded.found) return {nullptr, 0};
  auto [entry, is_new] = modules_.try_emplace({loaded.name, loaded.bias});
  if (is_new) entry->second = read_module(loaded);
  return {&entry->second, address - loaded.bias};
}

std::string demangled(const char* symbol) {
  if (std::strncmp(symbol, "_Z", 2) != 0) return symbol;  // or `f` would become `float`
  const Owned name(abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

}  // namespace ggnb
