// A stand-in for libcuda.so.1, with two GPUs. It is stricter than the real one, so that mistakes show:
//
// - device addresses are not the host's, and each allocation belongs to one context;
// - the work in a stream is put off until something waits for it, so a missing wait reads old data;
// - a kernel runs from its CUDA C, in a process of its own, under the sanitizers.
//
// STAND_IN_FOLDER has the source of each image, under its checksum. STAND_IN_ARCH, STAND_IN_GPUS,
// STAND_IN_VERSION and STAND_IN_FAIL, which names a function that is to fail, are read at each use.
#include <cuda.h>
#include <elf.h>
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
#include <vector>

#include "launch.h"

using std::string;
using Bytes = std::vector<char>;

struct CUctx_st { int device; CUresult failure; };
struct CUstream_st {
  bool is_blocking = true;
  std::deque<std::function<void()>> work;
  size_t queued = 0, finished = 0;
};
struct CUevent_st { CUstream stream = nullptr; size_t after = 0; std::shared_ptr<double> time; };
struct CUfunc_st { string program, kinds; int number; unsigned threads, most_shared = 48 << 10; CUcontext context; };
struct CUmod_st { std::map<string, CUfunc_st> functions; };
struct CUmemPoolHandle_st { cuuint64_t threshold; };

namespace {

struct Allocation { Bytes bytes; CUcontext context; };

// Never destroyed, since libraries that are unloaded at exit still call in.
auto &lock = *new std::recursive_mutex;
auto &memory = *new std::map<CUdeviceptr, Allocation>;
auto &streams = *new std::set<CUstream>;
auto &default_stream = *new CUstream_st;
CUctx_st contexts[2] = {{0, CUDA_SUCCESS}, {1, CUDA_SUCCESS}};
CUmemPoolHandle_st pools[2];
thread_local CUcontext stack[64];
thread_local int depth;
CUdeviceptr next_address = 0x0123ull << 48;
bool is_initialised;
double milliseconds;
long modules, launches, copies;

string setting(const char *name, const char *otherwise = "") { return getenv(name) ? getenv(name) : otherwise; }
int arch() { return std::stoi(setting("STAND_IN_ARCH", "90")); }
CUcontext current() { return depth ? stack[depth - 1] : nullptr; }
bool is_default(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY; }
CUstream named(CUstream stream) { return is_default(stream) ? &default_stream : stream; }

void finish(CUstream stream, size_t count = -1) {
  while (stream->finished < count && !stream->work.empty()) {
    auto step = std::move(stream->work.front());
    stream->work.pop_front();
    step();
    ++stream->finished;
  }
}

void finish_all() {
  finish(&default_stream);
  for (CUstream stream : streams) finish(stream);
}

CUresult queue(CUstream stream, std::function<void()> step) {
  if (!is_default(stream) && !streams.count(stream)) return CUDA_ERROR_INVALID_HANDLE;
  for (CUstream other : streams)
    if (is_default(stream) && other->is_blocking) finish(other);
  if (!is_default(stream) && stream->is_blocking) finish(&default_stream);
  named(stream)->work.push_back(step);
  ++named(stream)->queued;
  return CUDA_SUCCESS;
}

CUresult wait_for(CUstream stream) {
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
    if (function.kinds[n] != 'p' || !argument.bits) continue;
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
  std::lock_guard<std::recursive_mutex> guard(lock); \
  REQUIRE(setting("STAND_IN_FAIL") != __func__, UNKNOWN); \
  REQUIRE(is_initialised, NOT_INITIALIZED)
#define IN_CONTEXT ENTER; REQUIRE(current(), INVALID_CONTEXT)
#define DONE return CUDA_SUCCESS

// For the tests: what is held, what was done, and a way to go on after a kernel has failed.
extern "C" long stand_in_count(const char *what) {
  std::map<string, long> counts{{"modules", modules}, {"launches", launches}, {"copies", copies}, {"depth", depth}};
  return counts.count(what) ? counts[what] : memory.size();
}
extern "C" void stand_in_recover() {
  finish_all();
  for (auto &context : contexts) context.failure = CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **text) {
#define NAME(x) if (code == x) *text = #x
  *text = "CUDA_ERROR_UNKNOWN";
  NAME(CUDA_ERROR_OUT_OF_MEMORY); NAME(CUDA_ERROR_NO_DEVICE); NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_INVALID_PTX); NAME(CUDA_ERROR_INVALID_HANDLE); NAME(CUDA_ERROR_LAUNCH_FAILED);
  NAME(CUDA_ERROR_NOT_SUPPORTED); NAME(CUDA_ERROR_ILLEGAL_ADDRESS); NAME(CUDA_ERROR_INVALID_CONTEXT);
  DONE;
}
CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }

