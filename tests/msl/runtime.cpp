// Runs a compiled kernel, one threadgroup at a time and one fiber for each thread, in a shuffled order.
// The compiler's sanitizer hooks report every access here. x86-64 only, and free of standard headers.

typedef unsigned long Address;
typedef unsigned short Short;

extern "C" int snprintf(char*, Address, const char*, ...);

// One access to a byte: the thread that made it, and the numbers of barriers that had been passed by then.
struct Touch {
  Short thread, barriers, simd_barriers;  // thread: 0 for none, else its number + 1, or one of the flags below
};
constexpr Short SOME_OF_SIMD_GROUP = 0x4000, SEVERAL = 0x8000, ATOMICALLY = 0xffff;
// The last write to a byte, and the reads since then.
struct Cell {
  Touch writer, reader;
  unsigned group;  // the writer's threadgroup + 1
};

// These two are mirrored in emulator.py.
struct Buffer {
  const char* name;
  Address begin, size;
  Cell* cells;      // for each byte of an output
  Short* readers;   // for each byte of an input: the last threadgroup that read it
  Address distinct; // bytes read, each counted once for each threadgroup
};
struct Launch {
  void (*entry)(Buffer*, const unsigned* attributes);
  Buffer* buffers;
  int count, most_groups;
  unsigned grid[3], group[3];
  Address shared_begin, shared_end, image_begin, image_end;
  char fault[256];
  Address operations, tensor_products;  // as far as the kernel's build reports them
};

