; The last step of a call from Python to a GPU's function: it finds the GPU that the arrays are on,
; and makes its primary context current for the call.

; `loopwright.runtime.streams` fills this in as it comes to know the driver and each GPU.
%driver = type {
  ptr,         ; cuPointerGetAttributes
  ptr,         ; cuCtxPushCurrent
  ptr,         ; cuCtxPopCurrent
  [64 x ptr]   ; the primary context of each GPU
}

; A pointer's context, the number of its GPU, and its kind of memory.
@pointer_attributes = private constant [3 x i32] [i32 1, i32 9, i32 2]

; Returns the status of `call`, or -1 with nothing done.
define internal i64 @call_on_device(
    ptr %driver, ptr %ranges, i64 %count, ptr %call, ptr %slots, i64 %stream) {
entry:
  %popped = alloca ptr
  br label %argument
argument:
  %n = phi i64 [0, %entry], [%n.next, %latch]
  %context = phi ptr [null, %entry], [%context.next, %latch]
  %range.at = getelementptr %range, ptr %ranges, i64 %n
  %range = load %range, ptr %range.at
  %begin = extractvalue %range %range, 0
  %end = extractvalue %range %range, 1
  %is_empty = icmp eq ptr %begin, %end
  br i1 %is_empty, label %latch, label %locate
locate:
  %own = call ptr @primary_context_of(ptr %driver, ptr %begin)
  %is_known = icmp ne ptr %own, null
  %is_first = icmp eq ptr %context, null
  %is_same = icmp eq ptr %context, %own
  %agrees = or i1 %is_first, %is_same
  %is_usable = and i1 %is_known, %agrees
  br i1 %is_usable, label %latch, label %refuse
latch:
  %context.next = phi ptr [%context, %argument], [%own, %locate]
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %argument, label %located
located:
  %are_all_empty = icmp eq ptr %context.next, null
  br i1 %are_all_empty, label %refuse, label %enter
enter:
  %push.at = getelementptr %driver, ptr %driver, i64 0, i32 1
  %push = load ptr, ptr %push.at
  %code = call i32 %push(ptr %context.next)
  %has_failed = icmp ne i32 %code, 0
  br i1 %has_failed, label %refuse, label %run
run:
  %status = call i32 %call(ptr %slots, i64 %stream)
  %pop.at = getelementptr %driver, ptr %driver, i64 0, i32 2
  %pop = load ptr, ptr %pop.at
  call i32 %pop(ptr %popped)
  %result = zext i32 %status to i64
  ret i64 %result
refuse:
  ret i64 -1
}

; Returns the primary context of the GPU that `pointer` is on. Returns null for host memory, and for
; memory of another context. Memory from a pool has no context, and is accepted.
define internal ptr @primary_context_of(ptr %driver, ptr %pointer) {
entry:
  %context.at = alloca ptr
  %number.at = alloca i32
  %kind.at = alloca i32
  %answers = alloca [3 x ptr]
  %query = load ptr, ptr %driver
  %is_loaded = icmp ne ptr %query, null
  br i1 %is_loaded, label %ask, label %none
ask:
  %one = insertvalue [3 x ptr] poison, ptr %context.at, 0
  %two = insertvalue [3 x ptr] %one, ptr %number.at, 1
  %three = insertvalue [3 x ptr] %two, ptr %kind.at, 2
  store [3 x ptr] %three, ptr %answers
  %code = call i32 %query(i32 3, ptr @pointer_attributes, ptr %answers, ptr %pointer)
  %has_failed = icmp ne i32 %code, 0
  br i1 %has_failed, label %none, label %answered
answered:
  %kind = load i32, ptr %kind.at
  %number = load i32, ptr %number.at
  %is_on_device = icmp eq i32 %kind, 2  ; CU_MEMORYTYPE_DEVICE
  %is_listed = icmp ult i32 %number, 64
  %is_ours = and i1 %is_on_device, %is_listed
  br i1 %is_ours, label %compare, label %none
compare:
  %primary.at = getelementptr %driver, ptr %driver, i64 0, i32 3, i32 %number
  %primary = load ptr, ptr %primary.at
  %context = load ptr, ptr %context.at
  %is_pooled = icmp eq ptr %context, null
  %is_primary = icmp eq ptr %context, %primary
  %is_shared = or i1 %is_pooled, %is_primary
  %found = select i1 %is_shared, ptr %primary, ptr null
  ret ptr %found
none:
  ret ptr null
}
