// The interface between the Simrun runtime and a device plugin, for C11 and C++11.
// plugins.md, in Simrun's manual, explains how to write one.
#ifndef SIMRUN_PLUGIN_H
#define SIMRUN_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Optional functions may be added to the end of the table without changing this.
#define SIMRUN_VERSION 1

// ---- Arrays, text and failures ----

// Borrowed for one call. Text is UTF-8, with no terminator.
typedef struct { const uint8_t *start; size_t len; } simrun_bytes;
typedef struct { const uint64_t *start; size_t len; } simrun_words;

// Takes the cause of a failure: lower case, with no full stop. Valid during one call.
typedef struct {
  void *context;
  void (*append)(void *context, simrun_bytes text);
} simrun_text_sink;

typedef uint32_t simrun_status;
enum {
  SIMRUN_OK = 0,
  SIMRUN_ERROR_FAILED = 1,           // The device may still work.
  SIMRUN_ERROR_UNSUPPORTED = 2,      // The device does not offer this, and nothing was done.
  SIMRUN_ERROR_OUT_OF_MEMORY = 3,    // There is no room for an allocation.
  SIMRUN_ERROR_BAD_IMAGE = 4,        // An image is malformed, or lacks a symbol.
  SIMRUN_ERROR_INVALID_ARGUMENT = 5, // The program passed a bad address or size.
  SIMRUN_ERROR_KERNEL_FAULT = 6,     // A kernel started and crashed.
  SIMRUN_ERROR_LOST = 7,             // The device is gone. Every later call fails likewise.
};
// Add this to the status of a failure that the user asked for. A device with
// SIMRUN_CAPABILITY_VIRTUAL that fails for any other reason stops the run.
enum { SIMRUN_STATUS_INJECTED = 0x100 };

// ---- Devices ----

// A started device. What it points to is the plugin's affair.
typedef void *simrun_handle;

// The clauses of the program's `#pragma omp requires`.
typedef uint32_t simrun_requirements;
enum {
  SIMRUN_REQUIRES_REVERSE_OFFLOAD = 0x2,
  SIMRUN_REQUIRES_UNIFIED_ADDRESS = 0x4,
  SIMRUN_REQUIRES_UNIFIED_SHARED_MEMORY = 0x8,
  SIMRUN_REQUIRES_DYNAMIC_ALLOCATORS = 0x10,
};

typedef uint32_t simrun_capabilities;
enum {
  SIMRUN_CAPABILITY_VIRTUAL = 0x1,         // It is numbered after real hardware.
  SIMRUN_CAPABILITY_EMPTY_IMAGES = 0x2,    // It also wants images that have no entries.
  SIMRUN_CAPABILITY_UNIFIED_MEMORY = 0x4,  // It can start under unified_shared_memory.
  SIMRUN_CAPABILITY_NOTES = 0x8,           // It wants `note` to be called.
  SIMRUN_CAPABILITY_DYNAMIC_LOADER = 0x10, // Its `load` and `unload` call the dynamic loader.
  // It takes that lock only if it has started under `requires unified_shared_memory`.
  SIMRUN_CAPABILITY_DYNAMIC_LOADER_IF_UNIFIED = 0x20,
  // It is there to test programs. So a failure without SIMRUN_STATUS_INJECTED stops the run with
  // status 2, and the host does not take its place.
  SIMRUN_CAPABILITY_NO_FALLBACK = 0x40,
  // It gets a number only for libraries that no device without this flag can run.
  SIMRUN_CAPABILITY_LAST_RESORT = 0x80,
  // A copy to the host can be queued behind a kernel without waiting for that kernel. The runtime
  // then waits once for a kernel and its small results.
  SIMRUN_CAPABILITY_QUEUED_KERNELS = 0x100,
  // Its kernels always reach all of the program's memory, and should use that in place of copies,
  // even without `requires unified_shared_memory`.
  SIMRUN_CAPABILITY_ZERO_COPY = 0x200,
};

typedef struct {
  simrun_bytes name;
  simrun_bytes architecture; // The code that it runs, such as "sm_90".
  simrun_bytes uid;          // Unique on this machine, and the same in each run.
  simrun_bytes details;      // For people: one "name: value" on each line.
  uint64_t memory;           // In bytes.
  simrun_capabilities capabilities;
} simrun_device_info;

typedef void (*simrun_device_visitor)(void *context, const simrun_device_info *);

