// A half has no arithmetic here, so generated code that does any on one fails to compile.
#pragma once
struct __half { _Float16 value; };
inline float __half2float(__half x) { return x.value; }
inline __half __float2half_rn(float x) { return {(_Float16)x}; }
inline __half __ushort_as_half(unsigned short bits) { __half x; memcpy(&x, &bits, 2); return x; }
