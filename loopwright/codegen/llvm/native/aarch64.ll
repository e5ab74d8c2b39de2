; What the runtime needs of a 64-bit Arm CPU.

define internal void @relax() {
  call void @llvm.aarch64.hint(i32 1)  ; yield
  ret void
}

; How this thread rounds, and whether it flushes denormals.
define internal i64 @float_mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
