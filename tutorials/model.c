/* Reads sentences as 32 token numbers each, and prints how like the first each one is. */

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "libembed.h"

enum { LENGTH = 32, WIDTH = 384 };

static bool read_sentence(int64_t *tokens) {
  for (int i = 0; i < LENGTH; i++)
    if (scanf("%" SCNd64, &tokens[i]) != 1) return false;
  return true;
}

int main(void) {
  int64_t tokens[LENGTH];
  float first[WIDTH], embedding[WIDTH];
  for (int n = 0; read_sentence(tokens); n++) {
    int32_t status = embed(tokens, embedding);
    if (status != LOOPWRIGHT_OK) {
      fprintf(stderr, "embed failed with status %d\n", status);
      return 1;
    }
    if (n == 0) memcpy(first, embedding, sizeof first);
    float similarity = 0;
    for (int i = 0; i < WIDTH; i++) similarity += first[i] * embedding[i];
    printf("C: %5.2f\n", similarity);
  }
  return 0;
}