namespace {

constexpr int MAX_THREADS = 1024, STACK = 64 * 1024, SHARED = 32 * 1024;
enum State { READY, AT_SIMD, AT_BARRIER, DONE };
enum Space { THREADGROUP, DEVICE };
enum Kind { READ, WRITE, UPDATE };

struct Fiber {
  void* stack_pointer;
  State state;
  int line, flags;
  unsigned attributes[14];  // see ATTRIBUTES in compiler.py
  Address operations;
};
struct SimdGroup {
  Short barriers[2];
  int turn;
  float slots[2][32][24];  // two sets, so that a lane may deposit again while others still read
};

alignas(16) char stacks[MAX_THREADS][STACK];
Fiber fibers[MAX_THREADS];
SimdGroup simd_groups[MAX_THREADS / 32];
Cell shared_cells[SHARED];
Launch* launch;
Short barriers[2];
void* scheduler;
int current, group_threads;
unsigned group_number, random_state;

extern "C" void switch_stacks(void** from, void* to);
asm(R"(.text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret)");

// Switches from the current thread back to the scheduler.
void pause(State state, int line = 0, int flags = 0) {
  Fiber& fiber = fibers[current];
  fiber.state = state, fiber.line = line, fiber.flags = flags;
  switch_stacks(&fiber.stack_pointer, scheduler);
}

// Records a fault. It returns false, so that a caller can pass on the failure.
bool report(const char* what, const char* where = "", long offset = 0) {
  snprintf(launch->fault, sizeof launch->fault, "%s %s[%ld] (thread %d of group %u)", what, where, offset, current,
           group_number);
  return false;
}

// Records a fault from inside a thread, and never returns to that thread.
void stop(const char* what, const char* where = "", long offset = 0) {
  report(what, where, offset);
  pause(DONE);
}

// Whether an earlier access is sure to come before the current thread's: it is its own, or a barrier lies between.
bool ordered(Touch earlier, Space space) {
  if (!earlier.thread || earlier.thread == current + 1 || earlier.barriers != barriers[space]) return true;
  if (earlier.thread >= SEVERAL) return false;
  int simd_group = ((earlier.thread & ~SOME_OF_SIMD_GROUP) - 1) / 32;
  return simd_group == current / 32 && earlier.simd_barriers != simd_groups[simd_group].barriers[space];
}

// Checks an access to writable memory for uninitialized reads and data races, and records it.
void check(Cell* cells, Address offset, Address size, Kind kind, Space space, const char* name) {
  Touch now{Short(current + 1), barriers[space], simd_groups[current / 32].barriers[space]};
  for (Cell* cell = cells + offset; cell < cells + offset + size; cell++) {
    if (kind != WRITE && !cell->writer.thread) stop("uninitialized read of", name, offset);
    if (cell->writer.thread && cell->group != group_number + 1) stop("race between threadgroups on", name, offset);
    bool commutes = kind == UPDATE && cell->writer.thread == ATOMICALLY;
    if (!(commutes || ordered(cell->writer, space)) || (kind != READ && !ordered(cell->reader, space)))
      stop("race on", name, offset);
    if (kind != READ) {
      *cell = {now, {}, group_number + 1};
      if (kind == UPDATE) cell->writer.thread = ATOMICALLY;
    } else if (ordered(cell->reader, space)) {
      cell->reader = now;
    } else {
      bool same =
          cell->reader.thread < SEVERAL && ((cell->reader.thread & ~SOME_OF_SIMD_GROUP) - 1) / 32 == current / 32;
      cell->reader = {same ? Short(now.thread | SOME_OF_SIMD_GROUP) : SEVERAL, now.barriers, now.simd_barriers};
    }
  }
}

// Finds the memory that an address belongs to, and checks the access.
void access_memory(Address at, Address size, Kind kind) {
  if (at >= launch->shared_begin && at + size <= launch->shared_end)
    return check(shared_cells, at - launch->shared_begin, size, kind, THREADGROUP, "threadgroup memory");
  Buffer* nearest = launch->buffers;
  for (Buffer* buffer = nearest; buffer < launch->buffers + launch->count; buffer++) {
    Address offset = at - buffer->begin;
    if (offset < buffer->size && offset + size <= buffer->size) {
      if (buffer->cells) return check(buffer->cells, offset, size, kind, DEVICE, buffer->name);
      if (kind != READ) stop("write to the input", buffer->name, offset);
      Short stamp = group_number % 65535 + 1;
      for (Short* reader = buffer->readers + offset; size--; reader++)
        buffer->distinct += *reader != stamp, *reader = stamp;
      return;
    }
    if (__builtin_labs(offset) < __builtin_labs(at - nearest->begin)) nearest = buffer;
  }
  bool literal = kind == READ && at >= launch->image_begin && at < launch->image_end &&
                 at - launch->shared_begin + 4096 > 2 * SHARED;
  if (!literal) stop("out of bounds near", nearest->name, at - nearest->begin);
}

inline void access(Address at, Address size, Kind kind) {
  if (at - Address(stacks[current]) >= STACK) access_memory(at, size, kind);
}

void start_fiber() {
  launch->entry(launch->buffers, fibers[current].attributes);
  pause(DONE);
}

// Visits each of `count` indices once, from a random start and in a random direction.
struct Shuffle {
  unsigned count, first, step;
  explicit Shuffle(unsigned count) : count(count) {
    random_state = random_state * 1664525 + 1013904223;
    first = (random_state >> 8) % count, step = random_state >> 30 & 1 ? 1 : count - 1;
  }
  unsigned operator[](unsigned i) const { return (first + Address(i) * step) % count; }
};

// Whether these threads are all waiting at the same line, or all done.
bool all_alike(int begin, int end) {
  for (int i = begin; i < end; i++)
    if (fibers[i].state != fibers[begin].state || fibers[i].line != fibers[begin].line) return false;
  return true;
}

// Lets these threads pass their barrier, and counts it for each address space that it orders.
void release(int begin, int end, Short* counts) {
  counts[THREADGROUP] += fibers[begin].flags & 1, counts[DEVICE] += fibers[begin].flags >> 1;
  for (int i = begin; i < end; i++) fibers[i].state = READY;
}

// Runs a SIMD-group until every lane is at a threadgroup barrier or done. Returns false after a fault.
bool run_simd_group(int index, int threads) {
  int begin = 32 * index, end = begin + 32 < threads ? begin + 32 : threads;
  for (;;) {
    Shuffle order(end - begin);
    bool waiting = false;
    for (int i = 0, lane = order[0]; i < end - begin; i++) {
      current = begin + lane;
      lane += order.step, lane -= lane >= end - begin ? end - begin : 0;
      if (fibers[current].state == READY) switch_stacks(&scheduler, fibers[current].stack_pointer);
      if (launch->fault[0]) return false;
      waiting |= fibers[current].state == AT_SIMD;
    }
    if (!waiting) return true;
    if (end - begin < 32 || !all_alike(begin, end)) return report("divergence: not all lanes reach a SIMD operation");
    simd_groups[index].turn ^= 1;
    release(begin, end, simd_groups[index].barriers);
  }
}

// The lanes of a SIMD-group run together, so each of them costs as much as the busiest.
void add_up_operations(int threads) {
  for (int begin = 0; begin < threads; begin += 32) {
    Address most = 0;
    for (int i = begin; i < begin + 32 && i < threads; i++)
      if (fibers[i].operations > most) most = fibers[i].operations;
    launch->operations += 32 * most;
  }
}

bool run_threadgroup(const unsigned* position) {
  unsigned size[3];
  for (int axis = 0; axis < 3; axis++) {
    unsigned left = launch->grid[axis] - position[axis] * launch->group[axis];
    size[axis] = left < launch->group[axis] ? left : launch->group[axis];
  }
  unsigned threads = size[0] * size[1] * size[2];
  group_threads = threads;
  for (unsigned t = 0; t < threads; t++) {
    void** top = reinterpret_cast<void**>(stacks[t] + STACK - t % 32 * 192);  // staggered, to spread over cache sets
    top[-2] = reinterpret_cast<void*>(start_fiber);
    fibers[t] = {top - 8, READY};
    unsigned local[3] = {t % size[0], t / size[0] % size[1], t / size[0] / size[1]}, *a = fibers[t].attributes;
    for (int axis = 0; axis < 3; axis++)
      a[axis] = position[axis] * launch->group[axis] + local[axis], a[3 + axis] = local[axis],
      a[6 + axis] = position[axis];
    a[9] = t, a[10] = t % 32, a[11] = t / 32;
  }
  __builtin_memset(shared_cells, 0, (launch->shared_end - launch->shared_begin) * sizeof(Cell));
  for (;;) {
    Shuffle order((threads + 31) / 32);
    for (unsigned i = 0; i < order.count; i++)
      if (!run_simd_group(order[i], threads)) return false;
    if (!all_alike(0, threads)) return report("divergence: not all threads reach a barrier");
    if (fibers[0].state == DONE) break;
    release(0, threads, barriers);
  }
  add_up_operations(threads);
  return true;
}

}  // namespace

