// Code objects: loaded into device memory and relocated, with their symbols.

#include <elf.h>

#include "driver.h"

constexpr uint32_t RELOCATION_ABSOLUTE = 3, RELOCATION_RELATIVE = 13;

// Whether one of a GPU's instruction sets suits the target ID in an image's metadata.
static bool runs(const Gpu &gpu, const std::string &image) {
  const std::string triple = "amdgcn-amd-amdhsa--";
  const size_t at = image.find(triple, image.find("amdhsa.target"));
  if (at == std::string::npos) return false;
  // A MessagePack string's length is in the byte before it: the low 5 bits, if it is short.
  const unsigned char before = image[at - 1];
  const size_t length = before >= 0xa0 ? before & 0x1f : before;
  const std::string id = image.substr(at + triple.size(), length - triple.size()) + ':';
  for (size_t start = id.find(':') + 1, end; start < id.size(); start = end + 1) {
    end = id.find(':', start);
    if (gpu.isas[0].find(id.substr(start, end - start)) == std::string::npos) return false;
  }
  for (const std::string &isa : gpu.isas)
    if (isa.substr(0, isa.find(':')) == id.substr(0, id.find(':'))) return true;
  return false;
}

template <class T>
static std::vector<T> table(const std::string &image, size_t at, size_t count) {
  std::vector<T> items(count);
  memcpy(items.data(), &image[at], count * sizeof(T));
  return items;
}

static void load(Executable &executable, const std::string &image) {
  const Elf64_Ehdr header = table<Elf64_Ehdr>(image, 0, 1)[0];
  const auto segments = table<Elf64_Phdr>(image, header.e_phoff, header.e_phnum);
  const auto sections = table<Elf64_Shdr>(image, header.e_shoff, header.e_shnum);
  size_t size = 0;
  for (const Elf64_Phdr &segment : segments)
    size = std::max(size, segment.p_vaddr + segment.p_memsz);
  const uint64_t agent = executable.agent, pool = agent * POOL_KINDS + COARSE;
  const uint64_t base = executable.base =
      add_region({Region::CODE, size, nullptr, pool, {agent}}, false);
  char *const bytes = resolve(agent, base, size);
  for (const Elf64_Phdr &segment : segments)
    if (segment.p_type == PT_LOAD)
      memcpy(bytes + segment.p_vaddr, &image[segment.p_offset], segment.p_filesz);

  std::vector<Elf64_Sym> symbols;
  for (const Elf64_Shdr &section : sections) {
    if (section.sh_type != SHT_DYNSYM) continue;
    symbols = table<Elf64_Sym>(image, section.sh_offset, section.sh_size / sizeof(Elf64_Sym));
    for (const Elf64_Sym &symbol : symbols) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_OBJECT) continue;
      const std::string name = &image[sections[section.sh_link].sh_offset + symbol.st_name];
      const bool kernel = name.size() > 3 && name.substr(name.size() - 3) == ".kd";
      executable.symbols[++driver().last_handle] = {name.substr(0, name.size() - (kernel ? 3 : 0)),
                                                    base + symbol.st_value, symbol.st_size, kernel};
    }
  }
  for (const Elf64_Shdr &section : sections) {
    if (section.sh_type != SHT_RELA) continue;
    for (const auto &[at, info, addend] :
         table<Elf64_Rela>(image, section.sh_offset, section.sh_size / sizeof(Elf64_Rela)))
      if (ELF64_R_TYPE(info) == RELOCATION_ABSOLUTE || ELF64_R_TYPE(info) == RELOCATION_RELATIVE)
        answer(bytes + at, base + symbols[ELF64_R_SYM(info)].st_value + addend);
  }
}

static Executable *executable_of(hsa_executable_t handle) {
  const auto found = driver().executables.find(handle.handle);
  return found == driver().executables.end() ? nullptr : &found->second;
}

const Symbol *kernel_at(uint64_t agent, uint64_t object) {
  for (const auto &[handle, executable] : driver().executables)
    for (const auto &[handle, symbol] : executable.symbols)
      if (executable.agent == agent && symbol.kernel && symbol.address == object) return &symbol;
  return nullptr;
}

hsa_status_t hsa_code_object_reader_create_from_memory(const void *code_object, size_t size,
                                                       hsa_code_object_reader_t *reader) {
  ENTER();
  REQUIRE(code_object && size > 0);
  *reader = {++driver().last_handle};
  driver().readers[reader->handle] = {(const char *)code_object, {(const char *)code_object, size}};
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t reader) {
  ENTER();
  REQUIRE(driver().readers.count(reader.handle));
  const auto &[buffer, original] = driver().readers[reader.handle];
  REQUIRE(memcmp(buffer, original.data(), original.size()) == 0);
  for (const auto &[handle, executable] : driver().executables)
    REQUIRE(executable.reader != reader.handle);
  driver().readers.erase(reader.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t profile,
                                       hsa_default_float_rounding_mode_t mode, const char *,
                                       hsa_executable_t *executable) {
  ENTER();
  REQUIRE(profile == HSA_PROFILE_BASE && mode == HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT);
  *executable = {++driver().last_handle};
  driver().executables[executable->handle] = {};
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t handle, hsa_agent_t agent,
                                                   hsa_code_object_reader_t reader, const char *,
                                                   hsa_loaded_code_object_t *) {
  ENTER();
  Executable *const executable = executable_of(handle);
  REQUIRE(executable && !executable->frozen && !executable->base);
  REQUIRE(gpu_of(agent.handle) && driver().readers.count(reader.handle));
  const std::string &image = driver().readers[reader.handle].second;
  const int version = image[EI_ABIVERSION] + 2;
  if (version > (setting("old") == "yes" ? 4 : 6)) return HSA_STATUS_ERROR_INVALID_CODE_OBJECT;
  if (!runs(*gpu_of(agent.handle), image)) return HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS;
  executable->agent = agent.handle;
  executable->reader = reader.handle;
  load(*executable, image);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t handle, const char *) {
  ENTER();
  REQUIRE(executable_of(handle) && !executable_of(handle)->frozen);
  executable_of(handle)->frozen = true;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_destroy(hsa_executable_t handle) {
  ENTER();
  REQUIRE(executable_of(handle));
  if (executable_of(handle)->base) remove_region(executable_of(handle)->base);
  driver().executables.erase(handle.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t handle, const char *name,
                                               const hsa_agent_t *agent,
                                               hsa_executable_symbol_t *out) {
  ENTER();
  const Executable *const executable = executable_of(handle);
  REQUIRE(executable && executable->frozen && agent && agent->handle == executable->agent);
  for (const auto &[handle, symbol] : executable->symbols)
    if (symbol.name + (symbol.kernel ? ".kd" : "") == name) return answer(out, handle);
  return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t handle,
                                            hsa_executable_symbol_info_t attribute, void *value) {
  ENTER();
  const Symbol *symbol = nullptr;
  for (const auto &[key, executable] : driver().executables)
    if (executable.symbols.count(handle.handle)) symbol = &executable.symbols.at(handle.handle);
  REQUIRE(symbol);
  if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_TYPE)
    return answer(value, symbol->kernel ? HSA_SYMBOL_KIND_KERNEL : HSA_SYMBOL_KIND_VARIABLE);
  REQUIRE(symbol->kernel == (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT));
  if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE)
    return answer(value, uint32_t(symbol->size));
  REQUIRE(symbol->kernel || attribute == HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS);
  return answer(value, symbol->address);
}
