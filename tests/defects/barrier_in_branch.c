// Half of a warp waits for its other half, which waits at the team's barrier.
// finding: deadlock
// needs: gpu
// compiler: clang
// help: same barriers

int main(void) {
#pragma omp target teams ompx_bare num_teams(1) thread_limit(32)
  {
#ifdef __NVPTX__
#ifndef FIXED
    if (__nvvm_read_ptx_sreg_tid_x() < 16)
#endif
      __asm__ volatile("bar.warp.sync -1;"); // FAULT
    __asm__ volatile("barrier.sync 0;");     // FAULT
#endif
  }
}
