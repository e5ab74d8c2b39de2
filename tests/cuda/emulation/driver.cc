// A stand-in for libcuda.so.1, with two GPUs. It refuses what NVIDIA's documentation says that a
// driver refuses, and is stricter still, so that mistakes show:
//
// - device addresses are not the host's, and each allocation belongs to one context;
// - the work in a stream is put off until something waits for it, so a missing wait reads old data;
// - a kernel runs from its CUDA C, in a process of its own, under the sanitizers;
// - a graph's nodes run in the reverse of the order in which they were added, where edges allow it.
//
// STAND_IN_FOLDER has the source of each image, under its checksum. The rest are read at each use:
// STAND_IN_ARCH, STAND_IN_GPUS, STAND_IN_VERSION, STAND_IN_FAIL, which names a function that is to
// fail, and STAND_IN_CONTEXT_SECONDS, which is how long it takes to make a context.
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launch.h"

using std::string;
using Bytes = std::vector<char>;
using Step = std::function<void()>;

struct CUgraphNode_st { Step step; std::vector<CUgraphNode> dependencies; CUcontext context; };
struct CUgraph_st { std::deque<CUgraphNode_st> nodes; std::vector<CUdeviceptr> memory; };
struct CUgraphExec_st { CUgraph graph; std::vector<std::pair<CUgraphNode, Step>> steps; CUstream stream; size_t after; };
struct CUstream_st {
  CUcontext context;
  bool is_blocking = true;
  std::deque<std::function<void()>> work;
  size_t queued = 0, finished = 0;
  CUgraph capture = nullptr;
  bool is_invalidated = false;
};
struct CUctx_st { int device, references; CUresult failure; CUstream default_stream; };
struct CUevent_st { CUcontext context; bool has_timing; CUstream stream; size_t after; std::shared_ptr<double> time; };
struct CUfunc_st { string program, kinds; int number; unsigned threads, most_shared = 48 << 10; CUcontext context; };
struct CUmod_st { std::map<string, CUfunc_st> functions; };
struct CUmemPoolHandle_st { cuuint64_t threshold; };

