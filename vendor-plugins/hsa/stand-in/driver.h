// A strict stand-in for libhsa-runtime64, for tests. It is built against the real headers.
//
// It enforces what the headers document and what ROCr's source adds to them, and records each
// breach as a violation. Work is done as late as the rules allow: only when somebody waits, and
// then newest first. The program cannot touch device memory, and no address is reused.
#pragma once

#include <hsa/amd_hsa_queue.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

using Guard = std::unique_lock<std::mutex>;

// Agents: a CPU with no memory, a CPU, then the GPUs.
constexpr uint64_t BARE_CPU = 1, CPU = 2, FIRST_GPU = 3;
// A pool's handle is its agent times POOL_KINDS plus its kind.
enum PoolKind { FINE, KERNARG, COARSE, GROUP, POOL_KINDS };
constexpr uint32_t GROUP_BYTES = 65536, MAX_THREADS = 1024;
constexpr uint64_t TICKS_PER_SECOND = 1000000000;

struct Gpu {
  std::vector<std::string> isas;
  size_t used = 0;
  bool faulted = false;
  bool xnack() const { return isas[0].find("xnack+") != std::string::npos; }
};

// Memory that GPUs can be given access to.
struct Region {
  enum Kind { ALLOCATION, LOCK, CODE } kind;
  size_t size;
  // Where the bytes really are.
  char *bytes;
  uint64_t pool;
  std::set<uint64_t> agents;
  bool live = true;
};

// A copy or a packet that has been handed over.
struct Operation {
  uint64_t agent;
  const hsa_queue_t *queue;
  std::vector<uint64_t> dependencies;
  uint64_t completion;
  // What its engine must finish first.
  std::vector<std::shared_ptr<Operation>> after;
  // False if it never completes.
  std::function<bool(Guard &)> run;
  enum { WAITING, RUNNING, DONE, STUCK } state = WAITING;
  pthread_t issuer = pthread_self();
};

using Packet = hsa_kernel_dispatch_packet_t;

struct Ring {
  amd_queue_t descriptor;
  uint64_t agent;
  void (*on_error)(hsa_status_t, hsa_queue_t *, void *);
  void *data;
  // Each slot as the program sees it, and as it was when its doorbell rang.
  std::vector<Packet> slots, rung;
  uint64_t write = 0, doorbell = 0, read = 0;
  std::shared_ptr<Operation> last_barrier;
  bool stopped = false;
};

struct Symbol {
  std::string name;
  uint64_t address, size;
  bool kernel;
};

struct Executable {
  uint64_t agent = 0, reader = 0, base = 0;
  bool frozen = false;
  std::map<uint64_t, Symbol> symbols;
};

struct Driver {
  std::mutex mutex;
  std::condition_variable progress;
  std::map<std::string, std::string> settings;
  bool open = false, exiting = false, fault_reported = false;
  pid_t process = getpid();
  uint64_t last_handle = 0x1000;

  std::vector<Gpu> gpus;
  std::map<uint64_t, Region> regions;
  std::map<uint64_t, int64_t> signals;
  std::map<uint64_t, Executable> executables;
  std::map<uint64_t, std::pair<const char *, std::string>> readers;
  std::vector<std::shared_ptr<Operation>> pending;
  std::vector<std::pair<hsa_amd_system_event_callback_t, void *>> event_handlers;

  std::map<std::string, unsigned> calls, waits;
  std::vector<std::string> violations, dispatches, copies;
  std::string failed_call;
};

Driver &driver();
std::string setting(const std::string &name, const std::string &fallback = "");
hsa_status_t violation(const std::string &what,
                       hsa_status_t status = HSA_STATUS_ERROR_INVALID_ARGUMENT);
hsa_status_t enter(const std::string &function);
Gpu *gpu_of(uint64_t agent);
bool can_reach(uint64_t agent, uint64_t pool);
bool allocates(uint64_t pool);
size_t pool_size(uint64_t pool);

uint64_t add_region(Region region, bool host_visible);
void remove_region(uint64_t base);
std::pair<const uint64_t, Region> *region_at(uint64_t address);
// The bytes that a GPU finds at an address, or null if it would fault.
char *resolve(uint64_t agent, uint64_t address, size_t size);

void submit(const std::shared_ptr<Operation> &operation);
bool take_fault(const std::string &kind);
bool raise_event(Guard &guard, uint64_t agent, uint32_t type, uint64_t address);
bool ring_doorbell(uint64_t signal, uint64_t index);
bool dispatch(Guard &guard, Ring &ring, const Packet &packet);
size_t live_queues();
const Symbol *kernel_at(uint64_t agent, uint64_t object);

// Starts each function that returns a status: takes the lock, and fails the call if told to.
#define ENTER()                \
  Guard guard(driver().mutex); \
  if (const hsa_status_t status = enter(__func__)) return status

#define REQUIRE(condition) \
  if (!(condition)) return violation(std::string(__func__) + " requires " #condition)

inline uint32_t field(uint16_t header, uint32_t offset, uint32_t width) {
  return header >> offset & ((1 << width) - 1);
}

template <class T>
hsa_status_t answer(void *out, const T &value) {
  memcpy(out, &value, sizeof value);
  return HSA_STATUS_SUCCESS;
}
