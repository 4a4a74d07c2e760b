// A library without device code. It lists the offloading one, and hides a name of the C library.
long random(void) { return 42; }
