/* Calls the two kernels of kernels.py, which `loopwright export` has put into one library. */

#include <math.h>
#include <stdio.h>

#include "libkernels.h"

enum { HEIGHT = 100, WIDTH = 150, ROWS = 64, FEATURES = 256, CLASSES = 10 };

static float image[HEIGHT][WIDTH], blurred[HEIGHT][WIDTH];
static float x[ROWS][FEATURES], odds[ROWS][CLASSES];

int main(void) {
  image[50][70] = 9;
  x[5][3] = logf(9);

  /* Symbolic sizes come after the arrays. */
  int32_t status = blur(&image[0][0], &blurred[0][0], HEIGHT, WIDTH);
  if (status == LOOPWRIGHT_OK) status = classify(&x[0][0], &odds[0][0]);
  if (status != LOOPWRIGHT_OK) {
    printf("a kernel failed with status %d\n", (int)status);
    return 1;
  }
  printf("blurred: %.2f %.2f\n", blurred[51][71], blurred[52][71]);
  printf("odds: %.2f %.2f\n", odds[5][3], odds[6][3]);
  return 0;
}
