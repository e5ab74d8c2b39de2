; What the runtime needs of an x86-64 CPU.

define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}

; How this thread rounds, and whether it flushes denormals: MXCSR without its six sticky flags, and
; above it the rounding of the x87 unit, which a C function may use.
define internal i64 @float_mode() {
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %mxcsr = load i32, ptr %word
  %controls = and i32 %mxcsr, -64
  %rounding = call i32 @llvm.get.rounding()
  %low = insertelement <2 x i32> poison, i32 %controls, i64 0
  %both = insertelement <2 x i32> %low, i32 %rounding, i64 1
  %mode = bitcast <2 x i32> %both to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) {
  %word = alloca i32
  %both = bitcast i64 %mode to <2 x i32>
  %controls = extractelement <2 x i32> %both, i64 0
  %rounding = extractelement <2 x i32> %both, i64 1
  call void @llvm.set.rounding(i32 %rounding)
  store i32 %controls, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}
