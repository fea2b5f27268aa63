// A simulated CUDA driver: two devices whose memory is host memory, for the real pycuda and cuda-bindings.
//
// It is as late as a real one may be: queued work runs only when its stream is waited for, and fresh memory
// is poisoned, so a missing wait gives wrong answers every time. A call that breaks a rule of CUDA's, or
// frees what queued work still needs, is printed and counted as a "violation".
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// ---- The runtime's own kernel, run one thread after another

typedef struct { unsigned x, y, z; } Dim;
static __thread Dim blockIdx, blockDim, threadIdx;
#define KERNEL static
#define __device__
#include "letterbox.cu"

typedef struct {
    Dim grid, block;
    struct { const char* sources; void* out; const void* levels; int source_bytes, height, width, pad, item_bytes, rgb; } a;
} Launch;

static void run_kernel(const Launch* l) {
#define EACH(index, size) for (index = 0; index < size; index++)
    blockDim = l->block;
    EACH(blockIdx.z, l->grid.z) EACH(blockIdx.y, l->grid.y) EACH(blockIdx.x, l->grid.x)
    EACH(threadIdx.y, l->block.y) EACH(threadIdx.x, l->block.x)
        letterbox(l->a.sources, l->a.out, l->a.levels, l->a.source_bytes, l->a.height, l->a.width, l->a.pad,
                  l->a.item_bytes, l->a.rgb);
}

// ---- State

typedef struct Work {
    struct Work* next;
    enum { COPY, ROWS, LAUNCH, CALL, WAIT } kind;
    void* to;  // for CALL, its argument; for WAIT, the other stream
    const void* from;
    size_t bytes;  // for WAIT, how much of that stream's work must have finished
    size_t rows, to_pitch, from_pitch;  // for ROWS, each of `bytes`
    Launch launch;
    CUhostFn call;
} Work;

struct CUctx_st { CUdevice device; int active; struct Resource* default_stream; };

typedef enum { DEVICE_MEMORY, PINNED_MEMORY, STREAM, MODULE, GRAPH, EVENT, DECODER } Kind;

// Anything that must be freed. A stream, module, graph or event handle is the address of its Resource.
typedef struct Resource {
    struct Resource* next;
    Kind kind;
    CUcontext context;
    char* start;
    size_t bytes;
    Work* work;
    size_t queued, finished;  // a stream's work so far; for an event, `queued` is its place in `recorded_on`
    int running;
    struct Resource* recorded_on;
    unsigned flags;
    double milliseconds;
} Resource;

enum { DEVICES = 2, MAJOR = 8, MINOR = 9, POISON = 0x7f };
static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static Resource* resources;
static pid_t started_in;
static int version = 13000, violations, discard_work;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static __thread CUcontext stack[16];
static __thread int depth;
static __thread Resource *captured_stream, *captured_graph;
static __thread int capture_spoiled;

// ---- What tests ask and set

typedef struct { char name[48]; int calls, fail_at; CUresult failure; } Entry;

static Entry* entry(const char* name) {
    static Entry entries[96];
    Entry* e = entries;
    while (e->name[0] && strcmp(e->name, name)) e++;
    if (!e->name[0]) strcpy(e->name, name);
    return e;
}

int sim_calls(const char* name) { return entry(name)->calls; }
int sim_violations(void) { return violations; }
void sim_set_version(int value) { version = value; }
void sim_discard_work(int value) { discard_work = value; }

// From its nth call on, `name` returns `failure`; a failure of 0 mends it.
void sim_fail(const char* name, int nth, CUresult failure) {
    entry(name)->fail_at = entry(name)->calls + nth;
    entry(name)->failure = failure;
}

int sim_resources(void) {
    int count = 0;
    for (Resource* r = resources; r; r = r->next) count += r != r->context->default_stream;
    return count;
}

static CUresult violation(const char* where, const char* what) {
    fprintf(stderr, "simulated driver: %s: %s\n", where, what);
    violations++;
    return CUDA_ERROR_INVALID_VALUE;
}

// ---- The checks that every call makes

