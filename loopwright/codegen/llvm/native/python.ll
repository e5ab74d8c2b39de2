; The fast way in from Python: one METH_FASTCALL function that serves every kernel.
;
; Its `self` is a bytes object that holds the kernel's table, which `loopwright.runtime.entry` builds.
; It returns the kernel's status, or -1 if an argument is not exactly what the kernel takes. Python
; then converts the argument or explains what is wrong. CPython's functions come as pointers, so a
; library with this code in it does not depend on Python.
;
; It reads NumPy's arrays directly, through fields that are part of NumPy's ABI. The buffer
; protocol would triple the cost of a call. A GPU's function takes each array as a bytes object that
; holds a %record, and a stream after its last argument.

%table = type {
  ptr,  ; i32 call(ptr slots, i64 threads)
  ptr,  ; void extents(ptr slots, ptr out): every extent of every array, given the sizes in `slots`
  i64,  ; params
  i64,  ; sizes
  i64,  ; extents in all
  i64   ; threads, or -1 for a GPU
}       ; Then a %param for each param, for each size the extent it is, and a pointer to a %driver.
%param = type {
  i64,  ; the flags that an array must have, or 0 for an integer, or 1 for a float
  i64,  ; an array's scalar type object, or an integer's least value
  i64,  ; an array's rank, or an integer's greatest value
  i64   ; the bytes of an array's element
}       ; For a float, the last three are NumPy's complex types, which would convert with a loss.
%record = type { ptr, i64, i64, i64 }  ; data, flags, scalar type, rank; the extents follow
%range = type { ptr, ptr }  ; of the bytes in an array

; What follows the header of each Python object.
%array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, rank, shape, strides, base, dtype, flags
%dtype = type { ptr, i8, i8, i8 }                    ; scalar type, kind, character, byte order

@header_bytes = internal global i64 0  ; an object's type is the last word of its header
@ndarray = internal global ptr null
@PyBytes_AsString = internal global ptr null
@PyLong_AsLongLong = internal global ptr null
@PyFloat_AsDouble = internal global ptr null
@PyLong_FromLong = internal global ptr null
@PyErr_Occurred = internal global ptr null
@PyErr_Clear = internal global ptr null
@PyEval_SaveThread = internal global ptr null
@PyEval_RestoreThread = internal global ptr null

declare i32 @memcmp(ptr, ptr, i64)

define ptr @loopwright_python(
    i64 %header, ptr %type, ptr %f0, ptr %f1, ptr %f2, ptr %f3, ptr %f4, ptr %f5, ptr %f6, ptr %f7) {
  store i64 %header, ptr @header_bytes
  store ptr %type, ptr @ndarray
  store ptr %f0, ptr @PyBytes_AsString
  store ptr %f1, ptr @PyLong_AsLongLong
  store ptr %f2, ptr @PyFloat_AsDouble
  store ptr %f3, ptr @PyLong_FromLong
  store ptr %f4, ptr @PyErr_Occurred
  store ptr %f5, ptr @PyErr_Clear
  store ptr %f6, ptr @PyEval_SaveThread
  store ptr %f7, ptr @PyEval_RestoreThread
  ret ptr @python_entry
}

define internal ptr @python_entry(ptr %self, ptr %args, i64 %count) {
  %as_string = load ptr, ptr @PyBytes_AsString
  %table = call ptr %as_string(ptr %self)
  %status = call i64 @checked_call(ptr %table, ptr %args, i64 %count)
  %from_long = load ptr, ptr @PyLong_FromLong
  %object = call ptr %from_long(i64 %status)
  ret ptr %object
}

