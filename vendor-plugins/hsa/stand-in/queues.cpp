// AQL queues and the protocol of their rings.

#include "driver.h"

static auto &rings = *new std::map<const hsa_queue_t *, Ring *>;

size_t live_queues() { return rings.size(); }

static void take_packet(Ring &ring, const Packet &packet) {
  const hsa_queue_t *const queue = &ring.descriptor.hsa_queue;
  const auto operation = std::make_shared<Operation>(
      Operation{ring.agent, queue, {}, packet.completion_signal.handle});
  // Packets overlap, unless a barrier packet or the barrier bit says otherwise.
  if (ring.last_barrier) operation->after = {ring.last_barrier};
  for (const auto &earlier : driver().pending)
    if (earlier->queue == queue && field(packet.header, HSA_PACKET_HEADER_BARRIER, 1))
      operation->after.push_back(earlier);
  const uint32_t type = field(packet.header, HSA_PACKET_HEADER_TYPE, HSA_PACKET_HEADER_WIDTH_TYPE);
  if (type == HSA_PACKET_TYPE_BARRIER_AND) {
    hsa_barrier_and_packet_t barrier;
    memcpy(&barrier, &packet, sizeof barrier);
    for (const hsa_signal_t signal : barrier.dep_signal)
      if (signal.handle) operation->dependencies.push_back(signal.handle);
    operation->run = [&ring](Guard &) { return !ring.stopped; };
    ring.last_barrier = operation;
  } else if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
    operation->run = [&ring, packet](Guard &guard) { return dispatch(guard, ring, packet); };
  } else {
    return void(violation("the doorbell rang for a packet with no valid header"));
  }
  submit(operation);
}

bool ring_doorbell(uint64_t signal, uint64_t index) {
  const auto found = rings.find((const hsa_queue_t *)signal);
  if (found == rings.end()) return false;
  Ring &ring = *found->second;
  if (index < ring.doorbell || index >= ring.write || index >= ring.read + ring.slots.size())
    return violation("the doorbell rang for a slot that is not the writer's"), true;
  for (; ring.doorbell <= index; ring.doorbell++) {
    const size_t slot = ring.doorbell % ring.slots.size();
    take_packet(ring, ring.rung[slot] = ring.slots[slot]);
  }
  return true;
}

uint64_t hsa_queue_add_write_index_relaxed(const hsa_queue_t *queue, uint64_t value) {
  Guard guard(driver().mutex);
  return (rings.at(queue)->write += value) - value;
}

// A slot is given back only when the ring is full, and after the writer has seen that.
uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t *queue) {
  Guard guard(driver().mutex);
  Ring &ring = *rings.at(queue);
  if (ring.write - ring.read <= ring.slots.size() || ring.read == ring.doorbell) return ring.read;
  const size_t slot = ring.read % ring.slots.size();
  if (memcmp(&ring.slots[slot], &ring.rung[slot], sizeof(Packet)))
    violation("a packet was overwritten before the read index passed it");
  ring.slots[slot].header = HSA_PACKET_TYPE_INVALID;
  return ring.read++;
}

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*callback)(hsa_status_t, hsa_queue_t *, void *), void *data,
                              uint32_t, uint32_t, hsa_queue_t **queue) {
  ENTER();
  REQUIRE(gpu_of(agent.handle) && size == 64 && type == HSA_QUEUE_TYPE_MULTI && callback);
  if (rings.size() >= std::stoul(setting("queues", "128")))
    return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  const std::vector<Packet> empty(size, Packet{HSA_PACKET_TYPE_INVALID});
  Ring *const ring = new Ring{{}, agent.handle, callback, data, empty, empty};
  *queue = &ring->descriptor.hsa_queue;
  **queue = {type, HSA_QUEUE_FEATURE_KERNEL_DISPATCH, ring->slots.data(), {uint64_t(*queue)}, size};
  ring->descriptor.group_segment_aperture_base_hi = 0x10000;
  ring->descriptor.private_segment_aperture_base_hi = 0x20000;
  rings[*queue] = ring;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_inactivate(hsa_queue_t *queue) {
  ENTER();
  REQUIRE(rings.count(queue));
  rings[queue]->stopped = true;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_destroy(hsa_queue_t *queue) {
  ENTER();
  // After a memory fault, ROCr would wait here for ever.
  REQUIRE(rings.count(queue) && !gpu_of(rings[queue]->agent)->faulted);
  for (const auto &operation : driver().pending) REQUIRE(operation->queue != queue);
  rings.erase(queue);
  return HSA_STATUS_SUCCESS;
}
