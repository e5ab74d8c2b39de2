/* Takes a prompt as token numbers, and prints the COUNT tokens that follow it.
 * The model has CACHES arrays in its cache, and each gains ROW floats for a token. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "libstep.h"

int main(int argc, char **argv) {
  int64_t count = argc - 1, past = 0, room = count + COUNT, following;
  int64_t *tokens = calloc(room, sizeof *tokens);
  float *cache = calloc(CACHES * room * ROW, sizeof *cache);
  if (!tokens || !cache) return 1;
  for (int i = 0; i < count; i++) tokens[i] = atoll(argv[i + 1]);

  /* libstep.h lists the order of the arrays, and of the sizes. */
  void *arrays[CACHES + 2] = {tokens};
  for (int i = 0; i < CACHES; i++) arrays[1 + i] = cache + i * room * ROW;
  arrays[CACHES + 1] = &following;

  for (int n = 0; n < COUNT; n++) {
    int32_t status = step_call(arrays, (int64_t[]){past, count, room});
    if (status != LOOPWRIGHT_OK) {
      fprintf(stderr, "step failed with status %d\n", status);
      return 1;
    }
    printf("%" PRId64 "\n", following);
    tokens[0] = following;
    past += count;
    count = 1;
  }
  free(cache);
  free(tokens);
  return 0;
}
