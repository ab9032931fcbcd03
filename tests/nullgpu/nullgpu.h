// A GPU that does nothing. Preloaded, it lets torch's real CUDA code run on a host without one:
// no kernel runs, device memory cannot be touched, and whatever is read back is zero.
// Functions name only the arguments that they use. Those not defined here just succeed (see `run`).
#define _GNU_SOURCE
#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vector_types.h>

// Tests read these through ctypes.
extern long null_launches, null_syncs, null_collectives, null_bad_grids;

#pragma GCC visibility push(hidden)
int setting(const char *name, int otherwise);
int new_handle(void **out);
int launch(void *stream);
int refuse_if_capturing(void *stream);
#pragma GCC visibility pop

#define ANY_POINTER ((void *)8)
#define MAKES_HANDLE(name) int name(void **out) { return new_handle(out); }
#define GIVES(name, value) int name(int *out) { *out = value; return 0; }