static void unlock(int* unused) { pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, what) if (!(condition)) return violation(__func__, what)
#define ENTER                                                                        \
    LOCK;                                                                            \
    static Entry* self;                                                              \
    self = self ?: entry(__func__);                                                  \
    if (++self->calls >= self->fail_at && self->failure) return self->failure;       \
    REQUIRE(!started_in || started_in == getpid(), "called in a forked child")
#define IN_CONTEXT ENTER; REQUIRE(depth, "no current context")
#define NOT_CAPTURING                                                                \
    if (captured_stream) return capture_spoiled = 1, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define FIND(name, kind, handle)                                                     \
    Resource* name = find(kind, (const void*)(handle), 1);                           \
    REQUIRE(name, "not a live " #kind " of the current context")

static int holds(const Resource* r, const void* address, size_t bytes) {
    return (const char*)address >= r->start && (const char*)address + bytes <= r->start + r->bytes;
}

static Resource* create(Kind kind);

static Resource* find(Kind kind, const void* address, size_t bytes) {
    if (kind == STREAM && !address && depth)  // No other stream waits for this one, since all are non-blocking.
        return stack[depth - 1]->default_stream = stack[depth - 1]->default_stream ?: create(STREAM);
    for (Resource* r = resources; r; r = r->next)
        if (r->kind == kind && depth && r->context == stack[depth - 1] && holds(r, address, bytes)) return r;
    return NULL;
}

int sim_is_device_memory(const void* address, size_t bytes) {
    LOCK;
    return find(DEVICE_MEMORY, address, bytes) != NULL;
}

static Resource* create(Kind kind) {
    Resource* r = malloc(sizeof *r);
    *r = (Resource){.next = resources, .kind = kind, .context = stack[depth - 1], .start = (char*)r, .bytes = 1};
    return resources = r;
}

static CUresult destroy(Resource* r) {
    Resource** link = &resources;
    while (*link != r) link = &(*link)->next;
    *link = r->next;
    for (Work *w = r->work, *next; w; w = next) next = w->next, free(w);
    if (r->start != (char*)r) free(r->start);
    free(r);
    return CUDA_SUCCESS;
}

static CUresult queue(Resource* stream, Work work) {
    if (stream == captured_stream && capture_spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (discard_work && stream != captured_stream) return CUDA_SUCCESS;
    Work** link = &(stream == captured_stream ? captured_graph : stream)->work;
    while (*link) link = &(*link)->next;
    work.next = NULL;
    *link = memcpy(malloc(sizeof work), &work, sizeof work);
    stream->queued += stream != captured_stream;
    return CUDA_SUCCESS;
}

static int run_next(Resource* stream);

static void run_until(Resource* stream, size_t place) {
    for (Resource* r = resources; r; r = r->next)
        if (r == stream && r->kind == STREAM) {  // One that is gone had no work left.
            while (stream->finished < place && run_next(stream)) {}
            return;
        }
}

// Runs without the mutex, since a CALL takes Python's lock, which a thread that wants the mutex may hold.
static int run_next(Resource* stream) {
    Work* w = stream->work;
    if (stream->running) return pthread_mutex_unlock(&mutex), sched_yield(), pthread_mutex_lock(&mutex), 1;
    if (!w) return 0;
    stream->work = w->next, stream->running = 1;
    if (w->kind == WAIT) run_until(w->to, w->bytes);
    pthread_mutex_unlock(&mutex);
    if (w->kind == COPY) memcpy(w->to, w->from, w->bytes);
    for (size_t row = 0; w->kind == ROWS && row < w->rows; row++)
        memcpy((char*)w->to + row * w->to_pitch, (const char*)w->from + row * w->from_pitch, w->bytes);
    if (w->kind == LAUNCH) run_kernel(&w->launch);
    if (w->kind == CALL) w->call(w->to);
    pthread_mutex_lock(&mutex);
    stream->finished++, stream->running = 0;
    free(w);
    return 1;
}

// ---- Devices and contexts

CUresult cuInit(unsigned flags) { ENTER; started_in = getpid(); return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* out) { *out = version; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { ENTER; *count = DEVICES; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice d) { snprintf(name, size, "Simulated GPU %d", d); return 0; }
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice d) { *major = MAJOR, *minor = MINOR; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice d) { ENTER; *out = &contexts[d]; return contexts[d].active = 1, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned* flags, int* active) { return *flags = 0, *active = contexts[d].active, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { ENTER; stack[depth++] = context; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* out) { IN_CONTEXT; *out = stack[--depth]; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* out) { *out = depth ? stack[depth - 1] : NULL; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* out) { IN_CONTEXT; *out = stack[depth - 1]->device; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* out, int ordinal) {
    ENTER;
    REQUIRE(started_in, "cuInit was not called");
    *out = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice d) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *out = MAJOR, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *out = MINOR, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT) return *out = 512, CUDA_SUCCESS;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorString(CUresult status, const char** out) {
    *out = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "simulated failure";
    return CUDA_SUCCESS;
}

// NVRTC asks for the driver's private compilation cache, and calls this without checking that it exists.
CUresult cuGetExportTable(const void** out, const CUuuid* id) { *out = NULL; return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char* name, void** out, int wanted, cuuint64_t flags, CUdriverProcAddressQueryResult* found) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *out = dlsym(library, versioned) ?: dlsym(library, name);
    if (found) *found = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

// ---- Memory

static CUresult allocate(Kind kind, void** out, size_t bytes) {
    NOT_CAPTURING;
    REQUIRE(bytes, "zero bytes");
    Resource* r = create(kind);
    if (posix_memalign(out, 512, bytes)) abort();
    r->start = memset(*out, POISON, r->bytes = bytes);
    return CUDA_SUCCESS;
}

static CUresult release(Resource* memory) {
    NOT_CAPTURING;
    Resource* legacy = memory->context->default_stream;  // FFmpeg counts on a free to wait for its copies.
    if (legacy && memory->kind == DEVICE_MEMORY) run_until(legacy, legacy->queued);
    for (Resource* r = resources; r; r = r->next)
        for (Work* w = r->kind == STREAM ? r->work : NULL; w; w = w->next)
            REQUIRE(!holds(memory, w->to, 1) && !holds(memory, w->from, 1), "queued work needs this memory");
    return destroy(memory);
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) { IN_CONTEXT; return allocate(DEVICE_MEMORY, (void**)out, bytes); }
CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned flags) { IN_CONTEXT; return allocate(PINNED_MEMORY, out, bytes); }
CUresult cuMemFree(CUdeviceptr address) { IN_CONTEXT; FIND(r, DEVICE_MEMORY, address); return release(r); }
CUresult cuMemFreeHost(void* address) { IN_CONTEXT; FIND(r, PINNED_MEMORY, address); return release(r); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    REQUIRE(find(DEVICE_MEMORY, (void*)to, bytes), "the target is not inside a device allocation");
    REQUIRE(find(PINNED_MEMORY, from, bytes), "an upload from pageable memory blocks the host");
    return queue(stream, (Work){.kind = COPY, .to = (void*)to, .from = from, .bytes = bytes});
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    REQUIRE(find(DEVICE_MEMORY, (void*)from, bytes), "the source is not inside a device allocation");
    REQUIRE(stream != captured_stream || find(PINNED_MEMORY, to, bytes), "a captured copy to pageable memory");
    return queue(stream, (Work){.kind = COPY, .to = to, .from = (void*)from, .bytes = bytes});
}

// FFmpeg's copy of a frame. It may begin at once, so whoever still reads the target reads poison.
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* c, CUstream handle) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    const int download = c->dstMemoryType == CU_MEMORYTYPE_HOST;
    void* to = download ? c->dstHost : (void*)c->dstDevice;
    const size_t span = (download ? c->srcPitch : c->dstPitch) * (c->Height - 1) + c->WidthInBytes;
    REQUIRE(find(DEVICE_MEMORY, download ? (void*)c->srcDevice : to, span), "not inside an allocation of this context");
    if (!download && !discard_work) memset(to, POISON, span);
    return queue(stream, (Work){.kind = ROWS, .to = to, .from = (void*)c->srcDevice, .bytes = c->WidthInBytes,
                                .rows = c->Height, .to_pitch = c->dstPitch, .from_pitch = c->srcPitch});
}