// Operations that take effect in order, possibly after their calls return. It is 0 when idle: the
// device may store a handle there, and takes it back in `sync`, which follows every operation,
// failed or not. Different queues run independently.
typedef uint64_t simrun_queue;

// A point in a queue that other threads can wait for.
typedef uint64_t simrun_event;

// What the text of a note is about. It is empty where the compiler recorded nothing.
typedef uint32_t simrun_note;
enum {
  SIMRUN_NOTE_BEGIN = 0,    // This thread begins the construct at "file:line in function".
  SIMRUN_NOTE_END = 1,      // That construct has ended.
  SIMRUN_NOTE_VARIABLE = 2, // This thread's next allocation or copy is for this list item.
};

// ---- Memory ----

typedef uintptr_t simrun_host_addr;
typedef uintptr_t simrun_device_addr; // As a kernel sees it.

// The program and kernels reach host and shared memory at the same address.
typedef uint32_t simrun_memory_kind;
enum { SIMRUN_MEMORY_DEVICE = 0, SIMRUN_MEMORY_HOST = 1, SIMRUN_MEMORY_SHARED = 2 };

// A request that is met by any address with `address % align == offset`.
typedef struct {
  simrun_memory_kind kind;
  size_t size;  // At least 1, and possibly absurd.
  size_t align; // A power of two, at most 4096.
  size_t offset;
} simrun_allocation;

// One allocation of a batch.
typedef struct {
  simrun_allocation request;
  bool is_overwritten;        // A copy will write all of it before anything reads it.
  simrun_device_addr address; // The device's answer.
} simrun_order;

typedef struct { const simrun_device_addr *start; size_t len; } simrun_device_addrs;

enum {
  SIMRUN_ROUTE_TO_DEVICE = 0,
  SIMRUN_ROUTE_FROM_DEVICE = 1,
  SIMRUN_ROUTE_ON_DEVICE = 2, // The two ranges do not overlap.
  SIMRUN_ROUTE_TO_PEER = 3,   // If this is unsupported, the runtime copies through the host.
};

// The two ends of a copy.
typedef struct {
  uint32_t kind;
  uintptr_t from, to;
  uint32_t peer; // The index of a started device of this plugin. Set only for TO_PEER.
} simrun_route;

// One copy of a batch.
typedef struct { simrun_route route; size_t len; } simrun_transfer;
typedef struct { const simrun_transfer *start; size_t len; } simrun_transfers;

// `count` rows of `width` bytes. A pitch is the bytes from one row to the next.
typedef struct { size_t width, count, from_pitch, to_pitch; } simrun_rows;

// ---- Code ----

typedef uint64_t simrun_module_id;
typedef uint64_t simrun_kernel_id; // Valid until its module is unloaded.

typedef struct {
  simrun_bytes bytes;     // The code, with no container around it.
  simrun_bytes origin;    // The path of the executable or library that carries it.
  uint32_t device_number; // What omp_get_device_num returns in a kernel.
  uint32_t device_count;  // What omp_get_num_devices returns in a kernel.
} simrun_image;

// A variable of a module. Copies and fills reach it like any device memory.
typedef struct { simrun_device_addr address; size_t size; } simrun_global;

// A function that kernels may call through its host address.
typedef struct { simrun_host_addr host; simrun_device_addr device; } simrun_indirect_call;
typedef struct { const simrun_indirect_call *start; size_t len; } simrun_indirect_calls;

// The `fallback` modifier of a `dyn_groupprivate` clause: the launch fails, the kernel gets a null
// pointer, or each team gets the device's ordinary memory instead.
typedef uint32_t simrun_fallback;
enum { SIMRUN_FALLBACK_ABORT = 0, SIMRUN_FALLBACK_NULL = 1, SIMRUN_FALLBACK_DEFAULT_MEMORY = 2 };

// What the program asked for. Zero leaves the choice to the device.
typedef struct {
  uint64_t trip_count;
  uint32_t teams[3], threads[3]; // Only bare kernels use the second and third.
  uint32_t shared_bytes;         // The dynamic shared memory of each team.
  simrun_fallback fallback;      // What is to happen if a team cannot have that much.
} simrun_launch_size;