define internal i64 @checked_call(ptr %table, ptr %args, i64 %passed) {
entry:
  %head = load %table, ptr %table
  %call = extractvalue %table %head, 0
  %extents_of = extractvalue %table %head, 1
  %count = extractvalue %table %head, 2
  %sizes = extractvalue %table %head, 3
  %extents = extractvalue %table %head, 4
  %threads = extractvalue %table %head, 5
  %params = getelementptr %table, ptr %table, i64 1
  %sources = getelementptr %param, ptr %params, i64 %count
  %slot_count = add i64 %count, %sizes
  %slots = alloca i64, i64 %slot_count
  %size_slots = getelementptr i64, ptr %slots, i64 %count
  %ranges = alloca %range, i64 %count
  %given = alloca i64, i64 %extents
  %expected = alloca i64, i64 %extents
  %is_for_gpu = icmp slt i64 %threads, 0
  %streams = zext i1 %is_for_gpu to i64
  %taken = add i64 %count, %streams
  %is_counted = icmp eq i64 %passed, %taken
  br i1 %is_counted, label %argument, label %refuse
argument:
  %n = phi i64 [0, %entry], [%n.next, %accepted]
  %shape = phi ptr [%given, %entry], [%shape.next, %accepted]
  %param = getelementptr %param, ptr %params, i64 %n
  %object.at = getelementptr ptr, ptr %args, i64 %n
  %object = load ptr, ptr %object.at
  %range = getelementptr %range, ptr %ranges, i64 %n
  %slot = getelementptr i64, ptr %slots, i64 %n
  %shape.next = call ptr @take_argument(
      ptr %param, ptr %object, i1 %is_for_gpu, ptr %slot, ptr %range, ptr %shape)
  %is_refused = icmp eq ptr %shape.next, null
  br i1 %is_refused, label %refuse, label %accepted
accepted:
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %argument, label %size
size:
  %s = phi i64 [0, %accepted], [%s.next, %bind]
  %is_unbound = icmp slt i64 %s, %sizes
  br i1 %is_unbound, label %bind, label %compare
bind:
  %source.at = getelementptr i64, ptr %sources, i64 %s
  %source = load i64, ptr %source.at
  %extent.at = getelementptr i64, ptr %given, i64 %source
  %extent = load i64, ptr %extent.at
  %size.at = getelementptr i64, ptr %size_slots, i64 %s
  store i64 %extent, ptr %size.at
  %s.next = add i64 %s, 1
  br label %size
compare:
  call void %extents_of(ptr %slots, ptr %expected)
  %bytes = mul i64 %extents, 8
  %difference = call i32 @memcmp(ptr %given, ptr %expected, i64 %bytes)
  %is_misshapen = icmp ne i32 %difference, 0
  %is_aliased = call i1 @any_output_overlaps(ptr %params, ptr %ranges, i64 %count)
  %is_bad = or i1 %is_misshapen, %is_aliased
  br i1 %is_bad, label %refuse, label %accepted_all
accepted_all:
  %save = load ptr, ptr @PyEval_SaveThread
  %restore = load ptr, ptr @PyEval_RestoreThread
  br i1 %is_for_gpu, label %launch, label %run
launch:
  %driver.at = getelementptr i64, ptr %sources, i64 %sizes
  %driver = load ptr, ptr %driver.at
  %last.at = getelementptr ptr, ptr %args, i64 %count
  %last = load ptr, ptr %last.at
  %as_integer = load ptr, ptr @PyLong_AsLongLong
  %stream = call i64 %as_integer(ptr %last)
  %saved = call ptr %save()
  %outcome = call i64 @call_on_device(
      ptr %driver, ptr %ranges, i64 %count, ptr %call, ptr %slots, i64 %stream)
  call void %restore(ptr %saved)
  ret i64 %outcome
run:
  %state = call ptr %save()
  %status = call i32 %call(ptr %slots, i64 %threads)
  call void %restore(ptr %state)
  %result = zext i32 %status to i64
  ret i64 %result
refuse:
  %clear = load ptr, ptr @PyErr_Clear
  call void %clear()
  ret i64 -1
}

