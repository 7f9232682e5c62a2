// AMD's intrinsics, on the simulated GPU of machine.cpp. Each is given its arguments in slots, and
// leaves its result in the first. `size` is that of the result, or of the first argument if none.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace {

union Slot { u8 bytes[64]; u8 *pointer; u32 word; s32 integer; u64 wide; float single; double real; };
u64 buffer_size;

u32 lane() { return self->tid % warp_size; }
bool is_active(u32 source) { return active_lanes >> source & 1; }
u64 from_lane(u64 value, u32 source) { return exchange(value)[source % warp_size]; }
double real_of(Slot &slot, u32 size) { return size == 8 ? slot.real : size == 4 ? slot.single : widen(u16(slot.word), F16); }

void answer(Slot *slots, u32 size, double value) {
  if (size == 8) slots->real = value;
  else if (size == 4) slots->single = value;
  else slots->word = narrow(value, F16, NEAREST, 0);
}

// Null past the buffer's end, where a load gives 0 and a store is dropped. That is how lanes are masked.
u8 *in_buffer(Slot *where, u32 size, int is_store) {
  u32 offset = where[1].word, site = where[3].word;
  self->visits[site]++;
  if (u64(offset) + size > buffer_size) return nullptr;
  return global_bytes(where[0].wide + offset + where[2].word, size, size & -size, site, is_store);
}

template <class Update> void update_buffer(Slot *slots, u32 size, Update update) {
  Slot old = {}, given = slots[0];
  if (u8 *place = in_buffer(slots + 1, size, 1)) {
    memcpy(&old, place, size), update(given, old);
    memcpy(place, &given, size);
  }
  slots[0] = old;
}

s64 signed_of(Slot &slot, u32 size) { return size == 8 ? s64(slot.wide) : slot.integer; }
u64 unsigned_of(Slot &slot, u32 size) { return size == 8 ? slot.wide : slot.word; }

}  // namespace

