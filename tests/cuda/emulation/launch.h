// The file through which the stand-in driver hands a launch to an emulated kernel, and gets it back.
// The bytes of each buffer follow this header.
#pragma once

// What the stand-in keeps in a CUtensorMap.
struct TensorMap {
  const char *array;
  int element_bytes, swizzle_bytes, extents[5], box[5];
  long long strides[5];
};

struct Launch {
  int kernel, argument_count, buffer_count;
  unsigned grid[3], block[3], shared_bytes;
  struct { unsigned long long bits; int buffer; } arguments[512];  // in a buffer, bits is an offset
  unsigned long long buffer_bytes[512];
};
