/* Uses a library hard: many calls from many threads, loading and unloading, and a fork.
 * It prints what the process holds after the first tenth of each, and at the end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROWS = 16, COLUMNS = 256, THREADS = 8, CALLS = 100000, LOADS = 1000 };
static int32_t (*kernel)(const float *, float *);

static void require(int holds, const char *what) {
  if (!holds) exit(fprintf(stderr, "failed: %s\n", what) > 0);
}

static void *call(void *count) {
  float a[ROWS * COLUMNS], c[ROWS * COLUMNS];
  for (int n = 0; n < ROWS * COLUMNS; n++) a[n] = n;
  for (intptr_t n = 0; n < (intptr_t)count; n++) {
    int at = n * 61 % (ROWS * COLUMNS);
    a[at] = n + (intptr_t)&at % 1000;
    require(kernel(a, c) == 0 && c[at] == (a[at] + 1) * 2, "a call");
  }
  return NULL;
}

static void call_from_threads(intptr_t count) {
  pthread_t threads[THREADS];
  for (int n = 0; n < THREADS; n++) pthread_create(&threads[n], NULL, call, (void *)(count / THREADS));
  for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
}

static void *load(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  require(library && (*(void **)&kernel = dlsym(library, "twice")), "loading");
  return library;
}

static void call_in_a_child(int is_loaded) {
  int status;
  fflush(stdout);
  if (!fork()) _exit(is_loaded && call((void *)100));
  require(wait(&status) > 0 && status == 0, "the child");
}

static void report(void) {
  long pages = 0, threads = 0;
  char line[200];
  FILE *file = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, file)) sscanf(line, "VmRSS: %ld", &pages), sscanf(line, "Threads: %ld", &threads);
  fclose(file);
  struct mallinfo2 heap = mallinfo2();
  printf("%zu %ld %ld\n", (heap.uordblks + heap.hblkhd) >> 10, pages, threads);
}

int main(int count, char **words) {
  require(count == 2, "the arguments");
  void *library = load(words[1]);
  call_from_threads(CALLS / 10);
  report();
  call_from_threads(CALLS);
  report();
  call_in_a_child(1);
  call((void *)100);
  dlclose(library);
  for (int n = 1; n <= LOADS; n++) {
    library = load(words[1]);
    call((void *)1);
    dlclose(library);
    if (n == LOADS / 10 || n == LOADS) report();
  }
  call_in_a_child(0); /* a handler that the library left behind would crash here */
  return 0;
}
