// The program around emulated kernels. It runs one launch with the threads in three orders, and
// fails unless they all leave the same bytes, or it adds floats atomically. The sanitizers are on
// for the kernels, and not here.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "emulation.h"
#include "launch.h"

extern "C" const char *__asan_default_options() { return "detect_leaks=0:detect_stack_use_after_return=0"; }
extern volatile char __start_block_memory[] __attribute__((weak)), __stop_block_memory[] __attribute__((weak));

Index threadIdx, blockIdx;
unsigned char *dynamic_shared;
bool has_added_floats;

namespace {

enum State { READY, AT_BARRIER, IN_WARP, DONE };
struct Thread {
  void *place[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
  State state;
  const void *site;
  unsigned mask;
  unsigned long long value, received[32];
};

const size_t STACK_BYTES = 2 << 20;
Launch launch;
std::vector<Thread> threads;
std::vector<Argument> arguments;
void *scheduler[5];
int now;

__attribute__((noinline)) void jump(void **place) { __builtin_longjmp(place, 1); }

__attribute__((noinline)) void give_way(State state) {
  threads[now].state = state;
  if (!__builtin_setjmp(threads[now].place)) jump(scheduler);
}

__attribute__((noinline)) void resume(int thread) {
  now = thread;
  unsigned row = thread / launch.block[0];
  threadIdx = {thread % launch.block[0], row % launch.block[1], row / launch.block[1]};
  if (!__builtin_setjmp(scheduler)) jump(threads[thread].place);
}

void live() {
  for (;;) {
    give_way(DONE);
    run_kernel(launch.kernel, arguments.data());
  }
}

__attribute__((noinline)) void create(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  now = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

bool release_warp(size_t first) {
  size_t count = std::min<size_t>(32, threads.size() - first);
  Thread *lanes = &threads[first];
  if (!std::all_of(lanes, lanes + count, [](Thread &x) { return x.state == IN_WARP; })) return false;
  for (Thread *x = lanes; x < lanes + count; ++x) {
    if (x->mask != (1ull << count) - 1) fault("a mask does not name just the lanes that the warp has");
    for (size_t n = 0; n < 32; ++n) x->received[n] = n < count ? lanes[n].value : 0x7FF4DEAD7FA0DEAD;
    x->state = READY;
  }
  return true;
}

// A warp that can go on does so before any other thread, to get as far ahead as it may.
void run_block(const std::vector<int> &order) {
  for (volatile char *x = __start_block_memory; x < __stop_block_memory; ++x) *x = 0x7D;
  memset(dynamic_shared, 0x7D, launch.shared_bytes);
  ptx::begin_block(threads.size());
  for (;;) {
    for (Thread &x : threads) x.state = READY;
    for (int thread : order) {
      if (threads[thread].state == READY) resume(thread);
      while (release_warp(thread & ~31))
        for (int other : order)
          if (other / 32 == thread / 32) resume(other);
    }
    for (Thread &x : threads)
      if (x.state == IN_WARP || x.state != threads[0].state || (x.state == AT_BARRIER && x.site != threads[0].site))
        fault("the threads of a block wait at different places");
    if (threads[0].state == DONE) return ptx::end_block();
  }
}

void run_grid(int trial) {
  std::vector<int> order(threads.size());
  std::iota(order.begin(), order.end(), 0);
  if (trial == 1) std::reverse(order.begin(), order.end());
  std::mt19937 random(1);
  size_t blocks = size_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  for (size_t n = 0; n < blocks; ++n) {
    size_t block = trial == 1 ? blocks - 1 - n : n, row = block / launch.grid[0];
    blockIdx = {unsigned(block % launch.grid[0]), unsigned(row % launch.grid[1]), unsigned(row / launch.grid[1])};
    if (trial == 2) std::shuffle(order.begin(), order.end(), random);
    run_block(order);
  }
}

unsigned char *allocate(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, 1024, bytes)) fault("out of memory");
  return (unsigned char *)memory;
}

}  // namespace

void fault(const char *what) {
  fprintf(stderr, "emulation: %s\n", what);
  _exit(1);
}

int own_thread() { return now; }

void __syncthreads() {
  threads[now].site = __builtin_return_address(0);
  give_way(AT_BARRIER);
}

const unsigned long long *meet_warp(unsigned mask, unsigned long long value) {
  threads[now].mask = mask;
  threads[now].value = value;
  give_way(IN_WARP);
  return threads[now].received;
}

int main(int, char **words) {
  FILE *file = fopen(words[1], "r+b");
  if (!file || !fread(&launch, sizeof launch, 1, file)) fault("cannot read the launch");
  std::vector<std::vector<unsigned char>> before, after;
  std::vector<unsigned char *> buffers;
  for (int n = 0; n < launch.buffer_count; ++n) {
    before.emplace_back(launch.buffer_bytes[n]);
    if (!fread(before[n].data(), before[n].size(), 1, file)) fault("cannot read a buffer");
    buffers.push_back(allocate(before[n].size()));
  }
  for (int n = 0; n < launch.argument_count; ++n) {
    auto &argument = launch.arguments[n];
    if (argument.buffer >= 0) argument.bits += (unsigned long long)buffers[argument.buffer];
    arguments.push_back({&argument.bits});
  }
  dynamic_shared = allocate(launch.shared_bytes);
  threads.resize(launch.block[0] * launch.block[1] * launch.block[2]);
  for (size_t thread = 0; thread < threads.size(); ++thread) create(thread);

  for (int trial = 0; trial < 3 && !has_added_floats; ++trial) {
    for (size_t n = 0; n < buffers.size(); ++n) memcpy(buffers[n], before[n].data(), before[n].size());
    run_grid(trial);
    for (size_t n = 0; n < buffers.size(); ++n) {
      if (!trial) after.emplace_back(buffers[n], buffers[n] + before[n].size());
      if (memcmp(after[n].data(), buffers[n], after[n].size())) fault("the result depends on the order of the threads");
    }
  }
  if (const char *path = getenv("STAND_IN_CONFLICTS"))
    if (FILE *log = fopen(path, "a")) fprintf(log, "%ld\n", ptx::bank_conflicts()), fclose(log);
  fseek(file, sizeof launch, SEEK_SET);
  for (auto &bytes : after) fwrite(bytes.data(), bytes.size(), 1, file);
  _exit(fclose(file));
}