// Where a kernel takes its launch environment: before its arguments (clang 19 to 22, flang 22), or
// after them (clang 23). In the second case an x86-64 kernel takes one table of pointers to them all.
typedef uint32_t simrun_convention;
enum { SIMRUN_CONVENTION_ENVIRONMENT_FIRST = 0, SIMRUN_CONVENTION_ENVIRONMENT_LAST = 1 };

typedef struct {
  simrun_kernel_id kernel;
  simrun_words arguments; // The device adds the launch environment.
  simrun_convention convention;
  simrun_launch_size size;
} simrun_launch;

// ---- Interop ----

// OpenMP's identifiers of foreign runtimes and vendors.
enum {
  SIMRUN_INTEROP_CUDA = 1,
  SIMRUN_INTEROP_HSA = 7,
  SIMRUN_INTEROP_AMD = 1,
  SIMRUN_INTEROP_NVIDIA = 11,
};

// What an omp_interop_t shows. A handle that the driver has no use for is zero.
typedef struct {
  uint32_t runtime, vendor;
  uintptr_t device, context;
  uintptr_t stream; // Only the program queues work on it.
} simrun_interop;

// ---- Findings ----

// When the runtime is to report a finding.
typedef uint32_t simrun_urgency;
enum {
  // When this thread's construct or routine returns. Inside a call from the runtime, use only this.
  SIMRUN_URGENCY_ON_RETURN = 0,
  SIMRUN_URGENCY_NOW = 1,
  // At once, and then the program ends, unless the user has suppressed the finding.
  SIMRUN_URGENCY_FATAL = 2,
};

// Reports a mistake of the program's. `kind` is a name such as "out-of-bounds", `message` says in one
// line what happened, and `details` is empty or a JSON object with the keys in docs/plugins.md. Any
// thread may call it, for as long as the process lives.
typedef void (*simrun_reporter)(simrun_urgency, simrun_bytes kind, simrun_bytes message,
                                simrun_bytes details);

// ---- The table ----

