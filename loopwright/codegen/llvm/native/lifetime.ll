; Ties the runtime of an exported library to its loading and unloading. The JIT does this in Python.

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @on_load, ptr null }]
@llvm.global_dtors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @loopwright_shut_down, ptr null }]

declare i32 @pthread_atfork(ptr, ptr, ptr)

define internal void @on_load() {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @loopwright_after_fork)
  ret void
}
