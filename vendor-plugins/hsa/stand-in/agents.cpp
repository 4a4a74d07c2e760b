// The machine: agents, their instruction sets and their pools.

#include "driver.h"

constexpr uint32_t AGENT_INFO_TIMESTAMP_FREQUENCY = 0xA016;
constexpr uint64_t ISAS_PER_AGENT = 8;

static std::vector<std::string> split(const std::string &text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; start < text.size(); start += parts.back().size() + 1)
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  return parts;
}

// Calls back with no lock held, since a callback may call the library.
template <class Handle>
static hsa_status_t visit(Guard &guard, uint64_t first, uint64_t count,
                          hsa_status_t (*callback)(Handle, void *), void *data) {
  guard.unlock();
  for (uint64_t handle = first; handle < first + count; handle++)
    if (const hsa_status_t status = callback(Handle{handle}, data)) return status;
  return HSA_STATUS_SUCCESS;
}

Gpu *gpu_of(uint64_t agent) {
  return agent - FIRST_GPU < driver().gpus.size() ? &driver().gpus[agent - FIRST_GPU] : nullptr;
}

static bool is_agent(uint64_t agent) { return agent == BARE_CPU || agent == CPU || gpu_of(agent); }

bool can_reach(uint64_t agent, uint64_t pool) {
  const uint64_t owner = pool / POOL_KINDS;
  return owner == agent || owner == CPU ||
         (pool % POOL_KINDS == COARSE && setting("peers") != "no");
}

hsa_status_t hsa_init() {
  ENTER();
  if (!driver().open)
    for (const std::string &isas : split(setting("gpus", "gfx90a:sramecc+:xnack-"), ','))
      driver().gpus.push_back({split(isas, '/')});
  driver().open = true;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
  ENTER();
  REQUIRE(attribute == HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY);
  return answer(value, TICKS_PER_SECOND);
}

hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t callback,
                                                   void *data) {
  ENTER();
  driver().event_handlers.push_back({callback, data});
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void *), void *data) {
  ENTER();
  return visit(guard, BARE_CPU, 2 + driver().gpus.size(), callback, data);
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
  ENTER();
  REQUIRE(is_agent(agent.handle));
  if (attribute == HSA_AGENT_INFO_DEVICE)
    return answer(value, gpu_of(agent.handle) ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
  REQUIRE(gpu_of(agent.handle));
  const uint32_t index = agent.handle - FIRST_GPU;
  switch (uint32_t(attribute)) {
    case HSA_AGENT_INFO_PROFILE: return answer(value, HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE: return answer(value, 64u);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: return answer(value, MAX_THREADS);
    case HSA_AGENT_INFO_QUEUE_MIN_SIZE: return answer(value, 64u);
    // Far below the hardware's, so that rings wrap in tests.
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: return answer(value, 64u);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT: return answer(value, 104u);
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: return answer(value, 32u);
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY: return answer(value, 1700u);
    case HSA_AMD_AGENT_INFO_CHIP_ID: return answer(value, std::stoi(setting("chip", "1")));
    case HSA_AMD_AGENT_INFO_DOMAIN: return answer(value, 0u);
    case HSA_AMD_AGENT_INFO_BDFID: return answer(value, (0xc1 + index) << 8);
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: strncpy((char *)value, "Stand-in GPU", 64); break;
    case HSA_AMD_AGENT_INFO_UUID:
      strcpy((char *)value, setting("uuid", "GPU-000000000000000" + std::to_string(index)).c_str());
      break;
    case AGENT_INFO_TIMESTAMP_FREQUENCY:
      if (setting("old") == "yes") return HSA_STATUS_ERROR_INVALID_ARGUMENT;
      return answer(value, uint64_t(25000000));
    default: return violation("agent attribute " + std::to_string(attribute) + " is not modelled");
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t agent, hsa_status_t (*callback)(hsa_isa_t, void *),
                                    void *data) {
  ENTER();
  REQUIRE(gpu_of(agent.handle));
  const size_t count = gpu_of(agent.handle)->isas.size();
  return visit(guard, agent.handle * ISAS_PER_AGENT, count, callback, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void *value) {
  ENTER();
  const Gpu *const gpu = gpu_of(isa.handle / ISAS_PER_AGENT);
  REQUIRE(gpu && isa.handle % ISAS_PER_AGENT < gpu->isas.size());
  const std::string name = "amdgcn-amd-amdhsa--" + gpu->isas[isa.handle % ISAS_PER_AGENT];
  if (attribute == HSA_ISA_INFO_NAME_LENGTH) return answer(value, uint32_t(name.size() + 1));
  REQUIRE(attribute == HSA_ISA_INFO_NAME);
  strcpy((char *)value, name.c_str());
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*callback)(hsa_amd_memory_pool_t, void *), void *data) {
  ENTER();
  REQUIRE(is_agent(agent.handle));
  const uint64_t count = agent.handle == BARE_CPU ? 0 : agent.handle == CPU ? GROUP : POOL_KINDS;
  return visit(guard, agent.handle * POOL_KINDS, count, callback, data);
}

size_t pool_size(uint64_t pool) {
  if (pool % POOL_KINDS == GROUP) return GROUP_BYTES;
  return pool / POOL_KINDS == CPU ? 1 << 30 : std::stoull(setting("memory", "268435456"));
}

// Of a GPU's pools, only the coarse one serves allocations.
bool allocates(uint64_t pool) {
  return pool / POOL_KINDS == CPU || (gpu_of(pool / POOL_KINDS) && pool % POOL_KINDS == COARSE);
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
                                          hsa_amd_memory_pool_info_t attribute, void *value) {
  ENTER();
  REQUIRE(is_agent(pool.handle / POOL_KINDS));
  const uint64_t kind = pool.handle % POOL_KINDS;
  constexpr uint32_t FLAGS[] = {
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED | HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT,
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
  };
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return answer(value, kind == GROUP ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
      REQUIRE(kind != GROUP);
      return answer(value, FLAGS[kind]);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: return answer(value, pool_size(pool.handle));
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED:
      return answer(value, allocates(pool.handle));
    default: return violation("pool attribute " + std::to_string(attribute) + " is not modelled");
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute,
                                                void *value) {
  ENTER();
  REQUIRE(is_agent(agent.handle) && attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS);
  if (agent.handle == pool.handle / POOL_KINDS)
    return answer(value, HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
  return answer(value, can_reach(agent.handle, pool.handle)
                           ? HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT
                           : HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
}
