// Allocations, locks, who may reach them, and copies and fills.

#include <sys/mman.h>

#include "driver.h"

constexpr size_t PAGE = 4096;
// New memory holds this at its start, so that nothing relies on zeros.
constexpr int POISON = 0xa5;
constexpr size_t POISONED_BYTES = 2 << 20;

static char *reserve(size_t size, int protection) {
  return (char *)mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                      0);
}

uint64_t add_region(Region region, bool host_visible) {
  const size_t in_page = uint64_t(region.bytes) % PAGE;
  if (!region.bytes) region.bytes = reserve(region.size, PROT_READ | PROT_WRITE);
  const char *const base =
      host_visible ? region.bytes : reserve(in_page + region.size, PROT_NONE) + in_page;
  driver().regions.emplace(uint64_t(base), region);
  return uint64_t(base);
}

void remove_region(uint64_t base) {
  Region &region = driver().regions.at(base);
  region.live = false;
  if (region.kind != Region::LOCK)
    mmap(region.bytes, region.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

std::pair<const uint64_t, Region> *region_at(uint64_t address) {
  auto found = driver().regions.upper_bound(address);
  if (found == driver().regions.begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &*found : nullptr;
}

char *resolve(uint64_t agent, uint64_t address, size_t size) {
  const auto *const found = region_at(address);
  if (!found) return gpu_of(agent)->xnack() ? (char *)address : nullptr;
  const auto &[base, region] = *found;
  const bool reachable = region.live && region.agents.count(agent);
  return reachable && size <= base + region.size - address ? region.bytes + (address - base)
                                                           : nullptr;
}

static Region *live_region_from(const void *base) {
  const auto found = driver().regions.find(uint64_t(base));
  return found != driver().regions.end() && found->second.live ? &found->second : nullptr;
}

static std::pair<const uint64_t, Region> *lock_from(const void *host) {
  for (auto &entry : driver().regions)
    if (entry.second.live && entry.second.kind == Region::LOCK && entry.second.bytes == host)
      return &entry;
  return nullptr;
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
                                          void **ptr) {
  ENTER();
  REQUIRE(size > 0 && flags == 0 && allocates(pool.handle));
  if (size > pool_size(pool.handle)) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  const uint64_t owner = pool.handle / POOL_KINDS;
  Gpu *const gpu = gpu_of(owner);
  if (gpu && gpu->used + size > pool_size(pool.handle)) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  if (gpu) gpu->used += size;
  *ptr = (void *)add_region({Region::ALLOCATION, size, nullptr, pool.handle, {owner}}, !gpu);
  memset(live_region_from(*ptr)->bytes, POISON, std::min(size, POISONED_BYTES));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void *ptr) {
  ENTER();
  const Region *const region = live_region_from(ptr);
  REQUIRE(region && region->kind == Region::ALLOCATION);
  if (Gpu *const gpu = gpu_of(region->pool / POOL_KINDS)) gpu->used -= region->size;
  remove_region(uint64_t(ptr));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t num_agents, const hsa_agent_t *agents,
                                         const uint32_t *flags, const void *ptr) {
  ENTER();
  Region *const region = live_region_from(ptr);
  REQUIRE(num_agents > 0 && !flags && region && region->kind != Region::LOCK);
  region->agents = {region->pool / POOL_KINDS};
  for (uint32_t i = 0; i < num_agents; i++) {
    REQUIRE(can_reach(agents[i].handle, region->pool));
    region->agents.insert(agents[i].handle);
  }
  return HSA_STATUS_SUCCESS;
}

static std::pair<const uint64_t, Region> *lock_around(const char *host) {
  for (auto &entry : driver().regions)
    if (entry.second.live && entry.second.kind == Region::LOCK &&
        size_t(host - entry.second.bytes) < entry.second.size)
      return &entry;
  return nullptr;
}

hsa_status_t hsa_amd_pointer_info(const void *ptr, hsa_amd_pointer_info_t *info,
                                  void *(*alloc)(size_t), uint32_t *count, hsa_agent_t **agents) {
  ENTER();
  REQUIRE(ptr && info->size == sizeof *info && alloc && count && agents);
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  // ROCr on current kernels does not know the host address of a lock.
  const auto *found = region_at(uint64_t(ptr));
  if (!found && setting("locks") == "known") found = lock_around((const char *)ptr);
  if (!found || !found->second.live) return HSA_STATUS_SUCCESS;
  const auto &[base, region] = *found;
  info->type = region.kind == Region::LOCK ? HSA_EXT_POINTER_TYPE_LOCKED : HSA_EXT_POINTER_TYPE_HSA;
  info->agentBaseAddress = (void *)base;
  info->hostBaseAddress = region.kind == Region::LOCK ? region.bytes : (char *)base;
  info->sizeInBytes = region.size;
  info->agentOwner = {region.pool / POOL_KINDS};
  *agents = (hsa_agent_t *)alloc(region.agents.size() * sizeof **agents);
  *count = 0;
  for (const uint64_t agent : region.agents) (*agents)[(*count)++] = {agent};
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock(void *host_ptr, size_t size, hsa_agent_t *agents, int num_agent,
                                 void **agent_ptr) {
  ENTER();
  REQUIRE(host_ptr && size > 0 && !agents && num_agent == 0);
  // Unlocking could not tell two locks with one start apart, and would unmap an allocation.
  REQUIRE(!lock_from(host_ptr) && !region_at(uint64_t(host_ptr)));
  Region region = {Region::LOCK, size, (char *)host_ptr, CPU * POOL_KINDS + COARSE, {}};
  for (uint64_t agent = FIRST_GPU; gpu_of(agent); agent++) region.agents.insert(agent);
  *agent_ptr = (void *)add_region(region, false);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void *host_ptr) {
  ENTER();
  REQUIRE(lock_from(host_ptr));
  remove_region(lock_from(host_ptr)->first);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_fill(void *ptr, uint32_t value, size_t count) {
  ENTER();
  const uint64_t address = uint64_t(ptr);
  REQUIRE(address != 0 && address % 4 == 0);
  const auto *const found = region_at(address);
  if (!found || !found->second.live || count * 4 > found->first + found->second.size - address)
    return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  std::fill_n((uint32_t *)(found->second.bytes + (address - found->first)), count, value);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy(void *dst, hsa_agent_t dst_agent, const void *src,
                                       hsa_agent_t src_agent, size_t size, uint32_t num_dep_signals,
                                       const hsa_signal_t *dep_signals, hsa_signal_t completion) {
  ENTER();
  const uint64_t from = src_agent.handle, to = dst_agent.handle;
  // A copy of nothing would never complete its signal.
  REQUIRE(dst && src && size > 0 && (num_dep_signals == 0) == !dep_signals);
  REQUIRE((gpu_of(from) || from == CPU) && (gpu_of(to) || to == CPU) && (from != CPU || to != CPU));
  const uint64_t engine = gpu_of(from) ? from : to, other = gpu_of(to) ? to : from;
  const auto reachable = [=](const void *end) {
    return resolve(engine, uint64_t(end), size) && resolve(other, uint64_t(end), size);
  };
  REQUIRE(reachable(src) && reachable(dst));
  const auto copy = std::make_shared<Operation>(Operation{engine, nullptr, {}, completion.handle});
  for (uint32_t i = 0; i < num_dep_signals; i++)
    copy->dependencies.push_back(dep_signals[i].handle);
  // Each direction has one engine, which works in order.
  static auto &latest = *new std::map<std::pair<uint64_t, uint64_t>, std::shared_ptr<Operation>>;
  if (latest[{from, to}]) copy->after = {latest[{from, to}]};
  latest[{from, to}] = copy;
  copy->run = [=](Guard &) {
    if (take_fault("copy")) return driver().signals[completion.handle] = -1, false;
    if (!reachable(src) || !reachable(dst))
      return violation("a copy's memory went before it"), true;
    memcpy(resolve(engine, uint64_t(dst), size), resolve(engine, uint64_t(src), size), size);
    return true;
  };
  const auto *const host_end = region_at(uint64_t(from == CPU ? src : dst));
  const bool locked = host_end && host_end->second.kind == Region::LOCK;
  const std::string route = from == CPU ? "up" : to == CPU ? "down" : from == to ? "local" : "peer";
  driver().copies.push_back('"' + route + (locked ? " locked " : " ") + std::to_string(size) + '"');
  submit(copy);
  return HSA_STATUS_SUCCESS;
}
