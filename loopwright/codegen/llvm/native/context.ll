; The context that a kernel runs in: how it gets threads and memory.

%context = type {
  ptr,  ; i32 parallel_for(ptr context, ptr task, ptr closure, i64 count)
  ptr,  ; ptr acquire(ptr context, i64 bytes), aligned to 64, or null
  ptr,  ; void release(ptr context, ptr workspace)
  i64,  ; threads: tasks are given thread numbers below this
  ptr   ; a device's stream; null on a CPU
}

; `asked` is a number of threads from 1 to 256, or 0 for the default.
define void @loopwright_init_context(ptr %context, i64 %asked) {
  %default = call i64 @loopwright_thread_count()
  %is_given = icmp ne i64 %asked, 0
  %threads = select i1 %is_given, i64 %asked, i64 %default
  %value = insertvalue %context { ptr @parallel_for, ptr @acquire, ptr @release, i64 0, ptr null }, i64 %threads, 3
  store %context %value, ptr %context
  ret void
}

; Calls `i32 call(ptr slots, i64 threads)` `count` times, for timing. Stops at the first failure.
define i32 @loopwright_repeat(ptr %call, ptr %slots, i64 %threads, i64 %count) {
entry:
  br label %loop
loop:
  %done = phi i64 [0, %entry], [%next, %loop]
  %status = call i32 %call(ptr %slots, i64 %threads)
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %count
  %ok = icmp eq i32 %status, 0
  %again = and i1 %more, %ok
  br i1 %again, label %loop, label %exit
exit:
  ret i32 %status
}
