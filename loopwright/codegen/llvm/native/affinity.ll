; The CPUs that this process may run on.
;
; Linux keeps a set for each thread, and none for the process. We use the union of the caller's
; and the main thread's. But under OMP_PROC_BIND and the like, OpenMP confines the main thread to
; its first "place" as soon as it is loaded. Then only OpenMP still knows of the other CPUs.

@binding_variables = private constant [4 x [18 x i8]] [
  [18 x i8] c"OMP_PROC_BIND\00\00\00\00\00",
  [18 x i8] c"OMP_PLACES\00\00\00\00\00\00\00\00",
  [18 x i8] c"GOMP_CPU_AFFINITY\00",
  [18 x i8] c"KMP_AFFINITY\00\00\00\00\00\00"
]
@mappings = private constant [16 x i8] c"/proc/self/maps\00"
@next_path = private constant [16 x i8] c"%*[^/]%4095[^\0A]\00"
@openmp = private constant [4 x i8] c"omp\00"  ; as in libgomp, libomp and libiomp5
@count_places = private constant [19 x i8] c"omp_get_num_places\00"
@size_of_place = private constant [24 x i8] c"omp_get_place_num_procs\00"
@list_place = private constant [23 x i8] c"omp_get_place_proc_ids\00"

declare i32 @getpid()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @strstr(ptr, ptr)
; Weak, so that neither a static program nor one for a glibc before 2.34 needs libdl for them.
declare extern_weak ptr @dlopen(ptr, i32)
declare extern_weak ptr @dlsym(ptr, ptr)
declare extern_weak i32 @dlclose(ptr)

; Fills the 1,024 bytes of `set`, and returns how many CPUs are in it.
define i64 @loopwright_allowed_cpus(ptr %set) {
entry:
  %main = alloca [128 x i64]
  call void @llvm.memset(ptr %set, i8 0, i64 1024, i1 false)
  call void @llvm.memset(ptr %main, i8 0, i64 1024, i1 false)
  %process = call i32 @getpid()
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %set)
  call i32 @sched_getaffinity(i32 %process, i64 1024, ptr %main)
  %may_be_bound = call i1 @openmp_may_bind()
  br i1 %may_be_bound, label %ask, label %merge
ask:
  call void @add_openmp_places(ptr %set, ptr %main)
  br label %merge
merge:
  %n = phi i64 [0, %entry], [0, %ask], [%next, %merge]
  %so_far = phi i64 [0, %entry], [0, %ask], [%total, %merge]
  %word.at = getelementptr i64, ptr %set, i64 %n
  %other.at = getelementptr i64, ptr %main, i64 %n
  %word = load i64, ptr %word.at
  %other = load i64, ptr %other.at
  %either = or i64 %word, %other
  store i64 %either, ptr %word.at
  %bits = call i64 @llvm.ctpop(i64 %either)
  %total = add i64 %so_far, %bits
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, 128
  br i1 %more, label %merge, label %exit
exit:
  ret i64 %total
}

define internal i1 @openmp_may_bind() {
entry:
  %can_ask = icmp ne ptr @dlopen, null
  br i1 %can_ask, label %look, label %no
look:
  %n = phi i64 [0, %entry], [%next, %unset]
  %name = getelementptr [18 x i8], ptr @binding_variables, i64 %n
  %value = call ptr @getenv(ptr %name)
  %is_set = icmp ne ptr %value, null
  br i1 %is_set, label %yes, label %unset
unset:
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, 4
  br i1 %more, label %look, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Asks each OpenMP library in the process. Python's packages bring their own, with private symbols.
define internal void @add_openmp_places(ptr %set, ptr %main) {
entry:
  %path = alloca [4096 x i8]
  %file = call ptr @fopen(ptr @mappings, ptr @read_mode)
  %is_open = icmp ne ptr %file, null
  br i1 %is_open, label %next, label %exit
next:
  %fields = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @next_path, ptr %path)
  %has_path = icmp eq i32 %fields, 1
  br i1 %has_path, label %match, label %close
match:
  %name = call ptr @strrchr(ptr %path, i32 47)
  %found = call ptr @strstr(ptr %name, ptr @openmp)
  %matches = icmp ne ptr %found, null
  br i1 %matches, label %open, label %next
open:
  %library = call ptr @dlopen(ptr %path, i32 5)  ; RTLD_LAZY | RTLD_NOLOAD
  %is_loaded = icmp ne ptr %library, null
  br i1 %is_loaded, label %ask, label %next
ask:
  call void @add_places(ptr %set, ptr %main, ptr %library)
  call i32 @dlclose(ptr %library)
  br label %next
close:
  call i32 @fclose(ptr %file)
  br label %exit
exit:
  ret void
}

; Adds OpenMP's places only if the main thread is on the first. Otherwise the program pinned it.
define internal void @add_places(ptr %set, ptr %main, ptr %library) {
entry:
  %first = alloca [128 x i64]
  %count_places = call ptr @dlsym(ptr %library, ptr @count_places)
  %is_openmp = icmp ne ptr %count_places, null
  br i1 %is_openmp, label %compare, label %exit
compare:
  %places = call i32 %count_places()
  call void @llvm.memset(ptr %first, i8 0, i64 1024, i1 false)
  call void @add_place(ptr %first, ptr %library, i32 0)
  %order = call i32 @memcmp(ptr %first, ptr %main, i64 1024)
  %is_bound = icmp eq i32 %order, 0
  br i1 %is_bound, label %add, label %exit
add:
  %place = phi i32 [0, %compare], [%next, %add]
  call void @add_place(ptr %set, ptr %library, i32 %place)
  %next = add i32 %place, 1
  %more = icmp slt i32 %next, %places
  br i1 %more, label %add, label %exit
exit:
  ret void
}

; A place that does not exist has no CPUs.
define internal void @add_place(ptr %set, ptr %library, i32 %place) {
entry:
  %size_of_place = call ptr @dlsym(ptr %library, ptr @size_of_place)
  %list_place = call ptr @dlsym(ptr %library, ptr @list_place)
  %size = call i32 %size_of_place(i32 %place)
  %numbers = alloca i32, i32 %size
  call void %list_place(i32 %place, ptr %numbers)
  br label %next
next:
  %n = phi i32 [0, %entry], [%following, %add]
  %more = icmp slt i32 %n, %size
  br i1 %more, label %add, label %exit
add:
  %cpu.at = getelementptr i32, ptr %numbers, i32 %n
  %number = load i32, ptr %cpu.at
  %cpu = and i32 %number, 8191  ; Linux has no more
  %word = lshr i32 %cpu, 5
  %position = and i32 %cpu, 31
  %bit = shl i32 1, %position
  %word.at = getelementptr i32, ptr %set, i32 %word
  %before = load i32, ptr %word.at
  %after = or i32 %before, %bit
  store i32 %after, ptr %word.at
  %following = add i32 %n, 1
  br label %next
exit:
  ret void
}
