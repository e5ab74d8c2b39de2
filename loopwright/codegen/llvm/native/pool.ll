; The thread pool. One launch runs at a time; another that finds the pool busy runs serially.
;
; A launch divides its iterations into one contiguous share for each thread, the caller included.
; A thread takes chunks from its own share first, and then from the others'.
;
; `@epoch` is odd while a job is open. A worker counts itself `@inside` and only then looks whether
; a job is open; the caller closes the job and only then waits for those inside. So the caller
; never waits for a worker that is still waking up: it has done that worker's share itself.
;
; Workers take the caller's floating-point mode, so no result depends on which thread computed it.

%share = type { i64, i64, [14 x i64] }   ; next iteration, end; alone on its cache lines
%job = type { ptr, ptr, i64, i64, i64 }  ; task, closure, threads, chunk, floating-point mode

@shares = internal global [256 x %share] zeroinitializer, align 128
@job = internal global %job zeroinitializer, align 128
@status = internal global i32 0
@epoch = internal global i64 0, align 128
@inside = internal global i64 0, align 128
@sleepers = internal global i64 0, align 128
@busy = internal global i32 0, align 128
@stopping = internal global i32 0
@started = internal global i64 0  ; workers, numbered from 1
@handles = internal global [256 x i64] zeroinitializer
@mutex = internal global [16 x i64] zeroinitializer
@wakeup = internal global [16 x i64] zeroinitializer

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

define internal i32 @parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) {
entry:
  %threads.at = getelementptr %context, ptr %context, i64 0, i32 3
  %allowed = load i64, ptr %threads.at
  %threads = call i64 @llvm.smin(i64 %allowed, i64 %count)
  %is_shared = icmp sgt i64 %threads, 1
  br i1 %is_shared, label %claim, label %serial
claim:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_mine = icmp eq i32 %was_busy, 0
  br i1 %is_mine, label %launch, label %serial
serial:
  %alone = call i32 %task(ptr %closure, i64 0, i64 %count, i64 0)
  ret i32 %alone
launch:
  call void @start_workers(i64 %threads)
  call void @describe_job(ptr %task, ptr %closure, i64 %count, i64 %threads)
  call void @advance_epoch(i64 1)
  call void @work(i64 0)
  atomicrmw add ptr @epoch, i64 1 seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %launch], [%spun, %pause]
  %working = load atomic i64, ptr @inside seq_cst, align 8
  %is_done = icmp eq i64 %working, 0
  br i1 %is_done, label %finish, label %pause
pause:
  %spun = add i64 %spins, 1
  call i1 @back_off(i64 %spun)
  br label %wait
finish:
  %status = load atomic i32, ptr @status monotonic, align 4
  store atomic i32 0, ptr @busy release, align 4
  ret i32 %status
}

define internal void @describe_job(ptr %task, ptr %closure, i64 %count, i64 %threads) {
entry:
  %each = udiv i64 %count, %threads
  %spare = urem i64 %count, %threads
  %eighth = lshr i64 %each, 3
  %chunk = call i64 @llvm.umax(i64 %eighth, i64 1)
  %j0 = insertvalue %job poison, ptr %task, 0
  %j1 = insertvalue %job %j0, ptr %closure, 1
  %j2 = insertvalue %job %j1, i64 %threads, 2
  %j3 = insertvalue %job %j2, i64 %chunk, 3
  %mode = call i64 @float_mode()
  %j4 = insertvalue %job %j3, i64 %mode, 4
  store %job %j4, ptr @job
  store atomic i32 0, ptr @status monotonic, align 4
  br label %divide
divide:
  %n = phi i64 [0, %entry], [%next, %divide]
  %begin = phi i64 [0, %entry], [%end, %divide]
  %is_longer = icmp ult i64 %n, %spare
  %extra = zext i1 %is_longer to i64
  %length = add i64 %each, %extra
  %end = add i64 %begin, %length
  %begin.at = getelementptr %share, ptr @shares, i64 %n, i32 0
  %end.at = getelementptr %share, ptr @shares, i64 %n, i32 1
  store atomic i64 %begin, ptr %begin.at monotonic, align 8
  store i64 %end, ptr %end.at
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %divide, label %exit
exit:
  ret void
}