; Fills `slot` and `range`, and appends an array's extents at `shape`. Returns the new end of
; those, or null.
define internal ptr @take_argument(
    ptr %param, ptr %object, i1 %is_record, ptr %slot, ptr %range, ptr %shape) {
entry:
  %wanted = load %param, ptr %param
  %kind = extractvalue %param %wanted, 0
  %first = extractvalue %param %wanted, 1
  %second = extractvalue %param %wanted, 2
  %element_bytes = extractvalue %param %wanted, 3
  store %range zeroinitializer, ptr %range
  %header = load i64, ptr @header_bytes
  %array.at = getelementptr i8, ptr %object, i64 %header
  %type.at = getelementptr ptr, ptr %array.at, i64 -1
  %type = load i64, ptr %type.at
  switch i64 %kind, label %any_array [i64 0, label %integer  i64 1, label %float]
integer:
  %as_integer = load ptr, ptr @PyLong_AsLongLong
  %whole = call i64 %as_integer(ptr %object)
  store i64 %whole, ptr %slot
  %is_low = icmp slt i64 %whole, %first
  %is_high = icmp sgt i64 %whole, %second
  %is_outside = or i1 %is_low, %is_high
  br i1 %is_outside, label %refuse, label %scalar
float:
  %is_single = icmp eq i64 %type, %first
  %is_double = icmp eq i64 %type, %second
  %is_long = icmp eq i64 %type, %element_bytes
  %is_short = or i1 %is_single, %is_double
  %is_complex = or i1 %is_short, %is_long
  br i1 %is_complex, label %refuse, label %convert
convert:
  %as_double = load ptr, ptr @PyFloat_AsDouble
  %real = call double %as_double(ptr %object)
  store double %real, ptr %slot
  br label %scalar
scalar:
  %occurred = load ptr, ptr @PyErr_Occurred
  %error = call ptr %occurred()
  %is_number = icmp eq ptr %error, null
  %same = select i1 %is_number, ptr %shape, ptr null
  ret ptr %same
any_array:
  br i1 %is_record, label %unpack, label %identify
unpack:
  %as_string = load ptr, ptr @PyBytes_AsString
  %record.at = call ptr %as_string(ptr %object)
  %record = load %record, ptr %record.at
  %record.data = extractvalue %record %record, 0
  %record.flags = extractvalue %record %record, 1
  %record.type = extractvalue %record %record, 2
  %record.rank = extractvalue %record %record, 3
  %record.extents = getelementptr %record, ptr %record.at, i64 1
  br label %check
identify:
  %ndarray = load i64, ptr @ndarray
  %is_array = icmp eq i64 %type, %ndarray
  br i1 %is_array, label %inspect, label %refuse
inspect:
  %array = load %array, ptr %array.at
  %array.data = extractvalue %array %array, 0
  %ndim = extractvalue %array %array, 1
  %array.extents = extractvalue %array %array, 2
  %descriptor = extractvalue %array %array, 5
  %flag_bits = extractvalue %array %array, 6
  %dtype.at = getelementptr i8, ptr %descriptor, i64 %header
  %dtype = load %dtype, ptr %dtype.at
  %type_object = extractvalue %dtype %dtype, 0
  %byte_order = extractvalue %dtype %dtype, 3
  %array.rank = zext i32 %ndim to i64
  %array.flags = zext i32 %flag_bits to i64
  %array.type = ptrtoint ptr %type_object to i64
  %is_little = icmp ne i8 %byte_order, 62  ; '>'
  br i1 %is_little, label %check, label %refuse
check:
  %data = phi ptr [%record.data, %unpack], [%array.data, %inspect]
  %flags = phi i64 [%record.flags, %unpack], [%array.flags, %inspect]
  %scalar_type = phi i64 [%record.type, %unpack], [%array.type, %inspect]
  %rank = phi i64 [%record.rank, %unpack], [%array.rank, %inspect]
  %extents = phi ptr [%record.extents, %unpack], [%array.extents, %inspect]
  %relevant = and i64 %flags, %kind
  %has_flags = icmp eq i64 %relevant, %kind
  %has_type = icmp eq i64 %scalar_type, %first
  %has_rank = icmp eq i64 %rank, %second
  %has_layout = and i1 %has_flags, %has_rank
  %is_right = and i1 %has_type, %has_layout
  br i1 %is_right, label %dimension, label %refuse
dimension:
  %d = phi i64 [0, %check], [%d.next, %measure]
  %bytes = phi i64 [%element_bytes, %check], [%bytes.next, %measure]
  %shape.at = getelementptr i64, ptr %shape, i64 %d
  %more = icmp slt i64 %d, %rank
  br i1 %more, label %measure, label %accept
measure:
  %extent.at = getelementptr i64, ptr %extents, i64 %d
  %extent = load i64, ptr %extent.at
  store i64 %extent, ptr %shape.at
  %bytes.next = mul i64 %bytes, %extent
  %d.next = add i64 %d, 1
  br label %dimension
accept:
  store ptr %data, ptr %slot
  %end = getelementptr i8, ptr %data, i64 %bytes
  %from = insertvalue %range poison, ptr %data, 0
  %whole_range = insertvalue %range %from, ptr %end, 1
  store %range %whole_range, ptr %range
  ret ptr %shape.at
refuse:
  ret ptr null
}

define internal i1 @any_output_overlaps(ptr %params, ptr %ranges, i64 %count) {
entry:
  br label %outer
outer:
  %a = phi i64 [0, %entry], [%a.next, %outer.latch]
  %kind.at = getelementptr %param, ptr %params, i64 %a
  %kind = load i64, ptr %kind.at
  %writeable = and i64 %kind, 1024  ; NPY_ARRAY_WRITEABLE
  %is_output = icmp ne i64 %writeable, 0
  %output.at = getelementptr %range, ptr %ranges, i64 %a
  %output = load %range, ptr %output.at
  %output.begin = extractvalue %range %output, 0
  %output.end = extractvalue %range %output, 1
  br i1 %is_output, label %inner, label %outer.latch
inner:
  %b = phi i64 [0, %outer], [%b.next, %inner.latch]
  %other.at = getelementptr %range, ptr %ranges, i64 %b
  %other = load %range, ptr %other.at
  %other.begin = extractvalue %range %other, 0
  %other.end = extractvalue %range %other, 1
  %starts_in_time = icmp ult ptr %output.begin, %other.end
  %ends_late = icmp ult ptr %other.begin, %output.end
  %meet = and i1 %starts_in_time, %ends_late
  %is_other = icmp ne i64 %a, %b
  %overlap = and i1 %meet, %is_other
  br i1 %overlap, label %found, label %inner.latch
inner.latch:
  %b.next = add i64 %b, 1
  %b.more = icmp slt i64 %b.next, %count
  br i1 %b.more, label %inner, label %outer.latch
outer.latch:
  %a.next = add i64 %a, 1
  %a.more = icmp slt i64 %a.next, %count
  br i1 %a.more, label %outer, label %none
found:
  ret i1 true
none:
  ret i1 false
}
