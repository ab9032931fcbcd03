// Launches, syncs, and CUDA graphs. Work that is captured is not counted; a replay is one launch.
#include "nullgpu.h"

long null_launches, null_syncs, null_collectives, null_bad_grids;

__attribute__((destructor)) static void write_counts(void) {
  char *path = getenv("NULLGPU_COUNTS");
  FILE *file = path && null_launches ? fopen(path, "a") : 0;
  if (!file) return;
  fprintf(file, "%ld %ld %ld\n", null_launches, null_syncs, null_collectives);
  fclose(file);
}

// A stream or an event holds only the number of the capture that it last took part in.
typedef struct { long capture; } Member;
static long capture, captures; // the number of the capture under way, or 0; how many have begun
static int invalidated;
static __thread int last_error;

static int is_default(void *stream) { return !stream || stream == cudaStreamLegacy; }

static int is_captured(Member *member) {
  return capture && (void *)member > (void *)cudaStreamPerThread && member->capture == capture;
}

// As on a real GPU, a refused call spoils the capture.
static int refuse(int error) {
  invalidated = 1;
  return last_error = error;
}

int refuse_if_capturing(void *stream) {
  if (capture && is_default(stream)) return refuse(cudaErrorStreamCaptureImplicit);
  return is_captured(stream) ? refuse(cudaErrorStreamCaptureUnsupported) : 0;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

// Launches
int launch(void *stream) {
  if (is_captured(stream)) return 0;
  __sync_fetch_and_add(&null_launches, 1);
  return refuse_if_capturing(stream);
}

static __thread cudaLaunchConfig_t pushed; // by a kernel's <<<...>>>

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return 0;
}

int __cudaGetKernel(void **out, void *function) { *out = function; return 0; }

int cudaLaunchKernel(void *f, dim3 grid, dim3 block, void **args, size_t shared, void *stream) {
  null_bad_grids += !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535;
  return launch(stream);
}
int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch(config->stream); }

int cuLaunchKernel(void *f, int x, int y, int z, int bx, int by, int bz, int shared, void *stream) {
  return launch(stream);
}
typedef struct { unsigned grid[3], block[3], shared; void *stream; } DriverLaunch;
int cuLaunchKernelEx(DriverLaunch *config) { return launch(config->stream); }

// Streams and events
MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
int cudaEventDestroy(Member *event) { free(event); return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 50; return 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaEventRecord(Member *event, Member *stream) {
  event->capture = is_captured(stream) ? capture : 0;
  return 0;
}
int cudaEventRecordWithFlags() __attribute__((alias("cudaEventRecord")));
int cudaEventQuery(Member *event) { return is_captured(event) ? refuse(cudaErrorCapturedEvent) : 0; }

// A stream joins the capture by waiting for one of its events. The default stream cannot.
int cudaStreamWaitEvent(Member *stream, Member *event) {
  if (!is_captured(event)) return 0;
  if (is_default(stream)) return refuse(cudaErrorStreamCaptureImplicit);
  stream->capture = capture;
  return 0;
}

int cudaStreamSynchronize(Member *stream) {
  null_syncs++;
  return refuse_if_capturing(stream);
}

int cudaDeviceSynchronize(void) {
  null_syncs++;
  return capture ? refuse(cudaErrorStreamCaptureUnsupported) : 0;
}
int cudaEventSynchronize() __attribute__((alias("cudaDeviceSynchronize")));

// Graphs
int cudaStreamBeginCapture(Member *stream) {
  if (is_default(stream)) return last_error = cudaErrorStreamCaptureUnsupported;
  stream->capture = capture = ++captures;
  invalidated = 0;
  return 0;
}

int cudaStreamEndCapture(Member *stream, void **graph) {
  capture = 0;
  *graph = 0;
  return invalidated ? last_error = cudaErrorStreamCaptureInvalidated : new_handle(graph);
}

int cudaStreamIsCapturing(Member *stream, int *status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo(Member *stream, int *status, unsigned long long *id, void **graph) {
  if (id) *id = capture;
  if (graph) *graph = (void *)(8 * capture);
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
MAKES_HANDLE(cudaGraphInstantiateWithFlags)
int cudaGraphLaunch(void *graph, void *stream) { return launch(stream); }
