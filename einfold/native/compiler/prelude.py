"""What all compiled code shares: the arena, giving up, lists' storage, and Python's integers."""

PRELUDE = """
; The next free byte, the end of the chunk, the latest chunk from malloc, the thread's state if it
; has released the GIL, and a jmp_buf.
%Arena = type { ptr, ptr, ptr, ptr, [64 x i64] }
; The length, the capacity, and the items.
%List = type { i64, i64, ptr }

; The roles of a word, which never alias each other: of a list's head, an item, and a field.
!0 = !{!"word"}
!1 = !{!"head", !0}
!2 = !{!"item", !0}
!3 = !{!"field", !0}
!4 = !{!1, !1, i64 0}
!5 = !{!2, !2, i64 0}
!6 = !{!3, !3, i64 0}

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn nounwind #0
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.ssub.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.ctpop.i64(i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare double @llvm.fabs.f64(double)

define internal void @give_up(ptr %arena) cold noinline noreturn nounwind {
  call void @take_gil(ptr %arena)
  %jump = getelementptr %Arena, ptr %arena, i64 0, i32 4
  call void @_longjmp(ptr %jump, i32 1)
  unreachable
}

define internal void @release_gil(ptr %arena) noinline {
  %at_state = getelementptr %Arena, ptr %arena, i64 0, i32 3
  %before = load ptr, ptr %at_state
  %is_held = icmp eq ptr %before, null
  br i1 %is_held, label %yes, label %no
yes:
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %at_state
  br label %no
no:
  ret void
}

define internal void @take_gil(ptr %arena) {
  %at_state = getelementptr %Arena, ptr %arena, i64 0, i32 3
  %state = load ptr, ptr %at_state
  %is_held = icmp eq ptr %state, null
  br i1 %is_held, label %yes, label %no
no:
  call void @PyEval_RestoreThread(ptr %state)
  store ptr null, ptr %at_state
  br label %yes
yes:
  ret void
}

define internal void @require(ptr %arena, i1 %holds) alwaysinline nounwind {
  br i1 %holds, label %yes, label %no
no:
  call void @give_up(ptr %arena)
  unreachable
yes:
  ret void
}

; Of memory that the program can see, a function with these touches only its arguments'.
attributes #0 = { memory(argmem: readwrite, inaccessiblemem: readwrite) }

; The attributes let LLVM drop an allocation that nothing reads.
define internal noalias ptr @allocate(ptr %arena, i64 %bytes) noinline nounwind #0
    allockind("alloc,uninitialized") allocsize(1) "alloc-family"="arena" {
  %start = load ptr, ptr %arena
  %at_end = getelementptr %Arena, ptr %arena, i64 0, i32 1
  %end = load ptr, ptr %at_end
  %next = getelementptr i8, ptr %start, i64 %bytes
  %fits = icmp ule ptr %next, %end
  br i1 %fits, label %yes, label %no
yes:
  store ptr %next, ptr %arena
  ret ptr %start
no:
  %fresh = tail call ptr @add_chunk(ptr %arena, i64 %bytes)
  ret ptr %fresh
}

; A chunk starts with the address of the one before. It stays under malloc's threshold for mmap.
define internal ptr @add_chunk(ptr %arena, i64 %bytes) cold noinline nounwind {
  %room = call i64 @llvm.smax.i64(i64 %bytes, i64 65000)
  %size = add i64 %room, 8
  %chunk = call ptr @malloc(i64 %size)
  %is_there = icmp ne ptr %chunk, null
  call void @require(ptr %arena, i1 %is_there)
  %at_latest = getelementptr %Arena, ptr %arena, i64 0, i32 2
  %before = load ptr, ptr %at_latest
  store ptr %before, ptr %chunk
  store ptr %chunk, ptr %at_latest
  %start = getelementptr i8, ptr %chunk, i64 8
  %next = getelementptr i8, ptr %start, i64 %bytes
  store ptr %next, ptr %arena
  %end = getelementptr i8, ptr %chunk, i64 %size
  %at_end = getelementptr %Arena, ptr %arena, i64 0, i32 1
  store ptr %end, ptr %at_end
  ret ptr %start
}

define internal void @free_chunks(ptr %arena) noinline nounwind {
entry:
  %at_latest = getelementptr %Arena, ptr %arena, i64 0, i32 2
  %latest = load volatile ptr, ptr %at_latest
  br label %test
test:
  %chunk = phi ptr [ %latest, %entry ], [ %before, %drop ]
  %is_over = icmp eq ptr %chunk, null
  br i1 %is_over, label %done, label %drop
drop:
  %before = load ptr, ptr %chunk
  call void @free(ptr %chunk)
  br label %test
done:
  ret void
}

define internal noalias ptr @new_list(ptr %arena, i64 %capacity) noinline nounwind #0 {
  %is_sane = icmp ult i64 %capacity, 4294967296
  call void @require(ptr %arena, i1 %is_sane)
  %words = add i64 %capacity, 3
  %bytes = shl i64 %words, 3
  %list = call ptr @allocate(ptr %arena, i64 %bytes) alwaysinline
  %items = getelementptr %List, ptr %list, i64 1
  %counted = insertvalue %List zeroinitializer, i64 %capacity, 1
  %head = insertvalue %List %counted, ptr %items, 2
  store %List %head, ptr %list
  ret ptr %list
}

define internal void @grow(ptr %arena, ptr %list, i64 %more) noinline nounwind {
  %head = load %List, ptr %list
  %length = extractvalue %List %head, 0
  %old = extractvalue %List %head, 2
  %needed = add i64 %length, %more
  %doubled = shl i64 %needed, 1
  %capacity = add i64 %doubled, 4
  %bytes = shl i64 %capacity, 3
  %items = call ptr @allocate(ptr %arena, i64 %bytes)
  %used = shl i64 %length, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %items, ptr %old, i64 %used, i1 false)
  %counted = insertvalue %List %head, i64 %capacity, 1
  %moved = insertvalue %List %counted, ptr %items, 2
  store %List %moved, ptr %list
  ret void
}

; Returns the address of the new items, which are not set.
define internal ptr @lengthen(ptr %arena, ptr %list, i64 %more) noinline nounwind {
  %head = load %List, ptr %list
  %length = extractvalue %List %head, 0
  %capacity = extractvalue %List %head, 1
  %needed = add i64 %length, %more
  %fits = icmp ule i64 %needed, %capacity
  br i1 %fits, label %yes, label %no
no:
  call void @grow(ptr %arena, ptr %list, i64 %more)
  br label %yes
yes:
  store i64 %needed, ptr %list
  %grown = load %List, ptr %list
  %items = extractvalue %List %grown, 2
  %start = getelementptr i64, ptr %items, i64 %length
  ret ptr %start
}

define internal ptr @extend(ptr %arena, ptr %list, ptr %more) noinline nounwind {
  %head = load %List, ptr %more
  %count = extractvalue %List %head, 0
  %items = extractvalue %List %head, 2
  %is_empty = icmp eq i64 %count, 0
  br i1 %is_empty, label %done, label %copy
copy:
  %start = call ptr @lengthen(ptr %arena, ptr %list, i64 %count) alwaysinline
  %bytes = shl i64 %count, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %start, ptr %items, i64 %bytes, i1 false)
  br label %done
done:
  ret ptr null
}

; Each copy doubles what has been written.
define internal ptr @repeat(ptr %arena, ptr %list, i64 %times) noinline nounwind {
entry:
  %head = load %List, ptr %list
  %count = extractvalue %List %head, 0
  %first = extractvalue %List %head, 2
  %copies = call i64 @llvm.smax.i64(i64 %times, i64 0)
  %outcome = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %count, i64 %copies)
  %length = call i64 @exact(ptr %arena, { i64, i1 } %outcome)
  %made = call ptr @new_list(ptr %arena, i64 %length)
  %items = call ptr @lengthen(ptr %arena, ptr %made, i64 %length) alwaysinline
  br label %test
test:
  %filled = phi i64 [ 0, %entry ], [ %further, %copy ]
  %source = phi ptr [ %first, %entry ], [ %items, %copy ]
  %left = sub i64 %length, %filled
  %is_full = icmp eq i64 %left, 0
  br i1 %is_full, label %done, label %copy
copy:
  %ready = call i64 @llvm.smax.i64(i64 %filled, i64 %count)
  %now = call i64 @llvm.smin.i64(i64 %ready, i64 %left)
  %bytes = shl i64 %now, 3
  %end = getelementptr i64, ptr %items, i64 %filled
  call void @llvm.memcpy.p0.p0.i64(ptr %end, ptr %source, i64 %bytes, i1 false)
  %further = add i64 %filled, %now
  br label %test
done:
  ret ptr %made
}

; An index that may count from the end, as a position.
define internal i64 @position(ptr %arena, i64 %index, i64 %length) alwaysinline nounwind {
  %is_inside = icmp ult i64 %index, %length
  br i1 %is_inside, label %yes, label %no
yes:
  ret i64 %index
no:
  %wrapped = call i64 @from_the_end(ptr %arena, i64 %index, i64 %length)
  ret i64 %wrapped
}

define internal i64 @from_the_end(ptr %arena, i64 %index, i64 %length) cold noinline nounwind {
  %wrapped = add i64 %index, %length
  %is_inside = icmp ult i64 %wrapped, %length
  call void @require(ptr %arena, i1 %is_inside)
  ret i64 %wrapped
}

define internal i64 @exact(ptr %arena, { i64, i1 } %outcome) alwaysinline nounwind {
  %overflows = extractvalue { i64, i1 } %outcome, 1
  %fits = xor i1 %overflows, true
  call void @require(ptr %arena, i1 %fits)
  %value = extractvalue { i64, i1 } %outcome, 0
  ret i64 %value
}

define internal i64 @floor_divide(ptr %arena, i64 %a, i64 %b) alwaysinline nounwind {
  %a_is_usual = icmp sge i64 %a, 0
  %b_is_usual = icmp sgt i64 %b, 0
  %is_usual = and i1 %a_is_usual, %b_is_usual
  br i1 %is_usual, label %yes, label %no
yes:
  %quotient = udiv i64 %a, %b
  ret i64 %quotient
no:
  %floored = call i64 @floor_divide_signed(ptr %arena, i64 %a, i64 %b)
  ret i64 %floored
}

define internal i64 @floor_divide_signed(ptr %arena, i64 %a, i64 %b) cold noinline nounwind {
  %has_divisor = icmp ne i64 %b, 0
  %has_negation = icmp ne i64 %a, -9223372036854775808
  %is_defined = and i1 %has_divisor, %has_negation
  call void @require(ptr %arena, i1 %is_defined)
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %has_rest = icmp ne i64 %rest, 0
  %signs = xor i64 %a, %b
  %is_negative = icmp slt i64 %signs, 0
  %was_rounded_up = and i1 %has_rest, %is_negative
  %excess = zext i1 %was_rounded_up to i64
  %floored = sub i64 %truncated, %excess
  ret i64 %floored
}

define internal i64 @modulo(ptr %arena, i64 %a, i64 %b) alwaysinline nounwind {
  %quotient = call i64 @floor_divide(ptr %arena, i64 %a, i64 %b)
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  ret i64 %rest
}

define internal i64 @shift_right(ptr %arena, i64 %a, i64 %count) alwaysinline nounwind {
  %is_inside = icmp ult i64 %count, 64
  call void @require(ptr %arena, i1 %is_inside)
  %shifted = ashr i64 %a, %count
  ret i64 %shifted
}

define internal i64 @shift_left(ptr %arena, i64 %a, i64 %count) alwaysinline nounwind {
  %shifted = shl i64 %a, %count
  %back = call i64 @shift_right(ptr %arena, i64 %shifted, i64 %count)
  %lost_nothing = icmp eq i64 %back, %a
  call void @require(ptr %arena, i1 %lost_nothing)
  ret i64 %shifted
}
"""
