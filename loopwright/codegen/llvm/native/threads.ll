; How many threads to use: LOOPWRIGHT_NUM_THREADS, or else the CPUs that this process may run on,
; capped by its cgroup's quota. It is worked out once, and is between 1 and 256.

@thread_count = internal global i64 0

@variable = private constant [23 x i8] c"LOOPWRIGHT_NUM_THREADS\00"
@read_mode = private constant [3 x i8] c"re\00"
@number_format = private constant [8 x i8] c"%ld %ld\00"
@own_group = private constant [18 x i8] c"/proc/self/cgroup\00"
@group_format = private constant [12 x i8] c"0::%900[^\0A]\00"
@v2_limit = private constant [25 x i8] c"/sys/fs/cgroup%s/cpu.max\00"
@v1_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@v1_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"

declare ptr @getenv(ptr)
declare i64 @strtol(ptr, ptr, i32)
declare ptr @strrchr(ptr, i32)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

define i64 @loopwright_thread_count() {
entry:
  %set = alloca [128 x i64]
  %known = load atomic i64, ptr @thread_count monotonic, align 8
  %is_known = icmp ne i64 %known, 0
  br i1 %is_known, label %cached, label %look
cached:
  ret i64 %known
look:
  %text = call ptr @getenv(ptr @variable)
  %is_set = icmp ne ptr %text, null
  br i1 %is_set, label %parse, label %default
parse:
  %asked = call i64 @strtol(ptr %text, ptr null, i32 10)
  %is_valid = icmp sgt i64 %asked, 0
  br i1 %is_valid, label %settle, label %default
default:
  %cpus = call i64 @loopwright_allowed_cpus(ptr %set)
  %quota = call i64 @cgroup_cpus()
  %usable = call i64 @llvm.smin(i64 %cpus, i64 %quota)
  br label %settle
settle:
  %wanted = phi i64 [%asked, %parse], [%usable, %default]
  %positive = call i64 @llvm.smax(i64 %wanted, i64 1)
  %count = call i64 @llvm.smin(i64 %positive, i64 256)
  store atomic i64 %count, ptr @thread_count monotonic, align 8
  ret i64 %count
}

; The tightest quota of cgroup version 1, and of the version 2 group and each of its ancestors.
define internal i64 @cgroup_cpus() {
entry:
  %quota = alloca i64
  %period = alloca i64
  %unused = alloca i64
  %group = alloca [1024 x i8]
  %path = alloca [1024 x i8]
  store i64 0, ptr %quota
  store i64 0, ptr %period
  store i8 0, ptr %group
  call void @scan(ptr @v1_quota, ptr @number_format, ptr %quota, ptr %unused)
  call void @scan(ptr @v1_period, ptr @number_format, ptr %period, ptr %unused)
  %v1 = call i64 @take_quota(ptr %quota, ptr %period)
  call void @scan(ptr @own_group, ptr @group_format, ptr %group, ptr null)
  br label %level
level:
  %so_far = phi i64 [%v1, %entry], [%least, %up]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 1024, ptr @v2_limit, ptr %group)
  call void @scan(ptr %path, ptr @number_format, ptr %quota, ptr %period)
  %here = call i64 @take_quota(ptr %quota, ptr %period)
  %least = call i64 @llvm.smin(i64 %so_far, i64 %here)
  %slash = call ptr @strrchr(ptr %group, i32 47)
  %is_root = icmp eq ptr %slash, null
  br i1 %is_root, label %exit, label %up
up:
  store i8 0, ptr %slash
  br label %level
exit:
  ret i64 %least
}

; The CPUs that a quota allows, rounded up, or 256 if there is none. Clears it for the next scan.
define internal i64 @take_quota(ptr %quota, ptr %period) {
entry:
  %allowed = load i64, ptr %quota
  %per = load i64, ptr %period
  store i64 0, ptr %quota
  %smaller = call i64 @llvm.smin(i64 %allowed, i64 %per)
  %is_limited = icmp sgt i64 %smaller, 0
  br i1 %is_limited, label %limited, label %free
limited:
  %under = sub i64 %allowed, 1
  %whole = udiv i64 %under, %per
  %cpus = add i64 %whole, 1
  ret i64 %cpus
free:
  ret i64 256
}

define internal void @scan(ptr %path, ptr %format, ptr %first, ptr %second) {
entry:
  %file = call ptr @fopen(ptr %path, ptr @read_mode)
  %is_open = icmp ne ptr %file, null
  br i1 %is_open, label %read, label %exit
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr %format, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %exit
exit:
  ret void
}