; Runs chunks of the open job until none is left.
define internal void @work(i64 %thread) {
entry:
  %job = load %job, ptr @job
  %task = extractvalue %job %job, 0
  %closure = extractvalue %job %job, 1
  %threads = extractvalue %job %job, 2
  %chunk = extractvalue %job %job, 3
  %is_wanted = icmp ult i64 %thread, %threads
  br i1 %is_wanted, label %share, label %exit
share:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %ahead = add i64 %thread, %visited
  %owner = urem i64 %ahead, %threads
  %begin.at = getelementptr %share, ptr @shares, i64 %owner, i32 0
  %end.at = getelementptr %share, ptr @shares, i64 %owner, i32 1
  %limit = load i64, ptr %end.at
  br label %take
take:
  %begin = atomicrmw add ptr %begin.at, i64 %chunk monotonic
  %is_left = icmp slt i64 %begin, %limit
  br i1 %is_left, label %run, label %exhausted
run:
  %full = add i64 %begin, %chunk
  %end = call i64 @llvm.smin(i64 %full, i64 %limit)
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %end, i64 %thread)
  %is_ok = icmp eq i32 %status, 0
  br i1 %is_ok, label %take, label %failed
failed:
  store atomic i32 %status, ptr @status monotonic, align 4
  br label %exit
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %threads
  br i1 %more, label %share, label %exit
exit:
  ret void
}

define internal ptr @worker(ptr %argument) {
entry:
  %thread = ptrtoint ptr %argument to i64
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%epoch, %leave], [%changed, %woken]
  %changed = call i64 @await_change(i64 %seen)
  %stopping = load atomic i32, ptr @stopping seq_cst, align 4
  %must_stop = icmp ne i32 %stopping, 0
  br i1 %must_stop, label %exit, label %woken
woken:
  %may_be_open = trunc i64 %changed to i1
  br i1 %may_be_open, label %enter, label %idle
enter:
  atomicrmw add ptr @inside, i64 1 seq_cst
  %epoch = load atomic i64, ptr @epoch seq_cst, align 8
  %is_open = trunc i64 %epoch to i1
  br i1 %is_open, label %help, label %leave
help:
  call void @match_float_mode()
  call void @work(i64 %thread)
  br label %leave
leave:
  atomicrmw sub ptr @inside, i64 1 seq_cst
  br label %idle
exit:
  ret ptr null
}

define internal void @match_float_mode() {
entry:
  %wanted.at = getelementptr %job, ptr @job, i64 0, i32 4
  %wanted = load i64, ptr %wanted.at
  %own = call i64 @float_mode()
  %differs = icmp ne i64 %own, %wanted
  br i1 %differs, label %change, label %exit
change:
  call void @set_float_mode(i64 %wanted)
  br label %exit
exit:
  ret void
}

; Returns the epoch once it is not `seen`, or the pool is stopping. Waking a thread takes tens of
; microseconds, so it spins for 300 microseconds before it sleeps.
define internal i64 @await_change(i64 %seen) {
entry:
  %since = call i64 @nanoseconds()
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [%spun, %pause], [%spun, %clock]
  %epoch = load atomic i64, ptr @epoch acquire, align 8
  %is_new = icmp ne i64 %epoch, %seen
  br i1 %is_new, label %spotted, label %pause
spotted:
  ret i64 %epoch
pause:
  %spun = add i64 %spins, 1
  %has_yielded = call i1 @back_off(i64 %spun)
  br i1 %has_yielded, label %clock, label %spin
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %is_tired = icmp ugt i64 %waited, 300000
  br i1 %is_tired, label %sleep, label %spin
sleep:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %check
check:
  %latest = load atomic i64, ptr @epoch seq_cst, align 8
  %stopping = load atomic i32, ptr @stopping seq_cst, align 4
  %is_same = icmp eq i64 %latest, %seen
  %is_running = icmp eq i32 %stopping, 0
  %stay = and i1 %is_same, %is_running
  br i1 %stay, label %block, label %wake
block:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %check
wake:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret i64 %latest
}