namespace {

struct Allocation { Bytes bytes; CUcontext context; bool is_pooled; CUstream freed_in; int lives = 1; };

// Never destroyed, since libraries that are unloaded at exit still call in.
auto &lock = *new std::recursive_mutex;
auto &memory = *new std::map<CUdeviceptr, Allocation>;
auto &streams = *new std::set<CUstream>;
auto &events = *new std::set<CUevent>;
auto &contexts = *new std::set<CUcontext>;
auto &graphs = *new std::set<CUgraph>;
auto &executables = *new std::set<CUgraphExec>;
CUcontext primaries[2];
CUmemPoolHandle_st pools[2];
thread_local CUcontext stack[64];
thread_local int depth;
CUdeviceptr next_address = 0x0123ull << 48;
bool is_initialised, is_forked, is_idle;
double milliseconds;
long modules, launches, copies, graph_launches, node_updates, waits;

string setting(const char *name, const char *otherwise = "") { return getenv(name) ? getenv(name) : otherwise; }
int arch() { return std::stoi(setting("STAND_IN_ARCH", "90")); }
int version() { return std::stoi(setting("STAND_IN_VERSION", "13000")); }
int most_shared() { return (arch() == 75 ? 64 : arch() == 80 || arch() == 87 ? 163 : arch() / 10 % 4 ? 227 : 99) << 10; }
bool is_device(CUdevice device) { return device == 0 || device == 1; }
CUcontext current() { return depth ? stack[depth - 1] : nullptr; }
bool is_default(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY; }
bool is_stream(CUstream stream) { return is_default(stream) || streams.count(stream); }
CUstream named(CUstream stream) { return is_default(stream) ? current()->default_stream : stream; }

bool is_to_fail(const char *function) {
  const char *name = is_idle ? nullptr : getenv("STAND_IN_FAIL");
  return name && !strcmp(name, function);
}

CUcontext new_context(CUdevice device) {
  usleep(1e6 * std::stod(setting("STAND_IN_CONTEXT_SECONDS", "0")));
  auto context = new CUctx_st{device};
  context->default_stream = new CUstream_st{context};
  contexts.insert(context);
  return context;
}

void finish(CUstream stream, size_t count = -1) {
  while (stream->finished < count && !stream->work.empty()) {
    auto step = std::move(stream->work.front());
    stream->work.pop_front();
    step();
    ++stream->finished;
  }
}

void finish_all(CUcontext context) {
  finish(context->default_stream);
  for (CUstream stream : streams)
    if (stream->context == context) finish(stream);
}

CUresult queue(CUstream given, std::function<void()> step) {
  if (!is_stream(given)) return CUDA_ERROR_INVALID_HANDLE;
  CUstream stream = named(given);
  if (stream->is_invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (CUgraph graph = stream->capture) {
    auto before = graph->nodes.empty() ? std::vector<CUgraphNode>{} : std::vector{&graph->nodes.back()};
    graph->nodes.push_back({step, before, stream->context});
    return CUDA_SUCCESS;
  }
  for (CUstream other : streams)
    if (is_default(given) && other->is_blocking && other->context == stream->context) finish(other);
  if (!is_default(given) && stream->is_blocking) finish(stream->context->default_stream);
  stream->work.push_back(step);
  ++stream->queued;
  return CUDA_SUCCESS;
}

// A call that a capture forbids also ruins that capture. A null `only` stands for any stream.
bool ruins_a_capture(CUstream only = nullptr) {
  bool is_ruined = false;
  for (CUstream stream : streams)
    if (stream->capture && (!only || stream == only)) is_ruined = stream->is_invalidated = true;
  return is_ruined;
}

CUresult wait_for(CUstream stream) {
  if (ruins_a_capture(named(stream))) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++waits;
  if (CUresult failure = queue(stream, [] {})) return failure;
  finish(named(stream));
  return current()->failure;
}

// The allocation that has these bytes, or the end.
auto holding(CUdeviceptr address, size_t size) {
  auto found = memory.upper_bound(address);
  if (found == memory.begin()) return memory.end();
  --found;
  return address + size <= found->first + found->second.bytes.size() ? found : memory.end();
}

char *at(CUdeviceptr address, size_t size) {
  auto found = holding(address, size);
  if (found == memory.end() || found->second.context != current()) return nullptr;
  return found->second.bytes.data() + (address - found->first);
}

unsigned checksum(const unsigned char *data, size_t size) {
  unsigned crc = ~0u;
  for (size_t n = 0; n < 8 * size; ++n) {
    if (n % 8 == 0) crc ^= data[n / 8];
    crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
  }
  return ~crc;
}

bool succeeds(std::vector<const char *> words) {
  pid_t child;
  int status;
  words.push_back(nullptr);
  if (posix_spawnp(&child, words[0], nullptr, nullptr, (char **)words.data(), environ)) return false;
  return waitpid(child, &status, 0) == child && status == 0;
}

CUresult emulate(const CUfunc_st &function, Launch launch) {
  std::vector<Bytes *> buffers;
  for (int n = 0; n < launch.argument_count; ++n) {
    auto &argument = launch.arguments[n];
    argument.buffer = -1;
    if (tolower(function.kinds[n]) != 'p' || !argument.bits) continue;
    auto found = holding(argument.bits, 0);
    if (found == memory.end() || found->second.context != function.context) return CUDA_ERROR_ILLEGAL_ADDRESS;
    Bytes *bytes = &found->second.bytes;
    argument = {argument.bits - found->first, int(std::find(buffers.begin(), buffers.end(), bytes) - buffers.begin())};
    if (argument.buffer == int(buffers.size())) buffers.push_back(bytes);
    launch.buffer_bytes[argument.buffer] = bytes->size();
  }
  launch.buffer_count = buffers.size();
  string path = function.program + "." + std::to_string(getpid()), build = setting("STAND_IN_FOLDER") + "/build";
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::trunc | std::ios::binary);
  file.write((char *)&launch, sizeof launch);
  for (Bytes *bytes : buffers) file.write(bytes->data(), bytes->size());
  file.flush();
  bool is_built = !access(function.program.c_str(), X_OK) || succeeds({"sh", build.c_str(), function.program.c_str()});
  bool has_run = is_built && succeeds({function.program.c_str(), path.c_str()});
  file.seekg(sizeof launch);
  for (Bytes *bytes : buffers) file.read(bytes->data(), bytes->size());
  unlink(path.c_str());
  // A time that favours more threads, so that a tuner has something to find.
  milliseconds += 3 + 8.0 / launch.block[0] / launch.block[1] / launch.block[2];
  return has_run ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

#define REQUIRE(condition, failure) if (!(condition)) return CUDA_ERROR_##failure
#define ENTER \
  REQUIRE(is_initialised && !is_forked, NOT_INITIALIZED); \
  std::lock_guard<std::recursive_mutex> guard(lock); \
  REQUIRE(!is_to_fail(__func__), UNKNOWN)
#define ON_STACK ENTER; REQUIRE(current(), INVALID_CONTEXT)
// Once a kernel has failed, so does all further work in its context.
#define IN_CONTEXT ON_STACK; if (current()->failure) return current()->failure
#define IN_STREAM IN_CONTEXT; REQUIRE(is_stream(stream) && named(stream)->context == current(), INVALID_HANDLE)
#define OUTSIDE_CAPTURES IN_CONTEXT; REQUIRE(!ruins_a_capture(), STREAM_CAPTURE_UNSUPPORTED)
#define DONE return CUDA_SUCCESS

// For the tests: what is held, what was done, and a way to go on after a kernel has failed.
extern "C" long stand_in_count(const char *what) {
  std::map<string, long> counts{{"modules", modules}, {"launches", launches}, {"copies", copies}, {"depth", depth},
                                {"graphs", graphs.size() + executables.size()}, {"graph launches", graph_launches},
                                {"node updates", node_updates}, {"waits", waits}};
  return counts.count(what) ? counts[what] : memory.size();
}
extern "C" void stand_in_recover() {
  for (CUcontext context : contexts) {
    finish_all(context);
    context->failure = CUDA_SUCCESS;
  }
}
// An idle driver checks each launch and drops it, so that the time of a call is the caller's.
extern "C" void stand_in_idle(bool value) { is_idle = value; }

CUresult cuGetErrorName(CUresult code, const char **text) {
#define NAME(x) if (code == x) *text = #x
  *text = "CUDA_ERROR_UNKNOWN";
  NAME(CUDA_ERROR_OUT_OF_MEMORY); NAME(CUDA_ERROR_NO_DEVICE); NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_INVALID_PTX); NAME(CUDA_ERROR_INVALID_HANDLE); NAME(CUDA_ERROR_LAUNCH_FAILED);
  NAME(CUDA_ERROR_NOT_SUPPORTED); NAME(CUDA_ERROR_ILLEGAL_ADDRESS); NAME(CUDA_ERROR_INVALID_CONTEXT);
  NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION); NAME(CUDA_ERROR_NOT_INITIALIZED); NAME(CUDA_ERROR_INVALID_DEVICE);
  NAME(CUDA_ERROR_INVALID_IMAGE); NAME(CUDA_ERROR_NOT_READY); NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  DONE;
}
CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }

