; Workspaces are kept between calls, because fresh pages can cost more than the kernel does.
;
; The free list is an array of pointers that are only ever exchanged. With no lock, a fork cannot
; catch it half changed. A block starts with its capacity, and the workspace follows 64 bytes on.

@spare_blocks = internal global [32 x ptr] zeroinitializer

declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @madvise(ptr, i64, i32)
declare void @free(ptr)

define internal ptr @acquire(ptr %context, i64 %bytes) {
entry:
  %block = call ptr @take_spare_block()
  %none = icmp eq ptr %block, null
  br i1 %none, label %fresh, label %measure
measure:
  %capacity = load i64, ptr %block
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %reuse, label %outgrown
reuse:
  %workspace = getelementptr i8, ptr %block, i64 64
  ret ptr %workspace
outgrown:
  call void @free(ptr %block)
  br label %fresh
fresh:
  %new = call ptr @new_workspace(i64 %bytes)
  ret ptr %new
}

; From 128 KiB on, blocks are huge pages where the system allows. Those are contiguous in physical
; memory, so a panel that should fit the level 2 cache does not evict itself.
define internal ptr @new_workspace(i64 %bytes) {
entry:
  %result = alloca ptr
  %is_large = icmp uge i64 %bytes, 131072
  %alignment = select i1 %is_large, i64 2097152, i64 64
  %low_bits = sub i64 %alignment, 1
  %needed = add i64 %bytes, 63
  %last = or i64 %needed, %low_bits
  %size = add i64 %last, 1
  %error = call i32 @posix_memalign(ptr %result, i64 %alignment, i64 %size)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %fail, label %allocated
allocated:
  %block = load ptr, ptr %result
  br i1 %is_large, label %advise, label %done
advise:
  call i32 @madvise(ptr %block, i64 %size, i32 14)  ; MADV_HUGEPAGE
  br label %done
done:
  %capacity = sub i64 %size, 64
  store i64 %capacity, ptr %block
  %workspace = getelementptr i8, ptr %block, i64 64
  ret ptr %workspace
fail:
  ret ptr null
}

define internal ptr @take_spare_block() {
entry:
  br label %try
try:
  %n = phi i64 [0, %entry], [%next, %try]
  %place = getelementptr ptr, ptr @spare_blocks, i64 %n
  %block = atomicrmw xchg ptr %place, ptr null acq_rel
  %next = add i64 %n, 1
  %empty = icmp eq ptr %block, null
  %more = icmp ult i64 %next, 32
  %again = and i1 %empty, %more
  br i1 %again, label %try, label %exit
exit:
  ret ptr %block
}

; Pushes the block in at the front, so the next call gets the one that is warmest in the cache.
define internal void @release(ptr %context, ptr %workspace) {
entry:
  %released = getelementptr i8, ptr %workspace, i64 -64
  br label %push
push:
  %n = phi i64 [0, %entry], [%next, %push]
  %block = phi ptr [%released, %entry], [%displaced, %push]
  %place = getelementptr ptr, ptr @spare_blocks, i64 %n
  %displaced = atomicrmw xchg ptr %place, ptr %block acq_rel
  %next = add i64 %n, 1
  %holding = icmp ne ptr %displaced, null
  %more = icmp ult i64 %next, 32
  %again = and i1 %holding, %more
  br i1 %again, label %push, label %exit
exit:
  call void @free(ptr %displaced)
  ret void
}

define internal void @free_spare_blocks() {
entry:
  br label %next
next:
  %block = call ptr @take_spare_block()
  %some = icmp ne ptr %block, null
  call void @free(ptr %block)
  br i1 %some, label %next, label %exit
exit:
  ret void
}
