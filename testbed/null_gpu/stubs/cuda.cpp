// The CUDA runtime and driver of a GPU whose kernels do nothing. Functions that are not here return success.
//
// Device memory is address space that is never touched. A copy from it gives zeros, so runs are repeatable.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

namespace {

constexpr size_t MIB = 1 << 20;
constexpr size_t GRANULE = 2 * MIB;

struct Region {
    size_t bytes;
    bool pinned;
};

using Regions = std::map<uintptr_t, Region>;

struct State {
    std::recursive_mutex mutex;
    Regions mapped;
    Regions reserved;
    std::map<CUmemGenericAllocationHandle, size_t> handles;
    std::map<cudaStream_t, void *> captures;
    std::map<cudaEvent_t, cudaStream_t> recorded_under_capture;
    std::map<void *, std::set<const void *>> graph_pointers;
    size_t used = 0, peak = 0, pinned = 0, replays = 0, reads = 0;
    int devices_touched = 0;
    pid_t initialized_in = 0;
};

State &state() {
    static State *never_destroyed = new State;
    return *never_destroyed;
}

#define LOCK std::lock_guard<std::recursive_mutex> guard(state().mutex)

thread_local int current_device = 0;

int setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? atoi(value) : otherwise;
}

struct Card {
    int capability;
    char name[64];
    int processors;
    int shared_bytes;
    size_t mib;
};

// From $NULL_CARD: "capability processors MiB name".
const Card &card() {
    static const Card found = [] {
        Card card;
        int matched = sscanf(getenv("NULL_CARD"), "%d %d %zu %63[^\n]", &card.capability, &card.processors, &card.mib,
                             card.name);
        if (matched != 4) abort();
        card.shared_bytes = card.capability == 80 ? 166912 : card.capability % 10 ? 101376 : 232448;
        return card;
    }();
    return found;
}

size_t total_bytes() { return card().mib * MIB; }

size_t free_bytes() { return total_bytes() - state().used - 600 * MIB; }  // less a context

template <typename Handle>
Handle new_handle() {
    static std::atomic<uintptr_t> last{0x10000};
    return (Handle)(last += 64);
}

void complain(const char *what) { fprintf(stderr, "NULL GPU FAULT: %s\n", what); }

// The real driver does not work in a child that was forked after its first use.
bool in_bad_fork() {
    if (!state().initialized_in) state().initialized_in = getpid();
    if (state().initialized_in == getpid()) return false;
    complain("CUDA was used in a forked child");
    return true;
}

void touch_device() { state().devices_touched |= 1 << current_device; }

void *address_space(size_t bytes, int protection) {
    void *start = mmap(nullptr, bytes + GRANULE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? nullptr : (void *)(((uintptr_t)start + GRANULE - 1) & ~(GRANULE - 1));
}

Region *find(Regions &regions, const void *pointer) {
    LOCK;
    auto at = regions.upper_bound((uintptr_t)pointer);
    if (at == regions.begin()) return nullptr;
    --at;
    return (uintptr_t)pointer < at->first + at->second.bytes ? &at->second : nullptr;
}

bool on_device(const void *pointer) {
    LOCK;
    Region *region = find(state().mapped, pointer);
    return region && !region->pinned;
}

bool take(size_t bytes) {
    if (bytes > free_bytes()) return false;
    state().used += bytes;
    state().peak = std::max(state().peak, state().used);
    return true;
}

// An operation uses this memory: it must not be asleep, and a graph under capture will need it at each replay.
bool use(const void *pointer) {
    LOCK;
    if (find(state().mapped, pointer)) {
        for (auto &[stream, graph] : state().captures) state().graph_pointers[graph].insert(pointer);
    } else if (find(state().reserved, pointer)) {
        complain("an operation was given unmapped memory");
        return false;
    }
    return true;
}

cudaError_t copy(void *to, const void *from, size_t bytes) {
    if (!bytes) return cudaSuccess;
    if (!use(to) || !use(from)) return cudaErrorIllegalAddress;
    if (on_device(from) && !on_device(to)) state().reads++;
    if (on_device(to) || bytes > MIB) return cudaSuccess;  // large copies would only fill the host's memory
    if (on_device(from))
        memset(to, 0, bytes);
    else
        memmove(to, from, bytes);
    return cudaSuccess;
}

int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY:
        case cudaDevAttrReservedSharedMemoryPerBlock:
            return 1024;
        case cudaDevAttrMaxBlockDimZ:
            return 64;
        case cudaDevAttrMaxGridDimX:
            return 2147483647;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ:
            return 65535;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            return 49152;
        case cudaDevAttrTotalConstantMemory:
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor:
            return 65536;
        case cudaDevAttrWarpSize:
        case cudaDevAttrMaxBlocksPerMultiprocessor:
            return 32;
        case cudaDevAttrClockRate:
            return 1980000;
        case cudaDevAttrMultiProcessorCount:
            return card().processors;
        case cudaDevAttrMemoryClockRate:
            return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth:
            return 5120;
        case cudaDevAttrL2CacheSize:
            return 50 * MIB;
        case cudaDevAttrMaxThreadsPerMultiProcessor:
            return 2048;
        case cudaDevAttrComputeCapabilityMajor:
            return card().capability / 10;
        case cudaDevAttrComputeCapabilityMinor:
            return card().capability % 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
            return card().shared_bytes + 1024;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
            return card().shared_bytes;
        case cudaDevAttrClusterLaunch:
            return card().capability >= 90;
        case cudaDevAttrCanMapHostMemory:
        case cudaDevAttrUnifiedAddressing:
        case cudaDevAttrCooperativeLaunch:
        case cudaDevAttrMemoryPoolsSupported:
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
            return 1;
        default:
            return 0;
    }
}