// ---- Streams and kernels

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags & CU_STREAM_NON_BLOCKING, "a blocking stream waits for every user of the default stream");
    *out = (CUstream)create(STREAM);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    REQUIRE(stream != captured_stream, "the stream is being captured");
    for (Work* w = stream->work; w; w = w->next) REQUIRE(w->kind == WAIT, "the stream still has work to do");
    return destroy(stream);
}

CUresult cuStreamSynchronize(CUstream handle) {
    IN_CONTEXT;
    NOT_CAPTURING;
    FIND(stream, STREAM, handle);
    REQUIRE(!handle || !stream->running, "two threads wait for one stream, which this driver cannot run");
    while (run_next(stream)) {}
    return CUDA_SUCCESS;
}

// Each poll lets one piece of work finish.
CUresult cuStreamQuery(CUstream handle) {
    IN_CONTEXT;
    NOT_CAPTURING;
    FIND(stream, STREAM, handle);
    return run_next(stream) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* out) {
    *out = capture_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if ((Resource*)handle != captured_stream) *out = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn call, void* argument) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    return queue(stream, (Work){.kind = CALL, .call = call, .to = argument});
}

CUresult cuModuleLoadDataEx(CUmodule* out, const void* image, unsigned count, CUjit_option* options, void** values) {
    for (unsigned i = 0; i < count; i++)
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = 0;
    IN_CONTEXT;
    REQUIRE(!memcmp(image, "\177ELF", 4) || strstr(image, ".target"), "neither a cubin nor PTX");
    *out = (CUmodule)create(MODULE);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) { IN_CONTEXT; FIND(module, MODULE, handle); return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
    *out = (CUfunction)module;
    return strcmp(name, "letterbox") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetBlockShape(CUfunction function, int x, int y, int z) { IN_CONTEXT; return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream handle, void** parameters, void** extra) {
    IN_CONTEXT;
    FIND(module, MODULE, function);
    FIND(stream, STREAM, handle);
    Launch l = {{gx, gy, gz}, {bx, by, bz}};
    const size_t bytes = offsetof(__typeof__(l.a), rgb) + sizeof l.a.rgb;
    REQUIRE(gx && gy && gz && gy < 65536 && gz < 65536 && bx * by * bz <= 1024, "bad grid or block");
    REQUIRE(extra && *(size_t*)extra[3] == bytes, "the arguments are not the kernel's");
    memcpy(&l.a, extra[1], bytes);
    REQUIRE(find(DEVICE_MEMORY, l.a.sources, (size_t)gz * l.a.source_bytes), "reads outside an allocation");
    REQUIRE(find(DEVICE_MEMORY, l.a.out, (size_t)gz * l.a.height * l.a.width * 3 * l.a.item_bytes),
            "writes outside an allocation");
    REQUIRE(l.a.item_bytes == 1 || find(DEVICE_MEMORY, l.a.levels, 768 * l.a.item_bytes), "has no table of levels");
    return queue(stream, (Work){.kind = LAUNCH, .launch = l, .from = l.a.sources, .to = l.a.out});
}

// ---- Events

static void stamp(void* event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    ((Resource*)event)->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

CUresult cuEventCreate(CUevent* out, unsigned flags) {
    IN_CONTEXT;
    Resource* event = create(EVENT);
    event->flags = flags;
    *out = (CUevent)event;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) { IN_CONTEXT; FIND(event, EVENT, handle); return release(event); }

CUresult cuEventRecord(CUevent event_handle, CUstream handle) {
    IN_CONTEXT;
    FIND(event, EVENT, event_handle);
    FIND(stream, STREAM, handle);
    if (!(event->flags & CU_EVENT_DISABLE_TIMING)) queue(stream, (Work){.kind = CALL, .call = stamp, .to = event});
    event->recorded_on = stream, event->queued = stream->queued;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
    IN_CONTEXT;
    FIND(event, EVENT, event_handle);
    FIND(stream, STREAM, handle);
    return queue(stream, (Work){.kind = WAIT, .to = event->recorded_on, .bytes = event->queued});
}

// pycuda may have been built with the headers of either CUDA major, which name this differently.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* out, CUevent first, CUevent second) {
    IN_CONTEXT;
    FIND(start, EVENT, first);
    FIND(end, EVENT, second);
    if (end->recorded_on->finished < end->queued) return CUDA_ERROR_NOT_READY;
    *out = end->milliseconds - start->milliseconds;
    return CUDA_SUCCESS;
}
CUresult cuEventElapsedTime_v2(float* out, CUevent first, CUevent second) { return cuEventElapsedTime(out, first, second); }

// ---- Graphs

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    FIND(stream, STREAM, handle);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a global capture fails other threads' calls");
    REQUIRE(!captured_stream, "already capturing");
    captured_stream = stream, captured_graph = create(GRAPH), capture_spoiled = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* out) {
    IN_CONTEXT;
    REQUIRE((Resource*)handle == captured_stream, "this thread is not capturing this stream");
    captured_stream = NULL;
    *out = capture_spoiled ? NULL : (CUgraph)captured_graph;
    return capture_spoiled ? (destroy(captured_graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph handle, unsigned long long flags) {
    IN_CONTEXT;
    FIND(graph, GRAPH, handle);
    Resource* copy = create(GRAPH);
    for (Work* w = graph->work; w; w = w->next) queue(copy, *w);
    *out = (CUgraphExec)copy;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    IN_CONTEXT;
    FIND(graph, GRAPH, executable);
    FIND(stream, STREAM, handle);
    for (Work* w = graph->work; w; w = w->next) {
        const int uploads = find(PINNED_MEMORY, w->from, 1) && find(DEVICE_MEMORY, w->to, 1);
        REQUIRE(w->kind == CALL || uploads || find(DEVICE_MEMORY, w->from, 1), "the graph's memory was freed");
        queue(stream, *w);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) { IN_CONTEXT; FIND(graph, GRAPH, handle); return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec handle) { IN_CONTEXT; FIND(graph, GRAPH, handle); return destroy(graph); }

// ---- NVDEC, for the real FFmpeg. It decodes nothing: a decoder's nth picture is the nth that the test supplied.

enum { H264 = 4, HEVC = 8, CHROMA_420 = 1, SURFACES = 64 };

typedef struct {
    int codec, chroma, extra_bits, reserved[3];
    unsigned char supported, engines;
    unsigned short formats;
    unsigned max_width, max_height, max_macroblocks;
    unsigned short min_width, min_height;
} DecoderCaps;

typedef struct { int width_in_macroblocks, height_in_macroblocks, surface; } PictureParameters;
typedef struct { int decoded, picture_on[SURFACES], mapped; } Decoder;

static struct { const char* first; int count, pitch; size_t bytes; } pictures;

void sim_set_pictures(const char* first, int count, int pitch, int rows) {
    pictures = (__typeof__(pictures)){first, count, pitch, (size_t)pitch * rows};
}

CUresult cuvidGetDecoderCaps(DecoderCaps* caps) {
    IN_CONTEXT;
    caps->supported = (caps->codec == H264 || caps->codec == HEVC) && caps->chroma == CHROMA_420;
    caps->formats = 3, caps->min_width = caps->min_height = 48;
    caps->max_width = caps->max_height = 4096, caps->max_macroblocks = 65536;
    return CUDA_SUCCESS;
}

CUresult cuvidCreateDecoder(void** out, const void* settings) {
    IN_CONTEXT;
    return *out = create(DECODER)->start = calloc(1, sizeof(Decoder)), CUDA_SUCCESS;
}

CUresult cuvidDestroyDecoder(Decoder* decoder) { IN_CONTEXT; FIND(r, DECODER, decoder); return destroy(r); }

CUresult cuvidDecodePicture(Decoder* decoder, const PictureParameters* picture) {
    IN_CONTEXT;
    FIND(r, DECODER, decoder);
    return decoder->picture_on[picture->surface] = decoder->decoded++ % pictures.count, CUDA_SUCCESS;
}

CUresult cuvidMapVideoFrame64(Decoder* decoder, int surface, CUdeviceptr* out, unsigned* pitch, const void* settings) {
    IN_CONTEXT;
    REQUIRE(!decoder->mapped++, "its one output surface is still mapped");
    *out = (CUdeviceptr)(pictures.first + decoder->picture_on[surface] * pictures.bytes), *pitch = pictures.pitch;
    return CUDA_SUCCESS;
}

CUresult cuvidUnmapVideoFrame64(Decoder* decoder, CUdeviceptr address) { IN_CONTEXT; return decoder->mapped--, 0; }
