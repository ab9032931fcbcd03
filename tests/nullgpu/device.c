// The devices, which pose as A100s, and their memory.
#include "nullgpu.h"
#include <dlfcn.h>
#include <sys/mman.h>

#define MEMORY (40ul << 30)
#define CUDA_VERSION 13000
static __thread int current;

int setting(const char *name, int otherwise) {
  char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

int new_handle(void **out) {
  *out = calloc(1, 256);
  return 0;
}

// Which of the machine's GPUs is the process's `device`, under CUDA_VISIBLE_DEVICES; or -1.
static int physical(int device) {
  char *list = getenv("CUDA_VISIBLE_DEVICES");
  for (int i = 0; list && i < device; i++) {
    if (!(list = strchr(list, ','))) return -1;
    list++;
  }
  int number = !list ? device : *list ? atoi(list) : -1;
  return number < setting("NULLGPU_COUNT", 1) ? number : -1;
}

static int count(void) {
  int found = 0;
  while (physical(found) >= 0) found++;
  return found;
}

static int attribute(int which) {
  switch (which) {
  case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY:
    return 1024;
  case cudaDevAttrMaxBlockDimZ: return 64;
  case cudaDevAttrMaxGridDimX: return INT32_MAX;
  case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
  case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
  case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 166912;
  case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 167936;
  case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
  case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
  case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
  case cudaDevAttrMultiProcessorCount: return 108;
  case cudaDevAttrClockRate: return 1410000;
  case cudaDevAttrMemoryClockRate: return 1215000;
  case cudaDevAttrGlobalMemoryBusWidth: return 5120;
  case cudaDevAttrL2CacheSize: return 40 << 20;
  case cudaDevAttrComputeCapabilityMajor: return setting("NULLGPU_MAJOR", 8);
  default: return 0;
  }
}

int cudaGetDeviceCount(int *out) {
  if (setting("NULLGPU_DRIVER", CUDA_VERSION) < CUDA_VERSION) return cudaErrorInsufficientDriver;
  return (*out = count()) ? 0 : cudaErrorNoDevice;
}
GIVES(cudaDriverGetVersion, setting("NULLGPU_DRIVER", CUDA_VERSION))
GIVES(cudaRuntimeGetVersion, CUDA_VERSION)
GIVES(cudaGetDevice, current)
int cudaSetDevice(int device) { current = device; return 0; }
int cudaDeviceGetAttribute(int *out, int which) { *out = attribute(which); return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  *p = (struct cudaDeviceProp){
    .major = attribute(cudaDevAttrComputeCapabilityMajor),
    .totalGlobalMem = MEMORY, .l2CacheSize = 40 << 20, .memoryBusWidth = 5120,
    .multiProcessorCount = 108, .warpSize = 32,
    .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
    .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912,
    .sharedMemPerMultiprocessor = 167936, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
  };
  strcpy(p->name, p->major == 8 ? "NVIDIA A100 (null)" : "NVIDIA H100 (null)");
  p->uuid.bytes[15] = 1 + physical(device);
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  int version = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  *out = (struct cudaFuncAttributes){
    .maxThreadsPerBlock = 1024, .numRegs = 32, .maxDynamicSharedSizeBytes = 166912,
    .binaryVersion = version, .ptxVersion = version,
  };
  return 0;
}
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

// Memory. The host crashes if it touches the device's, as on a real GPU.
static struct { const char *start; size_t size; } pinned[65536];
static int pins;

int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = MEMORY; return 0; }

int cudaMalloc(void **out, size_t size) {
  *out = mmap(0, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}

int cudaHostRegister(void *start, size_t size) {
  int slot = __sync_fetch_and_add(&pins, 1);
  pinned[slot].start = start;
  pinned[slot].size = size;
  return 0;
}

int cudaHostAlloc(void **out, size_t size) {
  return cudaHostRegister(*out = aligned_alloc(512, size + 512), size);
}

static int is_pinned(const char *address) {
  for (int i = 0; i < pins; i++)
    if (address >= pinned[i].start && address < pinned[i].start + pinned[i].size) return 1;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const char *address) {
  out->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  out->device = current;
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
  const void *host = kind == cudaMemcpyDeviceToHost ? to : kind == cudaMemcpyHostToDevice ? from : 0;
  int error = host && !is_pinned(host) ? refuse_if_capturing(stream) : 0;
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return error ?: launch(stream);
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  null_syncs++;
  return cudaMemcpyAsync(to, from, size, kind, cudaStreamLegacy);
}

int cudaMemsetAsync(void *to, int value, size_t size, void *stream) { return launch(stream); }

// The driver, for Triton and torch's just-in-time kernels. The numbers are those of cuda.h.
enum { FUNCTION_MAX_THREADS = 0, FUNCTION_REGISTERS = 4 };
enum { POINTER_MEMORY_TYPE = 2, POINTER_ON_DEVICE = 3, POINTER_DEVICE_NUMBER = 9 };

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(
    const char *name, void **out, unsigned version, unsigned long long flags, int *status) {
  *out = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (status) *status = 0;
  return 0;
}

GIVES(cuDriverGetVersion, setting("NULLGPU_DRIVER", CUDA_VERSION))
GIVES(cuDeviceGetCount, count())
GIVES(cuCtxGetDevice, current)
MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleLoadDataEx)
MAKES_HANDLE(cuModuleGetFunction)
int cuCtxGetCurrent(void **out) { *out = ANY_POINTER; return 0; }
int cuDevicePrimaryCtxRetain(void **out) { *out = ANY_POINTER; return 0; }
int cuDeviceGet(int *out, int device) { *out = device; return 0; }
int cuDeviceGetAttribute(int *out, int which) { *out = attribute(which); return 0; }
int cuGetErrorString(int error, const char **out) { *out = "refused by the null GPU"; return 0; }
int cuPointerGetAttribute(void **out, int which, void *address) { *out = address; return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = device == current;
  return 0;
}

int cuFuncGetAttribute(int *out, int which) {
  *out = which == FUNCTION_MAX_THREADS ? 1024 : which == FUNCTION_REGISTERS ? 32 : 0;
  return 0;
}

int cuPointerGetAttributes(unsigned count, int *which, void **out, void *address) {
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == POINTER_ON_DEVICE) *(void **)out[i] = address;
    if (which[i] == POINTER_MEMORY_TYPE) *(int *)out[i] = cudaMemoryTypeDevice;
    if (which[i] == POINTER_DEVICE_NUMBER) *(int *)out[i] = current;
  }
  return 0;
}

// NVRTC asks the driver for its compile cache, and manages without one.
int cuInit(void) { return 0; }
int cuGetExportTable(void) { return cudaErrorNotSupported; }
