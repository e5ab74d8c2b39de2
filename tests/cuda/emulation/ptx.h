// Inline assembly. The stand-in turns each `asm` statement into a call of `ptx::run`.
#pragma once
#include <initializer_list>

namespace ptx {

struct Operand {
  void *place;  // of an output
  unsigned long long bits;
};

template <typename T> Operand out(T &x) { return {&x, 0}; }

template <typename T> Operand in(T x) {
  Operand operand = {nullptr, 0};
  __builtin_memcpy(&operand.bits, &x, sizeof x);
  return operand;
}

void run(const char *text, std::initializer_list<Operand> operands);
// The runner calls these, at the start and at the end of each block.
void begin_block(int threads);
void end_block();
long bank_conflicts();

}  // namespace ptx

unsigned long long __cvta_generic_to_shared(const void *place);
