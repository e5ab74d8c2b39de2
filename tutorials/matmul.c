/* Calls the library that matmul.py exports, and checks every element of the product. */

#include <stdio.h>

#include "libmatmul.h"

static float a[SIZE][SIZE], b[SIZE][SIZE], c[SIZE][SIZE];

int main(void) {
  /* Small integers, so that the sums are exact in any order. */
  for (int i = 0; i < SIZE; i++) {
    for (int j = 0; j < SIZE; j++) {
      a[i][j] = (float)((i + 2 * j) % 7 - 3);
      b[i][j] = (float)((3 * i + j) % 5 - 2);
    }
  }

  int32_t status = matmul(&a[0][0], &b[0][0], &c[0][0]);
  if (status != LOOPWRIGHT_OK) {
    printf("matmul failed with status %d\n", (int)status);
    return 1;
  }

  for (int i = 0; i < SIZE; i++) {
    float row[SIZE] = {0};
    for (int k = 0; k < SIZE; k++) {
      for (int j = 0; j < SIZE; j++) row[j] += a[i][k] * b[k][j];
    }
    for (int j = 0; j < SIZE; j++) {
      if (c[i][j] != row[j]) {
        printf("c[%d][%d] is %g, not %g\n", i, j, c[i][j], row[j]);
        return 1;
      }
    }
  }
  printf("The C program got the right product.\n");
  return 0;
}