void *driver_function(const char *name) {
    static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *newer = dlsym(driver, (std::string(name) + "_v2").c_str());
    return newer ? newer : dlsym(driver, name);
}

}  // namespace

extern "C" {

// For the other stubs and the wrapper.

int null_capability() { return card().capability; }

int null_gpus() { return setting("NULL_GPUS", 1); }

const char *null_name() { return card().name; }

size_t null_total() { return total_bytes(); }

size_t null_used() { return state().used; }

size_t null_peak() {
    size_t peak = state().peak;
    state().peak = state().used;
    return peak;
}

size_t null_pinned() { return state().pinned; }

size_t null_devices_touched() { return state().devices_touched; }

size_t null_graphs() { return state().graph_pointers.size(); }

size_t null_replays() { return state().replays; }

size_t null_reads() { return state().reads; }  // copies to the host, for most of which it waits

int null_use(const void *pointer) { return use(pointer); }

// The runtime: devices.

cudaError_t cudaGetDeviceCount(int *count) {
    *count = null_gpus();
    return in_bad_fork() ? cudaErrorInitializationError : cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return in_bad_fork() ? cudaErrorInitializationError : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    touch_device();
    return in_bad_fork() ? cudaErrorInitializationError : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {};
    strcpy(properties->name, card().name);
    properties->uuid.bytes[0] = device + 1;
    properties->pciBusID = device;
    properties->totalGlobalMem = total_bytes();
    properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
    properties->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    properties->warpSize = attribute(cudaDevAttrWarpSize);
    properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    properties->unifiedAddressing = 1;
    for (int axis = 0; axis < 3; axis++) {
        properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
    *can = 1;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDA_VERSION;
    return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t) { return "cudaErrorNull"; }

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaErrorMemoryAllocation:
            return "out of memory";
        case cudaErrorInitializationError:
            return "initialization error";
        case cudaErrorIllegalAddress:
            return "an illegal memory access was encountered";
        case cudaErrorStreamCaptureUnsupported:
            return "operation not permitted when stream is capturing";
        default:
            return "null gpu error";
    }
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long,
                                    cudaDriverEntryPointQueryResult *result) {
    *function = driver_function(name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPoint(name, function, 0, result);
}

// The runtime: memory.

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    LOCK;
    touch_device();
    if (!take(bytes)) return cudaErrorMemoryAllocation;
    *pointer = address_space(bytes, PROT_NONE);
    state().mapped[(uintptr_t)*pointer] = {bytes, false};
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) {
    LOCK;
    touch_device();
    *pointer = address_space(bytes, PROT_READ | PROT_WRITE);
    state().mapped[(uintptr_t)*pointer] = {bytes, true};
    state().pinned += bytes;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

cudaError_t cudaFree(void *pointer) {
    LOCK;
    if (auto entry = state().mapped.extract((uintptr_t)pointer)) {
        (entry.mapped().pinned ? state().pinned : state().used) -= entry.mapped().bytes;
        munmap(pointer, entry.mapped().bytes);
    }
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = free_bytes();
    *total = total_bytes();
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) {
    *device = host;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    LOCK;
    Region *region = find(state().mapped, pointer);
    *attributes = {};
    attributes->type = !region          ? cudaMemoryTypeUnregistered
                       : region->pinned ? cudaMemoryTypeHost
                                        : cudaMemoryTypeDevice;
    attributes->device = current_device;
    attributes->devicePointer = (void *)pointer;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) { return copy(to, from, bytes); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    return copy(to, from, bytes);
}

cudaError_t cudaMemset(void *to, int, size_t bytes) {
    return !bytes || use(to) ? cudaSuccess : cudaErrorIllegalAddress;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t) { return cudaMemset(to, value, bytes); }

// The runtime: streams, events and graphs.

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    touch_device();
    *stream = new_handle<cudaStream_t>();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCK;
    return state().captures.count(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *argument) {
    function(argument);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new_handle<cudaEvent_t>();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCK;
    state().recorded_under_capture.erase(event);
    if (state().captures.count(stream)) state().recorded_under_capture[event] = stream;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

// A stream joins a capture by waiting for one of its events, as the stream of a shared expert does.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    LOCK;
    if (state().recorded_under_capture.count(event)) {
        state().captures[stream] = state().captures[state().recorded_under_capture[event]];
    }
    return cudaSuccess;
}

// So slow that autotuners try each kernel only once or twice.
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t, cudaEvent_t) {
    *ms = 50;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    LOCK;
    void *graph = state().captures[stream] = new_handle<void *>();
    state().graph_pointers[graph] = {};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    LOCK;
    *graph = (cudaGraph_t)state().captures[stream];
    state().captures.clear();  // with the streams that joined it
    state().recorded_under_capture.clear();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    LOCK;
    *status = state().captures.count(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **, size_t *count) {
    LOCK;
    void *captured = state().captures.count(stream) ? state().captures[stream] : nullptr;
    if (id) *id = (uintptr_t)captured;
    if (graph) *graph = (cudaGraph_t)captured;
    if (dependencies) *dependencies = nullptr;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return cudaGraphInstantiate(executable, graph, 0);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    LOCK;
    state().replays++;
    for (const void *pointer : state().graph_pointers[graph]) {
        if (!find(state().mapped, pointer)) {
            complain("a graph was replayed with memory that is asleep or freed");
            return cudaErrorIllegalAddress;
        }
    }
    return cudaSuccess;
}

// The runtime: kernels.

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *, cudaJitOption *, void **, unsigned,
                                cudaLibraryOption *, void **, unsigned) {
    *library = new_handle<cudaLibrary_t>();
    return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t, const char *) {
    *kernel = new_handle<cudaKernel_t>();
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = card().capability;
    attributes->maxDynamicSharedSizeBytes = card().shared_bytes;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *, const cudaLaunchConfig_t *) {
    *clusters = 64;
    return cudaSuccess;
}

