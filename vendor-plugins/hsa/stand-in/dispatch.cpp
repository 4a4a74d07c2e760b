// What a dispatch packet must hold, and what stands for running its kernel.

#include <dlfcn.h>

#include "driver.h"

// The start of a kernel descriptor.
struct Descriptor {
  uint32_t group_bytes, private_bytes, kernarg_bytes;
};

constexpr uint32_t HW_EXCEPTION_EVENT = 1;
constexpr size_t HOST_KERNEL_ARGUMENTS = 6;

static bool stop(Guard &guard, Ring &ring, hsa_status_t status) {
  ring.stopped = true;
  guard.unlock();
  ring.on_error(status, &ring.descriptor.hsa_queue, ring.data);
  guard.lock();
  return false;
}

static std::string numbers(const std::vector<uint64_t> &values) {
  std::string text;
  for (const uint64_t value : values) text += (text.empty() ? "" : ",") + std::to_string(value);
  return '[' + text + ']';
}

// Why the hardware would refuse a dispatch or run it wrongly, or null.
static const char *flaw(uint64_t agent, const Packet &packet) {
  if (!kernel_at(agent, packet.kernel_object)) return "it names no kernel of this agent";
  const auto &kernel = *(Descriptor *)resolve(agent, packet.kernel_object, sizeof(Descriptor));
  const uint64_t threads[] = {packet.workgroup_size_x, packet.workgroup_size_y,
                              packet.workgroup_size_z};
  const uint64_t grid[] = {packet.grid_size_x, packet.grid_size_y, packet.grid_size_z};
  if (packet.setup < 1 || packet.setup > 3 || packet.reserved0 || packet.reserved2)
    return "bad setup";
  for (int axis = 0; axis < 3; axis++) {
    if (!threads[axis] || !grid[axis] || grid[axis] % threads[axis]) return "a partial work-group";
    if (axis >= packet.setup && grid[axis] != 1) return "a size in an unused dimension";
  }
  if (threads[0] * threads[1] * threads[2] > MAX_THREADS) return "too many threads";
  if (packet.group_segment_size < kernel.group_bytes || packet.group_segment_size > GROUP_BYTES)
    return "a bad group segment";
  if (packet.private_segment_size < kernel.private_bytes) return "too small a private segment";
  for (const uint32_t fence :
       {HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE, HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE})
    if (field(packet.header, fence, 2) != HSA_FENCE_SCOPE_SYSTEM)
      return "copies would see stale data";
  const uint64_t kernargs = uint64_t(packet.kernarg_address);
  if (kernargs % 16 || !region_at(kernargs) || !resolve(agent, kernargs, kernel.kernarg_bytes) ||
      region_at(kernargs)->second.pool != CPU * POOL_KINDS + KERNARG)
    return "its arguments are not in aligned kernarg memory that the agent reaches";
  return nullptr;
}

// A kernel cannot run here, but a host function of the same name can, on the memory's real bytes.
static void run_on_host(Guard &guard, uint64_t agent, const std::string &name,
                        std::vector<uint64_t> words) {
  if (setting("host_kernels").empty()) return;
  void *const library = dlopen(setting("host_kernels").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return void(violation("cannot load the host kernels"));
  const auto kernel = (void (*)(...))dlsym(library, name.c_str());
  words.resize(HOST_KERNEL_ARGUMENTS);
  for (uint64_t &word : words)
    if (region_at(word)) word = uint64_t(resolve(agent, word, 1));
  guard.unlock();
  if (kernel) kernel(words[0], words[1], words[2], words[3], words[4], words[5]);
  guard.lock();
}

bool dispatch(Guard &guard, Ring &ring, const Packet &packet) {
  if (ring.stopped) return false;
  const uint64_t agent = ring.agent;
  if (const char *const why = flaw(agent, packet))
    return stop(guard, ring, violation(std::string("a dispatch is wrong: ") + why));
  if (take_fault("trap")) return stop(guard, ring, HSA_STATUS_ERROR_EXCEPTION);
  if (take_fault("memory"))
    return raise_event(guard, agent, HSA_AMD_GPU_MEMORY_FAULT_EVENT, 0xbad000);
  if (take_fault("reset")) return raise_event(guard, agent, HW_EXCEPTION_EVENT, 0);

  const auto &kernel = *(Descriptor *)resolve(agent, packet.kernel_object, sizeof(Descriptor));
  std::vector<uint64_t> words((kernel.kernarg_bytes + 7) / 8), environment;
  memcpy(words.data(), packet.kernarg_address, kernel.kernarg_bytes);
  if (!words.empty() && region_at(words[0]) && resolve(agent, words[0], 16)) {
    uint64_t *const found = (uint64_t *)resolve(agent, words[0], 16);
    const auto *const buffer = region_at(found[1]);
    environment = {found[0], buffer ? buffer->first + buffer->second.size - found[1] : 0};
    // Kernels change the counters.
    found[0] = ~0ull;
  }
  const std::string name = kernel_at(agent, packet.kernel_object)->name;
  driver().dispatches.push_back(
      "{\"kernel\":\"" + name + "\",\"queue\":" + std::to_string(uint64_t(&ring.descriptor)) +
      ",\"threads\":" +
      numbers({packet.workgroup_size_x, packet.workgroup_size_y, packet.workgroup_size_z}) +
      ",\"grid\":" + numbers({packet.grid_size_x, packet.grid_size_y, packet.grid_size_z}) +
      ",\"group_bytes\":" + std::to_string(packet.group_segment_size) +
      ",\"private_bytes\":" + std::to_string(packet.private_segment_size) +
      ",\"arguments\":" + numbers(words) + ",\"environment\":" + numbers(environment) + '}');
  if (take_fault("hang")) return false;
  run_on_host(guard, agent, name, words);
  return true;
}