CUresult cuInit(unsigned flags) {
  REQUIRE(!flags, INVALID_VALUE);
  REQUIRE(setting("STAND_IN_GPUS") != "0", NO_DEVICE);
  if (!is_initialised) pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  is_initialised = true;
  ENTER;
  DONE;
}
CUresult cuDriverGetVersion(int *number) { *number = version(); DONE; }
CUresult cuDeviceGetCount(int *count) { ENTER; *count = 2; DONE; }
CUresult cuDeviceGet(CUdevice *device, int number) { ENTER; REQUIRE(is_device(number), INVALID_DEVICE); *device = number; DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER;
  REQUIRE(is_device(device), INVALID_DEVICE);
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
  *value = is_major ? arch() / 10 : arch() % 10;
  DONE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER;
  REQUIRE(is_device(device), INVALID_DEVICE);
  if (!primaries[device]) primaries[device] = new_context(device);
  ++(*context = primaries[device])->references;
  DONE;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER;
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(primaries[device] && primaries[device]->references, INVALID_CONTEXT);
  if (--primaries[device]->references) DONE;
  // The last release resets the context, and all that was in it is gone.
  CUcontext context = std::exchange(primaries[device], nullptr);
  contexts.erase(context);
  context->failure = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  for (auto held = memory.begin(); held != memory.end();) held = held->second.context == context ? memory.erase(held) : ++held;
  DONE;
}
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
  ENTER;
  REQUIRE(is_device(device), INVALID_DEVICE);
  return cuCtxPushCurrent(*context = new_context(device));
}
CUresult cuCtxPushCurrent(CUcontext context) { ENTER; REQUIRE(contexts.count(context), INVALID_CONTEXT); stack[depth++] = context; DONE; }
CUresult cuCtxPopCurrent(CUcontext *context) { ON_STACK; --depth; if (context) *context = stack[depth]; DONE; }
CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER;
  REQUIRE(!context || contexts.count(context), INVALID_CONTEXT);
  depth -= depth > 0;
  if (context) stack[depth++] = context;
  DONE;
}
CUresult cuCtxGetCurrent(CUcontext *context) { ENTER; *context = current(); DONE; }
CUresult cuCtxGetDevice(CUdevice *device) { ON_STACK; *device = current()->device; DONE; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  ENTER;
  if (!context) context = current();
  REQUIRE(context, INVALID_CONTEXT);
  REQUIRE(contexts.count(context), CONTEXT_IS_DESTROYED);
  *id = (size_t)context;
  DONE;
}
CUresult cuCtxSynchronize() { OUTSIDE_CAPTURES; finish_all(current()); return current()->failure; }