// The driver: devices and contexts.

CUresult cuInit(unsigned) { return in_bad_fork() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = null_gpus();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int, CUdevice) {
    strcpy(name, card().name);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)0x1000;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit) {
    *value = 1 << 30;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    state().devices_touched |= 1 << device;
    return cuCtxGetCurrent(context);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = state().devices_touched >> device & 1;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char **name) {
    *name = "CUDA_ERROR_NULL";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *result) {
    *function = driver_function(name);
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

// A statically linked runtime needs these undocumented tables, and so finds no GPU.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

// The driver: kernels.

CUresult cuModuleLoad(CUmodule *module, const char *) {
    *module = new_handle<CUmodule>();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *) { return cuModuleLoad(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) {
    *function = new_handle<CUfunction>();
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute which, CUkernel, CUdevice) {
    return cuFuncGetAttribute(value, which, nullptr);
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction, const CUlaunchConfig *) {
    *clusters = 64;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int, size_t) {
    *blocks = 2;
    return CUDA_SUCCESS;
}

// Triton's and inductor's launchers ask this of every tensor that they pass to a kernel.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    if (!use((void *)pointer) || !find(state().mapped, (void *)pointer)) return CUDA_ERROR_INVALID_VALUE;
    if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

// The driver: virtual memory, for vLLM's sleep mode and torch's expandable segments.

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    *bytes = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    LOCK;
    *pointer = (CUdeviceptr)address_space(bytes, PROT_NONE);
    state().reserved[*pointer] = {bytes, false};
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
    LOCK;
    state().reserved.erase(pointer);
    munmap((void *)pointer, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *,
                     unsigned long long) {
    LOCK;
    if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = new_handle<CUmemGenericAllocationHandle>();
    state().handles[*handle] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    LOCK;
    auto entry = state().handles.extract(handle);
    if (!entry) return CUDA_ERROR_INVALID_VALUE;
    state().used -= entry.mapped();
    return CUDA_SUCCESS;
}

// A peer's memory, as in an engine with TP, costs this GPU nothing.
CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle, CUmemAllocationHandleType,
                                      unsigned long long) {
    *(int *)file = open("/dev/null", O_RDONLY);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *, CUmemAllocationHandleType) {
    LOCK;
    *handle = new_handle<CUmemGenericAllocationHandle>();
    state().handles[*handle] = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long) {
    LOCK;
    return state().mapped.insert({pointer, {bytes, false}}).second ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t) {
    LOCK;
    return state().mapped.erase(pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
