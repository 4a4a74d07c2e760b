// Signals, and the late progress of the operations that they order.

#include <algorithm>
#include <cstdlib>

#include "driver.h"

static bool known(uint64_t signal, const char *use) {
  if (!driver().signals.count(signal))
    violation(std::string(use) + " a signal that does not exist");
  return driver().signals.count(signal);
}

static std::shared_ptr<Operation> producer(uint64_t signal) {
  for (const auto &operation : driver().pending)
    if (operation->completion == signal) return operation;
  return nullptr;
}

static bool in_use(uint64_t signal) {
  for (const auto &operation : driver().pending)
    for (const uint64_t dependency : operation->dependencies)
      if (dependency == signal) return true;
  return bool(producer(signal));
}

void submit(const std::shared_ptr<Operation> &operation) {
  for (const uint64_t dependency : operation->dependencies)
    if (known(dependency, "an operation waits for") && driver().signals[dependency] > 0 &&
        !producer(dependency))
      violation("an operation waits for one that has not been issued");
  const uint64_t completion = operation->completion;
  if (completion && known(completion, "an operation completes") &&
      (driver().signals[completion] != 1 || in_use(completion)))
    violation("a completion signal is not 1, or is in use");
  driver().pending.push_back(operation);
}

bool take_fault(const std::string &kind) {
  return setting("fault") == kind && driver().settings.erase("fault");
}

bool raise_event(Guard &guard, uint64_t agent, uint32_t type, uint64_t address) {
  gpu_of(agent)->faulted = true;
  // ROCr stops listening after the first.
  if (driver().fault_reported) return false;
  driver().fault_reported = true;
  const hsa_amd_event_t event = {hsa_amd_event_type_t(type),
                                 {{{agent}, address, HSA_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT}}};
  const auto handlers = driver().event_handlers;
  guard.unlock();
  bool handled = false;
  for (const auto &[handler, data] : handlers)
    handled |= handler(&event, data) == HSA_STATUS_SUCCESS;
  if (!handled) abort();
  guard.lock();
  return false;
}

// Finishes an operation and whatever it needs, and nothing else. False if it cannot finish now.
static bool advance(Guard &guard, const std::shared_ptr<Operation> operation) {
  if (operation->state != Operation::WAITING) return operation->state == Operation::DONE;
  for (const auto &earlier : std::vector(operation->after))
    if (!advance(guard, earlier)) return false;
  for (const uint64_t dependency : operation->dependencies) {
    if (const auto earlier = producer(dependency)) advance(guard, earlier);
    if (driver().signals[dependency] != 0) return false;
  }
  // A kernel above may have let another thread in.
  if (operation->state != Operation::WAITING || gpu_of(operation->agent)->faulted) return false;
  operation->state = Operation::RUNNING;
  operation->after.clear();
  operation->state = operation->run(guard) ? Operation::DONE : Operation::STUCK;
  if (operation->state == Operation::STUCK) return false;
  if (operation->completion) driver().signals[operation->completion]--;
  auto &pending = driver().pending;
  pending.erase(std::remove(pending.begin(), pending.end(), operation), pending.end());
  driver().progress.notify_all();
  return true;
}

// What its thread has issued since goes first, so that any order that was not asked for is broken.
static void advance_backwards(Guard &guard, const std::shared_ptr<Operation> awaited) {
  const auto &pending = driver().pending;
  const std::vector later(pending.rbegin(), std::find(pending.rbegin(), pending.rend(), awaited));
  for (const auto &operation : later)
    if (operation->issuer == awaited->issuer) advance(guard, operation);
  advance(guard, awaited);
}

hsa_status_t hsa_signal_create(hsa_signal_value_t initial_value, uint32_t num_consumers,
                               const hsa_agent_t *consumers, hsa_signal_t *signal) {
  ENTER();
  REQUIRE(num_consumers == 0 && !consumers);
  *signal = {++driver().last_handle};
  driver().signals[signal->handle] = initial_value;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  ENTER();
  REQUIRE(driver().signals.count(signal.handle) && !in_use(signal.handle));
  driver().signals.erase(signal.handle);
  return HSA_STATUS_SUCCESS;
}

void hsa_signal_silent_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  Guard guard(driver().mutex);
  if (in_use(signal.handle)) violation("a signal is set while an operation uses it");
  if (known(signal.handle, "a store to")) driver().signals[signal.handle] = value;
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  Guard guard(driver().mutex);
  if (!ring_doorbell(signal.handle, value))
    violation("only doorbells are modelled as woken signals");
}

// Only a wait makes work run, so this shows what has been waited for.
hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) {
  Guard guard(driver().mutex);
  return known(signal.handle, "a load of") ? driver().signals[signal.handle] : 0;
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t compare_value,
                                             uint64_t timeout_hint, hsa_wait_state_t state) {
  Guard guard(driver().mutex);
  driver().waits[state == HSA_WAIT_STATE_ACTIVE ? "spinning" : "sleeping"]++;
  if (!known(signal.handle, "a wait for")) return 0;
  if (condition != HSA_SIGNAL_CONDITION_LT || compare_value != 1)
    violation("a wait would miss the negative value of a failed copy");
  if (timeout_hint > TICKS_PER_SECOND)
    violation("a wait would sleep through the loss of its device");
  // A wait may end early for no reason, and every other one does.
  static thread_local bool spurious = false;
  if ((spurious = !spurious)) return driver().signals[signal.handle];
  if (const auto operation = producer(signal.handle)) advance_backwards(guard, operation);
  if (driver().signals[signal.handle] > 0)
    driver().progress.wait_for(guard, std::chrono::milliseconds(1));
  return driver().signals[signal.handle];
}