#define INTRINSIC(name) void amd_##name(Slot *slots, u32 size)
#define ATOMIC(name, statement) \
  INTRINSIC(raw_ptr_buffer_atomic_##name) { update_buffer(slots, size, [=](Slot &a, Slot &b) { statement; }); }

extern "C" {

void count_steps(u32 steps, u32 divides) { instructions += steps, divisions += divides; }

void trap() { fault("trap"); }

u8 *checked_global(u64 address, u32 size, u32 alignment, u32 site, int is_store) {
  self->visits[site]++;
  return global_bytes(address, size, alignment, site, is_store);
}

u8 *checked_shared(u8 *place, u32 size) {
  return shared_at(place - shared_bytes + size - 1, 1), shared_at(place - shared_bytes, 1);
}

// Compilers call these for bfloat16, whose result travels in the low half of a float register.
float __truncdfbf2(double value) { return Slot{.word = narrow(value, BF16, NEAREST, 0)}.single; }
float __truncsfbf2(float value) { return __truncdfbf2(value); }

INTRINSIC(workitem_id_x) { slots->word = self->tid; }
INTRINSIC(first_workitem_id) { slots->word = self->tid - lane(); }
INTRINSIC(wave_id) { slots->word = self->tid / warp_size; }
INTRINSIC(workgroup_id_x) { slots->word = block_id[0]; }
INTRINSIC(workgroup_id_y) { slots->word = block_id[1]; }
INTRINSIC(workgroup_id_z) { slots->word = block_id[2]; }
INTRINSIC(implicitarg_ptr) {
  static u32 arguments[64];  // the buffer for calls to the host is null
  slots->pointer = (u8 *)memcpy(arguments, grid_size, sizeof grid_size);
}
INTRINSIC(mbcnt_lo) { slots->word = slots[1].word + __builtin_popcount(slots->word & ((1ull << std::min(lane(), 32u)) - 1)); }
INTRINSIC(mbcnt_hi) { slots->word = slots[1].word + __builtin_popcount(slots->word & (((1ull << lane()) - 1) >> 32)); }
INTRINSIC(s_waitcnt) {}
INTRINSIC(s_sleep) {}
INTRINSIC(s_sendmsg) {}
INTRINSIC(sched_barrier) {}

INTRINSIC(make_buffer_rsrc) {
  if (buffer_size && buffer_size != slots[2].word) fault("buffers of several sizes");
  buffer_size = slots[2].word;
}
INTRINSIC(raw_ptr_buffer_load) {
  u8 *place = in_buffer(slots, size, 0);
  place ? memcpy(slots, place, size) : memset(slots, 0, size);
}
INTRINSIC(raw_ptr_buffer_store) {
  if (u8 *place = in_buffer(slots + 1, size, 1)) memcpy(place, slots, size);
}
ATOMIC(add, a.wide += b.wide)
ATOMIC(fadd, answer(&a, size, real_of(a, size) + real_of(b, size)))
ATOMIC(and, a.wide &= b.wide)
ATOMIC(or, a.wide |= b.wide)
ATOMIC(xor, a.wide ^= b.wide)
ATOMIC(swap, )
ATOMIC(smax, a.wide = std::max(signed_of(a, size), signed_of(b, size)))
ATOMIC(smin, a.wide = std::min(signed_of(a, size), signed_of(b, size)))
ATOMIC(umax, a.wide = std::max(unsigned_of(a, size), unsigned_of(b, size)))
ATOMIC(umin, a.wide = std::min(unsigned_of(a, size), unsigned_of(b, size)))

// Those from here to the arithmetic make lanes wait for one another. See `_WAITING` in amd.py.

INTRINSIC(s_barrier) { sync_block(); }
INTRINSIC(wave_barrier) { sync_warp(); }
INTRINSIC(readlane) { slots->wide = from_lane(slots->wide, slots[1].word); }
INTRINSIC(ds_bpermute) { slots->word = from_lane(slots[1].word, slots->word / 4); }

INTRINSIC(readfirstlane) {
  const u64 *values = exchange(slots->wide);
  slots->wide = values[__builtin_ctzll(active_lanes)];
}

// Each lane sends its value to another. Of several for one lane, the highest sender's arrives.
INTRINSIC(ds_permute) {
  u64 receiver = slots->word / 4 % warp_size;
  const u64 *sent = exchange(receiver << 32 | slots[1].word);
  slots->word = 0;
  for (u32 n = 0; n < warp_size; n++)
    if (is_active(n) && sent[n] >> 32 == lane()) slots->word = sent[n];
}

INTRINSIC(ballot) {
  const u64 *votes = exchange(slots->bytes[0] & 1);
  slots->wide = 0;
  for (u32 n = 0; n < warp_size; n++) slots->wide |= votes[n] << n;
}

INTRINSIC(ds_swizzle) {
  u32 pattern = slots[1].word, own = lane();
  u32 in_quad = (own & ~3) | (pattern >> own % 4 * 2 & 3);
  u32 by_masks = (own & 32) | (((own & pattern) | pattern >> 5) ^ pattern >> 10) % 32;
  slots->word = from_lane(slots->word, pattern & 0x8000 ? in_quad : by_masks);
}

INTRINSIC(permlanex16) {
  u64 choices = u64(slots[3].word) << 32 | slots[2].word;
  slots->wide = from_lane(slots[1].wide, ((lane() ^ 16) & ~15) | (choices >> lane() % 16 * 4 & 15));
}

// Moves within and between rows of 16 lanes.
INTRINSIC(update_dpp) {
  int control = slots[2].word, amount = control & 15, own = lane(), place = own % 16, row = own - place, source;
  if (control < 0x100) source = (own & ~3) | (control >> own % 4 * 2 & 3);
  else if (control < 0x110) source = place + amount < 16 ? own + amount : -1;
  else if (control < 0x120) source = place >= amount ? own - amount : -1;
  else if (control < 0x130) source = row + ((place - amount) & 15);
  else if (control == 0x130) source = own + 1 < warp_size ? own + 1 : -1;
  else if (control == 0x140) source = own ^ 15;
  else if (control == 0x141) source = own ^ 7;
  else if (control == 0x142) source = row - 1;
  else if (control == 0x143) source = own >= 32 ? 31 : -1;
  else if (control >> 4 == 0x15) source = row + amount;
  else if (control >> 4 == 0x16) source = own ^ amount;
  else return fault("an unknown control of llvm.amdgcn.update.dpp");
  u64 moved = from_lane(slots[1].wide, source);
  if (source >= 0 && !is_active(source)) source = -1;
  bool is_enabled = slots[3].word >> own / 16 & slots[4].word >> place / 4 & 1;
  if (is_enabled && (source >= 0 || slots[5].bytes[0] & 1)) slots->wide = source >= 0 ? moved : 0;
}

// Arithmetic. The approximate instructions are computed exactly, but have no float32 subnormals.

#define APPROXIMATE(name, formula)                                                \
  INTRINSIC(name) {                                                               \
    double x = size == 4 ? flush(slots->single) : real_of(*slots, size);          \
    answer(slots, size, size == 4 ? flush(formula) : (formula));                  \
  }
APPROXIMATE(rcp, 1 / x)
APPROXIMATE(rsq, 1 / sqrt(x))
APPROXIMATE(sqrt, sqrt(x))
APPROXIMATE(exp2, exp2(x))
APPROXIMATE(log, log2(x))

INTRINSIC(fmed3) {
  double a = real_of(slots[0], size), b = real_of(slots[1], size), c = real_of(slots[2], size);
  bool has_nan = a != a || b != b || c != c;
  answer(slots, size, has_nan ? fmin(fmin(a, b), c) : fmax(fmin(a, b), fmin(fmax(a, b), c)));
}

INTRINSIC(perm) {
  u64 bytes = u64(slots[0].word) << 32 | slots[1].word;
  for (int n = 0; n < 4; n++) {
    u8 choice = slots[2].bytes[n];
    bool is_set = choice < 12 ? bytes >> (choice - 8) % 4 * 16 >> 15 & 1 : choice > 12;
    slots->bytes[n] = choice < 8 ? bytes >> choice * 8 : is_set ? 0xff : 0;
  }
}

// 53 bits of 2 / pi, from where the argument's exponent makes them matter.
INTRINSIC(trig_preop) {
  int exponent = slots->wide >> 52 & 0x7ff, first = slots[1].word % 32 * 53 + std::max(exponent - 1077, 0);
  double bits = 0;
  for (int n = first; n < first + 53; n++) bits = 2 * bits + (n < sizeof TWO_OVER_PI && TWO_OVER_PI[n] == '1');
  slots->real = ldexp(bits, -53 - first + (exponent >= 1968 ? 128 : 0));
}

}  // extern "C"