static CUresult allocate(CUdeviceptr *address, size_t size) {
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(size < 1 << 30, OUT_OF_MEMORY);
  memory[*address = next_address] = {Bytes(size, 0x7D), current()};
  next_address += size / 256 * 256 + 512;
  DONE;
}
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { OUTSIDE_CAPTURES; return allocate(address, size); }
CUresult cuMemFree(CUdeviceptr address) {
  OUTSIDE_CAPTURES;
  finish_all(current());
  REQUIRE(at(address, 1) && memory.erase(address), INVALID_VALUE);
  DONE;
}
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
  ENTER;
  REQUIRE(is_device(device), INVALID_VALUE);
  *pool = &pools[device];
  DONE;
}
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER;
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, INVALID_VALUE);
  *(cuuint64_t *)value = pool->threshold;
  DONE;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER;
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && *(cuuint64_t *)value >= pool->threshold, INVALID_VALUE);
  pool->threshold = *(cuuint64_t *)value;
  DONE;
}
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  IN_STREAM;
  CUgraph capture = named(stream)->capture;
  // As a pool does, it hands out again what was freed earlier in the same stream.
  for (auto &[start, held] : memory)
    if (!capture && held.freed_in == named(stream) && held.bytes.size() == size) {
      held.freed_in = nullptr;
      ++held.lives;
      return queue(stream, [start = *address = start] { std::fill(memory[start].bytes.begin(), memory[start].bytes.end(), 0x7D); });
    }
  if (CUresult failure = allocate(address, size)) return failure;
  memory[*address].is_pooled = true;
  if (capture) capture->memory.push_back(*address);
  DONE;
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  IN_STREAM;
  REQUIRE(memory.count(address), INVALID_VALUE);
  if (CUgraph capture = named(stream)->capture) {  // the graph keeps the memory for its launches
    REQUIRE(std::count(capture->memory.begin(), capture->memory.end(), address), INVALID_VALUE);
    DONE;
  }
  REQUIRE(!std::exchange(memory[address].freed_in, named(stream)), INVALID_VALUE);
  return queue(stream, [=] { if (!--memory[address].lives) memory.erase(address); });
}
// Unlike the function for one attribute, this answers for a pointer that it does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
  ENTER;
  auto found = holding(address, 1);
  CUcontext context = found == memory.end() ? nullptr : found->second.context;
  for (unsigned n = 0; n < count; ++n) {
    if (attributes[n] == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)values[n] = context && !found->second.is_pooled ? context : nullptr;
    else if (attributes[n] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)values[n] = context ? context->device : CU_DEVICE_INVALID;
    else if (attributes[n] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)values[n] = context ? CU_MEMORYTYPE_DEVICE : 0;
    else return CUDA_ERROR_INVALID_VALUE;
  }
  DONE;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER;
  REQUIRE(holding(address, 1) != memory.end(), INVALID_VALUE);
  return cuPointerGetAttributes(1, &attribute, &value, address);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  IN_STREAM;
  char *target = at(to, size);
  REQUIRE(target, INVALID_VALUE);
  ++copies;
  return queue(stream, [=, staged = Bytes((char *)from, (char *)from + size)] { memcpy(target, staged.data(), size); });
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_STREAM;
  char *source = at(from, size);
  REQUIRE(source, INVALID_VALUE);
  ++copies;
  return queue(stream, [=] { memcpy(to, source, size); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_STREAM;
  char *target = at(to, size), *source = at(from, size);
  REQUIRE(target && source, INVALID_VALUE);
  ++copies;
  return queue(stream, [=] { memcpy(target, source, size); });
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return cuMemcpyHtoDAsync(to, from, size, 0); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  IN_CONTEXT;
  CUresult failure = cuMemcpyDtoHAsync(to, from, size, 0);
  return failure ? failure : wait_for(0);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  IN_STREAM;
  auto *target = (unsigned *)at(to, 4 * count);
  REQUIRE(target && to % 4 == 0, INVALID_VALUE);
  return queue(stream, [=] { std::fill_n(target, count, value); });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  streams.insert(*stream = new CUstream_st{current(), flags != CU_STREAM_NON_BLOCKING});
  DONE;
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; REQUIRE(streams.erase(stream), INVALID_HANDLE); finish(stream); DONE; }
CUresult cuStreamSynchronize(CUstream stream) { IN_STREAM; return wait_for(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_STREAM;
  REQUIRE(events.count(event), INVALID_HANDLE);
  REQUIRE(!flags, INVALID_VALUE);
  return queue(stream, [mark = *event] { if (mark.stream) finish(mark.stream, mark.after); });
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), INVALID_VALUE);
  events.insert(*event = new CUevent_st{current(), !(flags & CU_EVENT_DISABLE_TIMING)});
  DONE;
}
CUresult cuEventDestroy(CUevent event) { ENTER; REQUIRE(events.erase(event), INVALID_HANDLE); delete event; DONE; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_STREAM;
  REQUIRE(events.count(event) && event->context == current(), INVALID_HANDLE);
  auto time = std::make_shared<double>(-1);
  queue(stream, [=] { *time = milliseconds; });
  *event = {event->context, event->has_timing, named(stream), named(stream)->queued, time};
  DONE;
}
CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT;
  REQUIRE(events.count(event), INVALID_HANDLE);
  if (event->stream) finish(event->stream, event->after);
  return current()->failure;
}
CUresult cuEventElapsedTime(float *elapsed, CUevent start, CUevent end) {
  IN_CONTEXT;
  for (CUevent event : {start, end}) REQUIRE(events.count(event) && event->has_timing && event->time, INVALID_HANDLE);
  REQUIRE(*start->time >= 0 && *end->time >= 0, NOT_READY);
  *elapsed = *end->time - *start->time;
  DONE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
  bool is_cubin = !strncmp((const char *)image, ELFMAG, SELFMAG);
  auto *elf = (const Elf64_Ehdr *)image;
  size_t size = is_cubin ? elf->e_shoff : strlen((const char *)image);
  string folder = setting("STAND_IN_FOLDER") + "/", program, name;
  std::ifstream listing(folder + std::to_string(checksum((const unsigned char *)image, size)));
  int built_for;
  REQUIRE(listing >> built_for >> program, INVALID_IMAGE);
  REQUIRE(!is_cubin || (built_for / 10 == arch() / 10 && built_for <= arch()), NO_BINARY_FOR_GPU);
  REQUIRE(!is_cubin || (size_t)image % alignof(Elf64_Ehdr) == 0, INVALID_IMAGE);
  if (!is_cubin) {  // CUDA 13.2 takes PTX up to 9.2
    int major, minor;
    REQUIRE(sscanf(strstr((const char *)image, "\n.version"), " .version %d.%d", &major, &minor) == 2, INVALID_PTX);
    REQUIRE(1000 * (major + 4) + 10 * minor <= version(), UNSUPPORTED_PTX_VERSION);
    REQUIRE(built_for <= arch(), INVALID_PTX);
  }
  *module = new CUmod_st;
  CUfunc_st function{folder + program, "", 0, 0};
  function.context = current();
  for (; listing >> name >> function.threads >> function.kinds; ++function.number) (*module)->functions[name] = function;
  ++modules;
  DONE;
}
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT; delete module; --modules; DONE; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  REQUIRE(module->functions.count(name), NOT_FOUND);
  *function = &module->functions[name];
  DONE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && 0 <= value && value <= most_shared(), INVALID_VALUE);
  function->most_shared = value;
  DONE;
}

