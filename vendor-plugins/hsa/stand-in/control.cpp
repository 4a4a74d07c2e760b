// How tests steer the stand-in, and what it tells them. `../src/lib.rs` lists the settings.

#include <cstdio>
#include <cstdlib>

#include "driver.h"

static void apply(Driver &state, const std::string &text) {
  for (size_t start = 0; start < text.size();) {
    const size_t equals = text.find('=', start),
                 end = std::min(text.find('\n', start), text.size());
    state.settings[text.substr(start, equals - start)] = text.substr(equals + 1, end - equals - 1);
    start = end + 1;
  }
}

Driver &driver() {
  static Driver *const state = [] {
    Driver *const fresh = new Driver;
    if (const char *const text = getenv("HSA_STAND_IN")) apply(*fresh, text);
    return fresh;
  }();
  return *state;
}

std::string setting(const std::string &name, const std::string &fallback) {
  const auto found = driver().settings.find(name);
  return found == driver().settings.end() ? fallback : found->second;
}

hsa_status_t violation(const std::string &what, hsa_status_t status) {
  fprintf(stderr, "HSA stand-in: %s\n", what.c_str());
  driver().violations.push_back('"' + what + '"');
  return status;
}

hsa_status_t enter(const std::string &function) {
  Driver &state = driver();
  state.calls[function]++;
  // A forked child has none of the driver's mappings.
  if (getpid() != state.process) abort();
  if (!state.open && function != "hsa_init")
    return violation(function + " before hsa_init", HSA_STATUS_ERROR_NOT_INITIALIZED);
  // These use static objects of ROCr's, which are destroyed before the program's own exit handlers.
  if (state.exiting && (function == "hsa_init" || function == "hsa_queue_create" ||
                        function.find("_isa") != std::string::npos))
    return violation(function + " after the library's destructors");
  const std::string doomed = setting("fail");
  if (doomed != function && doomed != "*") return HSA_STATUS_SUCCESS;
  const int skip = std::stoi(setting("skip", "0"));
  state.settings["skip"] = std::to_string(std::max(skip - 1, 0));
  if (skip > 0) return HSA_STATUS_SUCCESS;
  state.settings.erase("fail");
  state.failed_call = function;
  return hsa_status_t(std::stoi(setting("status", "0x1000"), nullptr, 0));
}

static std::string joined(const std::vector<std::string> &items) {
  std::string text;
  for (const std::string &item : items) text += (text.empty() ? "" : ",") + item;
  return text;
}

static std::string counts(const std::map<std::string, unsigned> &by_name) {
  std::vector<std::string> items;
  for (const auto &[name, count] : by_name)
    if (count > 0) items.push_back('"' + name + "\":" + std::to_string(count));
  return '{' + joined(items) + '}';
}

static std::string report() {
  const Driver &state = driver();
  std::map<std::string, unsigned> live = {
      {"signals", state.signals.size()},         {"queues", live_queues()},
      {"executables", state.executables.size()}, {"readers", state.readers.size()},
      {"operations", state.pending.size()},
  };
  for (const auto &[base, region] : state.regions)
    if (region.live && region.kind != Region::CODE)
      live[region.kind == Region::LOCK ? "locks" : "allocations"]++;
  return "{\"violations\":[" + joined(state.violations) + "],\"live\":" + counts(live) +
         ",\"calls\":" + counts(state.calls) + ",\"waits\":" + counts(state.waits) +
         ",\"failed_call\":\"" + state.failed_call +
         "\",\"dispatches\":[" + joined(state.dispatches) + "],\"copies\":[" +
         joined(state.copies) + "]}";
}

extern "C" void hsa_stand_in_set(const char *settings) {
  Guard guard(driver().mutex);
  apply(driver(), settings);
}

// The caller frees the text.
extern "C" char *hsa_stand_in_report() {
  Guard guard(driver().mutex);
  return strdup(report().c_str());
}

// Runs where ROCr's static destructors do: before the exit handlers that were there at its loading.
static struct Statics {
  ~Statics() {
    Guard guard(driver().mutex);
    driver().exiting = true;
  }
} statics;

// Runs after all exit handlers.
__attribute__((destructor)) static void write_report() {
  Guard guard(driver().mutex);
  if (FILE *const file = fopen(setting("report").c_str(), "w")) {
    fputs(report().c_str(), file);
    fclose(file);
  }
}
