// Stands in for as much of libcudart and libcuda as PyTorch and our launcher need. It has two devices.
// Device memory cannot be touched at its own address. The bytes lie `mock_distance` further on.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// The wheel of the runtime lacks the header that defines these.
#define __DOXYGEN_ONLY__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define CUDART_CB
#include <cuda.h>
#include <driver_types.h>

namespace {

using Address = uintptr_t;
constexpr int devices = 2;
constexpr Address device_bytes = Address(1) << 40, distance = devices * device_bytes, page = 4096;
const auto base = Address(mmap(nullptr, 2 * distance, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

std::mutex lock;
std::map<Address, size_t> allocations;
Address used[devices];
std::atomic<Address> handles{100};

// A context is the number of its device plus one, and zero is none.
thread_local std::vector<Address> contexts{0};
thread_local int capture_mode = cudaStreamCaptureModeGlobal;
thread_local int last_error = cudaSuccess;

struct Stream {
    int device;
};
struct Module {
    Address context;
    std::string image;
};
struct Function {
    Module* module;
    std::string name;
};

int failure(int code) { return last_error = code; }
int current_device() { return contexts.back() ? contexts.back() - 1 : 0; }
int device_of(Address address) { return address - base < distance ? (address - base) / device_bytes : -1; }
char* bytes_at(const void* address) { return (char*)address + (device_of(Address(address)) < 0 ? 0 : distance); }
double now() { return 1e-6 * std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace

extern "C" {

// device.py reads and writes these.
Address mock_distance = distance, mock_captured_stream, mock_capture;
int (*mock_replay)(Address graph);
int (*mock_launch)(const char* image, size_t image_bytes, const char* name, int device, unsigned blocks,
                   unsigned threads, Address stream, const char* arguments, size_t argument_bytes);
int mock_device_of(Address address) { return device_of(address); }

static bool forbidden() { return mock_capture && capture_mode != cudaStreamCaptureModeRelaxed; }
static bool is_captured(Address stream) { return mock_capture && stream == mock_captured_stream; }
static int wait(bool refused) { return refused ? failure(cudaErrorStreamCaptureUnsupported) : 0; }

// Devices

int cudaGetDeviceCount(int* count) { return *count = devices, 0; }
int cudaGetDevice(int* device) { return *device = current_device(), 0; }
int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0; }
int cudaDeviceSynchronize() { return wait(mock_capture); }
int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() { return std::exchange(last_error, 0); }

int cudaSetDevice(int device) {
    if (device < 0 || device >= devices) return failure(cudaErrorInvalidDevice);
    return contexts.back() = device + 1, 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "Mock GPU");
    properties->major = 9, properties->totalGlobalMem = device_bytes, properties->multiProcessorCount = 132;
    properties->warpSize = 32, properties->maxThreadsPerBlock = 1024, properties->maxThreadsPerMultiProcessor = 2048;
    return 0;
}

// Memory

int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = device_bytes, 0; }

int cudaMalloc(Address* address, size_t size) {
    if (forbidden()) return failure(cudaErrorStreamCaptureUnsupported);
    std::lock_guard guard(lock);
    Address& taken = used[current_device()];
    *address = base + current_device() * device_bytes + taken;
    if (size > device_bytes - taken || mprotect((char*)*address + distance, size, PROT_READ | PROT_WRITE)) {
        return failure(cudaErrorMemoryAllocation);
    }
    // As a float of any type, this is NaN.
    memset((char*)*address + distance, 0xff, size);
    allocations[*address] = size, taken += (size / page + 2) * page;
    return 0;
}

int cudaFree(Address address) {
    if (forbidden()) return failure(cudaErrorStreamCaptureUnsupported);
    std::lock_guard guard(lock);
    if (const auto found = allocations.extract(address)) {
        mmap((char*)address + distance, found.mapped(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    return 0;
}

int cudaHostAlloc(void** address, size_t size, unsigned) { return posix_memalign(address, page, size); }
int cudaFreeHost(void* address) { return free(address), 0; }

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, Address address) {
    *attributes = {};
    attributes->device = device_of(address);
    attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int, Address) {
    return memmove(bytes_at(to), bytes_at(from), size), 0;
}

// Streams, events and graphs

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, 0; }
int cudaStreamCreateWithPriority(Stream** stream, unsigned, int) { return *stream = new Stream{current_device()}, 0; }
int cudaStreamSynchronize(Address stream) { return wait(is_captured(stream) || forbidden()); }
int cudaStreamQuery(Address) { return 0; }
int cudaStreamWaitEvent(Address, double*, unsigned) { return 0; }

int cudaEventCreateWithFlags(double** event, unsigned) { return *event = new double(), 0; }
int cudaEventDestroy(double* event) { return delete event, 0; }
int cudaEventRecord(double* event, Address) { return *event = now(), 0; }
int cudaEventRecordWithFlags(double* event, Address, unsigned) { return *event = now(), 0; }
int cudaEventQuery(double*) { return 0; }
int cudaEventSynchronize(double*) { return wait(forbidden()); }
int cudaEventElapsedTime(float* time, double* start, double* end) { return *time = *end - *start, 0; }

int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cudaStreamBeginCapture(Address stream, int) { return mock_captured_stream = stream, mock_capture = ++handles, 0; }
int cudaStreamEndCapture(Address, Address* graph) { return *graph = std::exchange(mock_capture, 0), 0; }
int cudaStreamIsCapturing(Address stream, int* status) { return *status = is_captured(stream), 0; }

int cudaStreamGetCaptureInfo(Address stream, int* status, Address* id, Address* graph, void*, void*, size_t* count) {
    if (id) *id = mock_capture;
    if (graph) *graph = mock_capture;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Address, void*, size_t* count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(Address* ready, Address graph, uint64_t) { return *ready = graph, 0; }
int cudaGraphLaunch(Address graph, Address) { return mock_replay(graph); }
int cudaGraphDestroy(Address) { return 0; }
int cudaGraphExecDestroy(Address) { return 0; }

// A kernel of PyTorch that operators.py has not replaced must not pass for having run.

int __cudaPushCallConfiguration() { return failure(cudaErrorNotSupported); }
int cudaLaunchKernel() { return failure(cudaErrorNotSupported); }
int cudaLaunchKernelExC() { return failure(cudaErrorNotSupported); }

// The driver

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(contexts.back()), CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) {
    return *device = index, index < devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return *context = CUcontext(device + 1L), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
    return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return contexts.back() = Address(context), CUDA_SUCCESS; }

#undef cuCtxPushCurrent
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(Address(context)), CUDA_SUCCESS; }

#undef cuCtxPopCurrent
CUresult cuCtxPopCurrent(CUcontext* context) {
    if (contexts.size() == 1) return CUDA_ERROR_INVALID_CONTEXT;
    return *context = CUcontext(contexts.back()), contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return CUresult(cudaThreadExchangeStreamCaptureMode((int*)mode));
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (!contexts.back()) return CUDA_ERROR_INVALID_CONTEXT;
    if (forbidden()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const auto* header = static_cast<const Elf64_Ehdr*>(image);
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    // The table of sections comes after their contents.
    return *module = CUmodule(new Module{contexts.back(), {(const char*)image, header->e_shoff}}), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    auto* module = reinterpret_cast<Module*>(handle);
    if (module->context != contexts.back()) return CUDA_ERROR_INVALID_CONTEXT;
    if (module->image.find(".text." + std::string(name) + '\0') == std::string::npos) return CUDA_ERROR_NOT_FOUND;
    return *function = CUfunction(new Function{module, name}), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned rows, unsigned planes, unsigned threads,
                        unsigned thread_rows, unsigned thread_planes, unsigned shared_bytes, CUstream stream,
                        void** parameters, void** extra) {
    const auto& [module, name] = *reinterpret_cast<Function*>(handle);
    const bool legacy = !stream || stream == CU_STREAM_LEGACY;
    if (module->context != contexts.back()) return CUDA_ERROR_INVALID_HANDLE;
    if (!legacy && reinterpret_cast<Stream*>(stream)->device != current_device()) return CUDA_ERROR_INVALID_HANDLE;
    if (rows * planes * thread_rows * thread_planes != 1 || shared_bytes || parameters) return CUDA_ERROR_NOT_SUPPORTED;
    std::map<void*, void*> given;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) given[extra[0]] = extra[1];
    const auto* size = static_cast<size_t*>(given[CU_LAUNCH_PARAM_BUFFER_SIZE]);
    return CUresult(mock_launch(module->image.data(), module->image.size(), name.c_str(), current_device(), blocks,
                                threads, legacy ? 0 : Address(stream), (char*)given[CU_LAUNCH_PARAM_BUFFER_POINTER],
                                size ? *size : 0));
}

// The bindings and PyTorch find the driver's functions through these.

static void* own_function(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name); }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
    *function = own_function(name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* status) {
    *function = own_function(name) ? own_function(name) : (void*)unsupported;
    if (status) *status = 0;
    return 0;
}

}  // extern "C"