CUresult cuInit(unsigned flags) {
  REQUIRE(!flags && setting("STAND_IN_GPUS") != "0", NO_DEVICE);
  is_initialised = true;
  ENTER;
  DONE;
}
CUresult cuDriverGetVersion(int *version) { *version = std::stoi(setting("STAND_IN_VERSION", "13000")); DONE; }
CUresult cuDeviceGetCount(int *count) { ENTER; *count = 2; DONE; }
CUresult cuDeviceGet(CUdevice *device, int number) { ENTER; *device = number; DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  ENTER;
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
  *value = is_major ? arch() / 10 : arch() % 10;
  DONE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER;
  REQUIRE(device == 0 || device == 1, INVALID_DEVICE);
  *context = &contexts[device];
  DONE;
}
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
  return cuCtxPushCurrent(*context = new CUctx_st{device, CUDA_SUCCESS});
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { DONE; }
CUresult cuCtxPushCurrent(CUcontext context) { ENTER; stack[depth++] = context; DONE; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = stack[--depth]; DONE; }
CUresult cuCtxSetCurrent(CUcontext context) { ENTER; depth += !depth; stack[depth - 1] = context; DONE; }
CUresult cuCtxGetCurrent(CUcontext *context) { ENTER; *context = current(); DONE; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; *device = current()->device; DONE; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { ENTER; *id = (size_t)context; DONE; }
CUresult cuCtxSynchronize() { IN_CONTEXT; finish_all(); return current()->failure; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  IN_CONTEXT;
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(size < 1 << 30, OUT_OF_MEMORY);
  memory[*address = next_address] = {Bytes(size, 0x7D), current()};
  next_address += size / 256 * 256 + 512;
  DONE;
}
CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  finish_all();
  REQUIRE(at(address, 1) && memory.erase(address), INVALID_VALUE);
  DONE;
}
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) { ENTER; *pool = &pools[device]; DONE; }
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
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream) { ENTER; return cuMemAlloc(address, size); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(memory.count(address), INVALID_VALUE);
  return queue(stream, [=] { memory.erase(address); });
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER;
  REQUIRE(holding(address, 1) != memory.end(), INVALID_VALUE);
  CUcontext context = holding(address, 1)->second.context;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)value = context;
  else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = context->device;
  else return CUDA_ERROR_INVALID_VALUE;
  DONE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  IN_CONTEXT;
  char *target = at(to, size);
  REQUIRE(target, INVALID_VALUE);
  ++copies;
  return queue(stream, [=, staged = Bytes((char *)from, (char *)from + size)] { memcpy(target, staged.data(), size); });
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_CONTEXT;
  char *source = at(from, size);
  REQUIRE(source, INVALID_VALUE);
  ++copies;
  return queue(stream, [=] { memcpy(to, source, size); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_CONTEXT;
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
  IN_CONTEXT;
  auto *target = (unsigned *)at(to, 4 * count);
  REQUIRE(target, INVALID_VALUE);
  return queue(stream, [=] { std::fill_n(target, count, value); });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  streams.insert(*stream = new CUstream_st);
  (*stream)->is_blocking = flags != CU_STREAM_NON_BLOCKING;
  DONE;
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; finish(stream); streams.erase(stream); DONE; }
CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; return wait_for(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  return queue(stream, [mark = *event] { finish(mark.stream, mark.after); });
}
CUresult cuEventCreate(CUevent *event, unsigned) { IN_CONTEXT; *event = new CUevent_st; DONE; }
CUresult cuEventDestroy(CUevent event) { ENTER; delete event; DONE; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  auto time = std::make_shared<double>(-1);
  if (CUresult failure = queue(stream, [=] { *time = milliseconds; })) return failure;
  *event = {named(stream), named(stream)->queued, time};
  DONE;
}
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; finish(event->stream, event->after); return current()->failure; }
CUresult cuEventElapsedTime(float *elapsed, CUevent start, CUevent end) {
  ENTER;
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
  REQUIRE(built_for <= arch(), INVALID_PTX);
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
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10, INVALID_VALUE);
  function->most_shared = value;
  DONE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **params, void **extra) {
  IN_CONTEXT;
  REQUIRE(function->context == current(), INVALID_HANDLE);
  REQUIRE(gx && gy && gz && gx < 1u << 31 && gy < 65536 && gz < 65536 && bz <= 64, INVALID_VALUE);
  REQUIRE(bx * by * bz == function->threads && shared <= function->most_shared && !extra, INVALID_VALUE);
  auto launch = std::make_shared<Launch>(Launch{function->number, int(function->kinds.size()), 0, {gx, gy, gz}, {bx, by, bz}, shared});
  for (int n = 0; n < launch->argument_count; ++n) memcpy(&launch->arguments[n].bits, params[n], 8);
  ++launches;
  return queue(stream, [=] {
    if (!function->context->failure) function->context->failure = emulate(*function, *launch);
  });
}