extern "C" {

void emulator_run(Launch* given) {
  launch = given, random_state = 1;
  if (launch->shared_end - launch->shared_begin > SHARED) return (void)report("more than 32 KB of threadgroup memory");
  unsigned counts[3];
  for (int axis = 0; axis < 3; axis++)
    counts[axis] = (launch->grid[axis] + launch->group[axis] - 1) / launch->group[axis];
  Shuffle order(counts[0] * counts[1] * counts[2]);
  for (unsigned i = 0; i < order.count && i < unsigned(launch->most_groups); i++) {
    group_number = order[i];
    unsigned position[3] = {group_number % counts[0], group_number / counts[0] % counts[1],
                            group_number / counts[0] / counts[1]};
    if (!run_threadgroup(position)) return;
  }
  for (Buffer* b = launch->buffers; order.count <= unsigned(launch->most_groups) && b < launch->buffers + launch->count;
       b++)
    for (Address offset = 0; b->cells && offset < b->size; offset++)
      if (!b->cells[offset].writer.thread) return (void)report("unwritten output", b->name, offset);
}

const void* emulator_exchange(const void* value, int size, int line) {
  SimdGroup& group = simd_groups[current / 32];
  auto* slots = group.slots[group.turn];
  __builtin_memcpy(slots[current % 32], value, size);
  pause(AT_SIMD, line);
  return slots;
}
int emulator_lane() { return current % 32; }
int emulator_thread() { return current; }
int emulator_threads() { return group_threads; }
void emulator_count(int operations) { fibers[current].operations += operations; }
void emulator_count_tensor(int products) { launch->tensor_products += products; }
void emulator_fault(const char* what) { stop(what); }
void emulator_barrier(int flags, bool whole_threadgroup, int line) {
  pause(whole_threadgroup ? AT_BARRIER : AT_SIMD, line, flags);
}
void emulator_atomic(Address at, Kind kind) { access(at, 4, kind); }

#define HOOKS(SIZE)                                                      \
  void __asan_load##SIZE##_noabort(Address at) { access(at, SIZE, READ); } \
  void __asan_store##SIZE##_noabort(Address at) { access(at, SIZE, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(Address at, Address size) { access(at, size, READ); }
void __asan_storeN_noabort(Address at, Address size) { access(at, size, WRITE); }
void __asan_handle_no_return() {}
void* __asan_memcpy(void* to, const void* from, Address size) {
  access(Address(from), size, READ), access(Address(to), size, WRITE);
  return __builtin_memcpy(to, from, size);
}
void* __asan_memset(void* to, int byte, Address size) {
  access(Address(to), size, WRITE);
  return __builtin_memset(to, byte, size);
}
void __ubsan_handle_out_of_bounds(void*, long index) { stop("out of bounds in", "an array", index); }
void __ubsan_handle_type_mismatch_v1() { stop("misaligned access"); }
void __ubsan_handle_shift_out_of_bounds() { stop("shift out of range"); }
}
