// A libcuda with two devices that records what the real bindings pass to it. It keeps the documented rules about
// contexts, and forbids loading code during a capture. Functions that it lacks cannot be called at all.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { SUCCESS, INVALID_VALUE, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT, INVALID_HANDLE = 400 };
enum { NOT_FOUND = 500, UNKNOWN = 999, CAPTURE_UNSUPPORTED = 900, CAPTURE_RELAXED = 2, FIRST_CONTEXT = 100 };

// A module's handle is ten times its context's, and a function's ten times its module's.
typedef uintptr_t Handle;

static __thread Handle contexts[8];
static __thread int depth, capture_mode;

// The tests read and write these.
char failing_function[64], last_launch[512];
int capturing, loads, launches;

#define MAY_FAIL() if (!strcmp(failing_function, __func__)) return UNKNOWN

int cuInit(unsigned flags) {
    MAY_FAIL();
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuDeviceGet(int* device, int index) {
    MAY_FAIL();
    *device = index;
    return index < 2 ? SUCCESS : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
    MAY_FAIL();
    *context = FIRST_CONTEXT + device;
    return SUCCESS;
}

int cuCtxGetCurrent(Handle* context) {
    MAY_FAIL();
    *context = contexts[depth];
    return SUCCESS;
}

int cuCtxSetCurrent(Handle context) {
    MAY_FAIL();
    contexts[depth] = context;
    return SUCCESS;
}

int cuCtxPushCurrent(Handle context) {
    MAY_FAIL();
    contexts[++depth] = context;
    return SUCCESS;
}

int cuCtxPopCurrent(Handle* context) {
    if (!depth) return INVALID_CONTEXT;
    *context = contexts[depth--];
    MAY_FAIL();
    return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
    MAY_FAIL();
    const int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

int cuModuleLoadData(Handle* module, const char* image) {
    MAY_FAIL();
    if (!contexts[depth]) return INVALID_CONTEXT;
    if (capturing && capture_mode != CAPTURE_RELAXED) return CAPTURE_UNSUPPORTED;
    if (memcmp(image, "\177ELF\0image", 10)) return INVALID_IMAGE;
    *module = 10 * contexts[depth];
    ++loads;
    return SUCCESS;
}

int cuModuleGetFunction(Handle* function, Handle module, const char* name) {
    MAY_FAIL();
    if (module != 10 * contexts[depth]) return INVALID_CONTEXT;
    if (capturing && capture_mode != CAPTURE_RELAXED) return CAPTURE_UNSUPPORTED;
    *function = 10 * module;
    return strcmp(name, "kernel_0") ? NOT_FOUND : SUCCESS;
}

int cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** parameters,
                   void** extra) {
    MAY_FAIL();
    if (function != 100 * contexts[depth]) return INVALID_HANDLE;
    if (parameters || !grid_x || capture_mode) return INVALID_VALUE;
    const unsigned char* buffer = NULL;
    size_t size = 0;
    for (; extra && extra[0]; extra += 2) {
        if (extra[0] == (void*)1) buffer = extra[1];
        else if (extra[0] == (void*)2) size = *(size_t*)extra[1];
        else return INVALID_VALUE;
    }
    char* end = last_launch;
    end += sprintf(end, "device %d grid %u %u %u block %u %u %u shared %u stream %#lx arguments ",
                   (int)(contexts[depth] - FIRST_CONTEXT), grid_x, grid_y, grid_z, block_x, block_y, block_z,
                   shared_bytes, stream);
    for (size_t byte = 0; byte < size; ++byte) end += sprintf(end, "%02x", buffer[byte]);
    ++launches;
    return SUCCESS;
}

// The bindings find every other function through this one.
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (status) *status = !*function;
    return SUCCESS;
}