// Checks a launch, and copies its arguments into a step.
static CUresult make_step(const CUDA_KERNEL_NODE_PARAMS &given, Step *step) {
  auto [function, gx, gy, gz, bx, by, bz, shared, params, extra, kernel, context] = given;
  REQUIRE(function && function->context == current(), INVALID_HANDLE);
  REQUIRE(gx && gy && gz && gx < 1u << 31 && gy < 65536 && gz < 65536, INVALID_VALUE);
  REQUIRE(bx <= 1024 && by <= 1024 && bz <= 64 && bx * by * bz <= 1024, INVALID_VALUE);
  REQUIRE(bx * by * bz == function->threads && shared <= function->most_shared && !extra && !kernel && !context, INVALID_VALUE);
  *step = [] {};
  if (is_idle) DONE;
  auto launch = std::make_shared<Launch>(Launch{function->number, int(function->kinds.size()), 0, {gx, gy, gz}, {bx, by, bz}, shared});
  const char *word = nullptr;
  for (int n = 0; n < launch->argument_count; ++n) {
    word = isupper(function->kinds[n]) ? word + 8 : (const char *)*params++;
    memcpy(&launch->arguments[n].bits, word, 8);
  }
  *step = [launch, function = function] {
    if (!function->context->failure) function->context->failure = emulate(*function, *launch);
  };
  DONE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **params, void **extra) {
  IN_STREAM;
  Step step;
  if (CUresult failure = make_step({function, gx, gy, gz, bx, by, bz, shared, params, extra}, &step)) return failure;
  if (is_idle) DONE;
  ++launches;
  return queue(stream, step);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *array,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  IN_CONTEXT;
  REQUIRE(rank == 5 && type <= 4 && swizzle >= 1 && swizzle <= 3 && !interleave && !fill, NOT_SUPPORTED);
  TensorMap own = {(const char *)array, (int[]){1, 2, 4, 4, 8}[type], 16 << swizzle};
  REQUIRE(uintptr_t(map) % 64 == 0 && uintptr_t(array) % 16 == 0, INVALID_VALUE);
  REQUIRE(box[0] * own.element_bytes == own.swizzle_bytes, NOT_SUPPORTED);
  for (int n = 0; n < 5; ++n) {
    REQUIRE(extents[n] && extents[n] < 1u << 31 && box[n] && box[n] <= 256 && steps[n] == 1, INVALID_VALUE);
    REQUIRE(!n || (strides[n - 1] % 16 == 0 && strides[n - 1] < 1ull << 40), INVALID_VALUE);
    own.extents[n] = extents[n], own.box[n] = box[n], own.strides[n] = n ? strides[n - 1] : own.element_bytes;
  }
  memcpy(map, &own, sizeof own);
  DONE;
}