define internal void @advance_epoch(i64 %step) {
entry:
  atomicrmw add ptr @epoch, i64 %step seq_cst
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %any = icmp ne i64 %sleepers, 0
  br i1 %any, label %wake, label %exit
wake:
  ; A sleeper holds the mutex from its last look at the epoch until it waits.
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %exit
exit:
  ret void
}

; One step of a spin. Now and then it yields, in case the awaited thread needs this core.
define internal i1 @back_off(i64 %spins) {
entry:
  call void @relax()
  %phase = and i64 %spins, 127
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %yield, label %exit
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret i1 %is_due
}

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

; If the system refuses a thread, the others take its share.
define internal void @start_workers(i64 %threads) {
entry:
  %before = load i64, ptr @started
  %is_first = icmp eq i64 %before, 0
  br i1 %is_first, label %initialise, label %next
initialise:
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  br label %next
next:
  %started = load i64, ptr @started
  %thread = add i64 %started, 1
  %is_needed = icmp ult i64 %thread, %threads
  br i1 %is_needed, label %create, label %done
create:
  %handle = getelementptr i64, ptr @handles, i64 %thread
  %argument = inttoptr i64 %thread to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %argument)
  %is_running = icmp eq i32 %error, 0
  br i1 %is_running, label %count, label %done
count:
  store i64 %thread, ptr @started
  br label %next
done:
  %has_grown = icmp ne i64 %started, %before
  br i1 %has_grown, label %spread, label %exit
spread:
  call void @unpin_workers(i64 %before, i64 %started)
  br label %exit
exit:
  ret void
}

; Gives new workers all the allowed CPUs. They inherit the caller's, which may be pinned to one.
define internal void @unpin_workers(i64 %after, i64 %last) {
entry:
  %set = alloca [128 x i64]
  call i64 @loopwright_allowed_cpus(ptr %set)
  br label %next
next:
  %previous = phi i64 [%after, %entry], [%thread, %next]
  %thread = add i64 %previous, 1
  %handle.at = getelementptr i64, ptr @handles, i64 %thread
  %handle = load i64, ptr %handle.at
  call i32 @pthread_setaffinity_np(i64 %handle, i64 1024, ptr %set)
  %more = icmp ult i64 %thread, %last
  br i1 %more, label %next, label %exit
exit:
  ret void
}

; In the child of a fork, the workers are gone, whatever they were doing.
define void @loopwright_after_fork() {
  store i64 0, ptr @started
  store i64 0, ptr @epoch
  store i64 0, ptr @inside
  store i64 0, ptr @sleepers
  store i32 0, ptr @busy
  ret void
}

; Stops the workers before the code is unloaded. The pool stays busy, so a late call runs serially.
define void @loopwright_shut_down() {
entry:
  call void @free_spare_blocks()
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_mine = icmp eq i32 %was_busy, 0
  br i1 %is_mine, label %stop, label %exit
stop:
  store atomic i32 1, ptr @stopping seq_cst, align 4
  call void @advance_epoch(i64 2)
  br label %next
next:
  %thread = load i64, ptr @started
  %any = icmp ne i64 %thread, 0
  br i1 %any, label %join, label %exit
join:
  %handle.at = getelementptr i64, ptr @handles, i64 %thread
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %fewer = sub i64 %thread, 1
  store i64 %fewer, ptr @started
  br label %next
exit:
  ret void
}
