// cuBLAS, cuDNN and NCCL. Each product, convolution or collective counts as one launch.
#include "nullgpu.h"

typedef struct { void *stream; } Handle;
typedef void *Unused; // any argument that is an integer or a pointer

#define SETS_STREAM(name) int name(Handle *handle, void *stream) { handle->stream = stream; return 0; }
#define LAUNCHES(name) int name(Handle *handle) { return launch(handle->stream); }

// cuBLAS
MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SETS_STREAM(cublasSetStream_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)

int cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                   Unused, Unused, Unused, Unused, Unused, void *stream) {
  return launch(stream);
}

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                                   void *found, int *count) {
  memset(found, 0, 96); // the size of one cublasLtMatmulHeuristicResult_t
  *count = 1;
  return 0;
}

// cuDNN. It offers one engine for everything, which needs no workspace. The numbers are cudnn.h's.
enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, GRAPH_ENGINE_COUNT = 802, TYPE_INT64 = 4 };

MAKES_HANDLE(cudnnCreate)
SETS_STREAM(cudnnSetStream)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
int cudnnBackendCreateDescriptor(int kind, void **out) { *out = ANY_POINTER; return 0; }

int cudnnBackendGetAttribute(Unused, int name, int type, int64_t room, int64_t *count, void *out) {
  if (count) *count = name == HEURISTIC_RESULTS || name == CONFIG_ENGINE || type == TYPE_INT64;
  if (type == TYPE_INT64 && out && room) *(int64_t *)out = name == GRAPH_ENGINE_COUNT;
  return 0;
}

#define NEEDS_NO_SPACE(name, ...) int name(__VA_ARGS__, size_t *size) { *size = 0; return 0; }
NEEDS_NO_SPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize,
               Unused, Unused, Unused, Unused, Unused)
NEEDS_NO_SPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize,
               Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused)
NEEDS_NO_SPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize,
               Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused)

// NCCL. With NULLGPU_TRACE, each rank lists its collectives: unequal lists would hang a real job.
MAKES_HANDLE(ncclCommInitRank)
MAKES_HANDLE(ncclCommInitRankConfig)
MAKES_HANDLE(ncclCommInitRankScalable)
int ncclGetUniqueId(char *id) { memset(id, 1, 128); return 0; }
int ncclCommSplit(void *group, int colour, int key, void **out) { return new_handle(out); }
int ncclCommCount(void *group, int *out) { *out = setting("WORLD_SIZE", 1); return 0; }
int ncclCommUserRank(void *group, int *out) { *out = setting("RANK", 0); return 0; }
int ncclCommGetAsyncError(void *group, int *out) { *out = 0; return 0; }

static int collective(const char *name, size_t count, int type, void *stream) {
  static FILE *trace;
  char *path;
  if (!trace && getenv("NULLGPU_TRACE") &&
      asprintf(&path, "%s.%d", getenv("NULLGPU_TRACE"), setting("RANK", 0)) > 0)
    trace = fopen(path, "w");
  if (trace) {
    fprintf(trace, "%s %zu %d\n", name, count, type);
    fflush(trace);
  }
  null_collectives++;
  return launch(stream);
}

// The arguments between the type and the stream vary. Newer NCCLs add a twin that takes a config.
#define COLLECTIVE(name, ...)                                                           \
  int name(void *from, void *to, size_t count, int type, __VA_ARGS__, void *stream) {   \
    return collective(#name, count, type, stream);                                      \
  }                                                                                     \
  int name##Config() __attribute__((alias(#name)));
COLLECTIVE(ncclAllReduce, int operation, void *group)
COLLECTIVE(ncclAllGather, void *group)
COLLECTIVE(ncclReduce, int operation, int root, void *group)
COLLECTIVE(ncclReduceScatter, int operation, void *group)
COLLECTIVE(ncclBroadcast, int root, void *group)

int ncclBcast(void *buffer, size_t count, int type, int root, void *group, void *stream) {
  return collective("ncclBcast", count, type, stream);
}