static bool has_node(CUgraph graph, CUgraphNode node) {
  return graphs.count(graph) && std::any_of(graph->nodes.begin(), graph->nodes.end(), [=](auto &own) { return &own == node; });
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { ENTER; REQUIRE(!flags, INVALID_VALUE); graphs.insert(*graph = new CUgraph_st); DONE; }
CUresult cuGraphDestroy(CUgraph graph) {
  ENTER;
  REQUIRE(graphs.erase(graph), INVALID_VALUE);
  for (CUdeviceptr address : graph->memory) memory.erase(address);
  delete graph;
  DONE;
}
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *params) {
  IN_CONTEXT;
  REQUIRE(graphs.count(graph), INVALID_VALUE);
  for (size_t n = 0; n < count; ++n) REQUIRE(has_node(graph, dependencies[n]), INVALID_VALUE);
  Step step;
  if (CUresult failure = make_step(*params, &step)) return failure;
  *node = &graph->nodes.emplace_back(CUgraphNode_st{step, {dependencies, dependencies + count}, current()});
  DONE;
}
CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT;
  REQUIRE(graphs.count(graph) && !flags, INVALID_VALUE);
  executables.insert(*executable = new CUgraphExec_st{graph});
  std::set<CUgraphNode> placed;
  std::function<void(CUgraphNode)> place = [&](CUgraphNode node) {
    if (!placed.insert(node).second) return;
    for (CUgraphNode before : node->dependencies) place(before);
    (*executable)->steps.push_back({node, node->step});
  };
  for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node) place(&*node);
  DONE;
}
CUresult cuGraphExecDestroy(CUgraphExec executable) { ENTER; REQUIRE(executables.erase(executable), INVALID_VALUE); delete executable; DONE; }
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *params) {
  IN_CONTEXT;
  REQUIRE(executables.count(executable) && has_node(executable->graph, node) && node->context == current(), INVALID_VALUE);
  ++node_updates;
  for (auto &[own, step] : executable->steps)
    if (own == node) return make_step(*params, &step);
  return CUDA_ERROR_INVALID_VALUE;
}
// A launch has the nodes as they are now, and follows the graph's last launch in whatever stream.
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_STREAM;
  REQUIRE(executables.count(executable), INVALID_VALUE);
  REQUIRE(!ruins_a_capture(named(stream)), STREAM_CAPTURE_UNSUPPORTED);
  if (is_idle) DONE;
  ++graph_launches;
  launches += executable->steps.size();
  queue(stream, [now = *executable] {
    if (now.stream) finish(now.stream, now.after);
    for (auto &[node, step] : now.steps) step();
  });
  executable->stream = named(stream), executable->after = named(stream)->queued;
  DONE;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_STREAM;
  REQUIRE(!is_default(stream), STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(!stream->capture && mode == CU_STREAM_CAPTURE_MODE_GLOBAL, INVALID_VALUE);
  return cuGraphCreate(&stream->capture, 0);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  IN_STREAM;
  REQUIRE(named(stream)->capture, ILLEGAL_STATE);
  *graph = std::exchange(stream->capture, nullptr);
  if (!std::exchange(stream->is_invalidated, false)) DONE;
  cuGraphDestroy(std::exchange(*graph, nullptr));
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_STREAM;
  *status = named(stream)->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
            : named(stream)->capture      ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                          : CU_STREAM_CAPTURE_STATUS_NONE;
  DONE;
}