// A function that returns a status writes its result only on success, and its cause only on
// failure. Any thread may call any function at any time, also while the program exits. Only `load`,
// `set_indirect_calls`, `construct` and `unload` never overlap each other on one device. A running
// kernel must not hold up other threads' calls. Lengths are never zero.
typedef struct {
  uint32_t version; // SIMRUN_VERSION
  uint32_t size;    // sizeof(simrun_table)

  // Whether this is code for the plugin's devices at all, judged without touching a driver.
  bool (*recognises)(simrun_bytes image);
  // Shows the same devices on every call, or says why there are none. Starts none.
  simrun_status (*devices)(simrun_device_visitor, void *context, simrun_text_sink);
  // Of a binary's recognised images, the highest is loaded. 0 means that it cannot run.
  uint32_t (*rank_image)(uint32_t index, simrun_bytes image);
  // Called at most once for each device. A slow start must not hold up another.
  simrun_status (*start)(uint32_t index, simrun_requirements, simrun_handle *, simrun_text_sink);
  // Releases all that the device holds. A program may end without calling it.
  void (*stop)(simrun_handle);

  // Loads an image and binds its imports, without running any of its code.
  simrun_status (*load)(simrun_handle, const simrun_image *, simrun_module_id *, simrun_text_sink);
  simrun_status (*kernel)(simrun_handle, simrun_module_id, simrun_bytes name, simrun_kernel_id *,
                          simrun_text_sink);
  simrun_status (*global)(simrun_handle, simrun_module_id, simrun_bytes name, simrun_global *,
                          simrun_text_sink);
  // Runs a module's constructors to their end. Called once, before any of its kernels.
  simrun_status (*construct)(simrun_handle, simrun_module_id, simrun_text_sink);
  // Runs a module's destructors, if it was constructed, and releases it.
  simrun_status (*unload)(simrun_handle, simrun_module_id, simrun_text_sink);

  simrun_status (*allocate)(simrun_handle, const simrun_allocation *, simrun_device_addr *,
                            simrun_text_sink);
  // No queued operation uses the memory any more.
  simrun_status (*free)(simrun_handle, simrun_memory_kind, simrun_device_addr, simrun_text_sink);
  // The host end stays valid, and a source unchanged, until the queue is synced.
  simrun_status (*copy)(simrun_handle, simrun_queue *, const simrun_route *, size_t len,
                        simrun_text_sink);
  // Any failure but KERNEL_FAULT promises that the kernel did not start and never will.
  simrun_status (*launch)(simrun_handle, simrun_queue *, const simrun_launch *, simrun_text_sink);
  // Waits for all of a queue's work, reports its first failure, and leaves it idle either way.
  simrun_status (*sync)(simrun_handle, simrun_queue *, simrun_text_sink);

  // The rest are optional: each may be null, or answer UNSUPPORTED.

  // Replaces the table, sorted by host address, for all modules, present and future.
  simrun_status (*set_indirect_calls)(simrun_handle, simrun_indirect_calls, simrun_text_sink);
  // Without it, the runtime copies row by row.
  simrun_status (*copy_rows)(simrun_handle, simrun_queue *, const simrun_route *,
                             const simrun_rows *, simrun_text_sink);
  // At any alignment. Without it, the runtime doubles a small piece by copies on the device.
  simrun_status (*fill)(simrun_handle, simrun_queue *, simrun_device_addr, uint8_t byte, size_t len,
                        simrun_text_sink);
  // Marks the work queued so far. Without it, the runtime syncs the queue instead.
  simrun_status (*record_event)(simrun_handle, simrun_queue *, simrun_event *, simrun_text_sink);
  // Blocks until the work before an event has finished, even if its queue has been synced.
  simrun_status (*wait_event)(simrun_handle, simrun_event, simrun_text_sink);
  simrun_status (*release_event)(simrun_handle, simrun_event, simrun_text_sink);
  // Page-locks host memory, and gives its address on the device.
  simrun_status (*pin)(simrun_handle, simrun_host_addr, size_t len, simrun_device_addr *,
                       simrun_text_sink);
  simrun_status (*unpin)(simrun_handle, simrun_host_addr, simrun_text_sink);
  // Says what the calling thread's operations are for. The status is ignored.
  simrun_status (*note)(simrun_handle, simrun_note, simrun_bytes text, simrun_text_sink);
  // Gives the driver's handles, with a new stream for the program's own work.
  simrun_status (*open_interop)(simrun_handle, simrun_interop *, simrun_text_sink);
  // Waits for all that the program has queued on that stream.
  simrun_status (*wait_interop)(simrun_handle, const simrun_interop *, simrun_text_sink);
  // Releases the stream, which has been waited for.
  simrun_status (*close_interop)(simrun_handle, const simrun_interop *, simrun_text_sink);

  // These take a batch, to save calls and locks. Each does its operations in order, stops before any
  // that it would fail, or wherever it likes, and writes how many it has done. The runtime asks for
  // the rest one by one, and so learns the cause. A failure means that none was done. After
  // SIMRUN_ERROR_KERNEL_FAULT or SIMRUN_ERROR_LOST the runtime assumes nothing and repeats nothing.
  simrun_status (*allocate_many)(simrun_handle, simrun_order *, size_t count, size_t *done,
                                 simrun_text_sink);
  // The memory is of the kind SIMRUN_MEMORY_DEVICE.
  simrun_status (*free_many)(simrun_handle, simrun_device_addrs, size_t *done, simrun_text_sink);
  simrun_status (*copy_many)(simrun_handle, simrun_queue *, simrun_transfers, size_t *done,
                             simrun_text_sink);

  // Says where to report the program's mistakes. Called once, before any device starts.
  simrun_status (*connect)(simrun_reporter, simrun_text_sink);
  // For an instruction in a finding's stack, gives where its image is loaded and that image's origin,
  // which must stay valid for good. Answers UNSUPPORTED if the instruction lies in no image.
  simrun_status (*image_at)(size_t instruction, size_t *base, simrun_bytes *origin, simrun_text_sink);
  // Gives the address at which the program can reach `len` bytes of a started device's memory.
  // `--check` follows only the devices that have such a view.
  simrun_status (*view)(uint32_t index, simrun_device_addr, size_t len, simrun_host_addr *,
                        simrun_text_sink);

  // Gives the teams, threads and shared memory that a launch would really get. Only logs need it.
  simrun_status (*launch_size)(simrun_handle, const simrun_launch *, simrun_launch_size *,
                               simrun_text_sink);
  // Gives the most shared memory that a team can have, in bytes.
  simrun_status (*shared_memory_limit)(simrun_handle, size_t *, simrun_text_sink);
} simrun_table;

// The one symbol of a plugin. Neither it nor loading the library should touch a driver.
__attribute__((visibility("default"))) const simrun_table *simrun_plugin_table(void);

#ifdef __cplusplus
}
#endif

#endif
