// What the parts of the stress test share.
#include <stdbool.h>

#include "../programs/check.h"

// Constructs use the devices below SOUND, since one that fails with data mapped stops the program.
// The others get only routines, which may fail: see faults.toml. Two are lost half-way.
enum { DEVICES = 8, SOUND = 5, LOST_WHILE_IDLE = 4, LOST_IN_USE = 7, FATAL_SIZE = 12345 };
#define CAPACITY (64L << 20)

struct tally {
  long refused, libraries, children_right, children_stopped;
};
extern struct tally tally;
// The devices below this refuse no routine. A lost one does, until a construct hands it to the host.
extern int first_refusing;

// Does one random thing, and checks its result.
void operate(unsigned *seed);
void check_shared_counters(void);

struct usage {
  long heap_kib, private_kib, devices_private_kib, descriptors, processes;
};
struct usage measure(void);
