#pragma omp declare target
int defined_nowhere(void);

static int unused(void) { return defined_nowhere(); }
#pragma omp end declare target

int (*keep_unused(void))(void) { return unused; }
