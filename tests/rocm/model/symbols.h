// Lists the symbols of an ELF image.
#pragma once

#include <elf.h>

namespace model {

template <class Visit> void for_each_symbol(const void* image, Visit visit) {
  const char* const bytes = static_cast<const char*>(image);
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(bytes + header->e_shoff);
  for (const auto* table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    const char* names = bytes + sections[table->sh_link].sh_offset;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(bytes + table->sh_offset);
    for (unsigned long i = 0; i < table->sh_size / sizeof *symbols; ++i)
      visit(names + symbols[i].st_name, symbols[i]);
  }
}

}  // namespace model
