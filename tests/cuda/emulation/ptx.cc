// The PTX instructions that kernels write as inline assembly, as the PTX manual describes them.
//
// What is asynchronous happens as late as it may. A copy spoils its destination at once, and fills
// it only when a thread waits. A wgmma writes its sums only then too, and its operands must not
// change meanwhile. So a missing wait or a missing stage gives a wrong answer or a fault.
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <stdlib.h>

#include <deque>
#include <map>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "emulation.h"
#include "launch.h"

extern char __start_block_memory[] __attribute__((weak));

namespace {

using std::string;
using std::vector;
using Group = vector<ptx::Operand>;  // one operand, or those between braces
const uint32_t DYNAMIC_START = 1024, STATIC_START = 1 << 24;

struct Copy { char *to; const char *from; int bytes, read; };
struct Box { uint32_t to; TensorMap map; int corner[5], bytes; };
struct Arrival {  // an mbarrier that one thread arrives at
  int phase = 0, expected = -1;
  vector<Box> boxes;
};
struct Product {
  vector<float *> sums;
  vector<float> left;  // this thread's two rows, if they came in registers
  uint64_t a, b;
  bool is_a_transposed, is_b_transposed, is_bfloat;
  vector<float> terms;  // what it will add
};

template <typename T> struct Queue {
  vector<T> open;
  std::deque<vector<T>> committed;
  void commit() { committed.push_back(std::move(open)), open.clear(); }
  template <typename F> void wait(size_t pending, F finish) {
    for (; committed.size() > pending; committed.pop_front())
      for (T &x : committed.front()) finish(x);
  }
};

struct Thread {
  Queue<Copy> copies;
  Queue<Product> products;
  bool has_fenced_shared = false, has_fenced_registers = false;
  uint32_t published[2][8];  // two, since a lane may be one meeting ahead of the rest
  int meetings = 0, copy_count = 0;
};

vector<Thread> threads;
std::map<std::tuple<int, int>, unsigned> banks_written;  // by a quarter of a warp, in its nth copy
std::map<uint32_t, Arrival> arrivals;
long conflicts;

Thread &own() { return threads[own_thread()]; }

void require_valid(const void *place, size_t bytes, size_t alignment) {
  if (uintptr_t(place) % alignment) fault("an address is not aligned");
  if (bytes && __asan_region_is_poisoned(const_cast<void *>(place), bytes)) fault("an address is out of bounds");
}

char *shared(uint32_t address, size_t bytes) {
  char *place = address >= STATIC_START ? __start_block_memory + (address - STATIC_START)
                                        : (char *)dynamic_shared + (int(address) - int(DYNAMIC_START));
  require_valid(place, bytes, bytes);
  return place;
}

// Gives each lane the words of all 32.
vector<const uint32_t *> exchange(const Group &a, const Group &b = {}) {
  uint32_t *words = own().published[own().meetings++ % 2];
  for (size_t n = 0; n < a.size(); ++n) words[n] = a[n].bits;
  for (size_t n = 0; n < b.size(); ++n) words[4 + n] = b[n].bits;
  auto all = (const uint32_t *const *)meet_warp(~0u, uintptr_t(words));
  return {all, all + 32};
}

float as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
void put(ptx::Operand to, float x) { memcpy(to.place, &x, 4); }

// Returns the nth element in a register.
float element(const string &type, uint32_t word, int n) {
  if (type == "tf32") return as_float(word & ~0x1FFFu);
  if (type == "s8") return int8_t(word >> 8 * n);
  if (type == "u8") return uint8_t(word >> 8 * n);
  uint16_t bits = word >> 16 * n;
  _Float16 half;
  memcpy(&half, &bits, 2);
  return type == "bf16" ? as_float(uint32_t(bits) << 16) : float(half);
}

// In A, registers 0 and 2 have row lane / 4, and 1 and 3 are 8 rows on. 2 and 3 have the later steps.
float left_element(const vector<const uint32_t *> &lanes, const string &type, int each, int row, int k) {
  return element(type, lanes[row % 8 * 4 + k / each % 4][row / 8 + k / (4 * each) * 2], k % each);
}

void mma(const vector<string> &words, const vector<Group> &x) {
  int depth = atoi(words[3].c_str() + words[3].find('k') + 1), each = depth * 2 / (4 * x[1].size());
  auto lanes = exchange(x[1], x[2]);
  for (int n = 0; n < 4; ++n) {
    int row = own_lane() / 4 + n / 2 * 8, column = own_lane() % 4 * 2 + n % 2;
    double sum = 0;
    for (int k = 0; k < depth; ++k)
      sum += double(left_element(lanes, words[7], each, row, k)) *
             element(words[8], lanes[column * 4 + k / each % 4][4 + k / (4 * each)], k % each);
    if (words[6] == "s32") *(uint32_t *)x[0][n].place += uint32_t(int32_t(sum));
    else *(float *)x[0][n].place += sum;
  }
}

void ldmatrix(bool is_transposed, const vector<Group> &x) {
  auto lanes = exchange(x[1]);
  for (size_t n = 0; n < x[0].size(); ++n) {
    auto row = [&](int r) { return (const uint16_t *)shared(lanes[8 * n + r][0], 16); };
    int major = own_lane() / 4, minor = own_lane() % 4 * 2;
    uint16_t pair[2];
    for (int e = 0; e < 2; ++e) pair[e] = is_transposed ? row(minor + e)[major] : row(major)[minor + e];
    memcpy(x[0][n].place, pair, 4);
    unsigned banks = 0;  // in groups of four
    for (int r = 0; r < 8; ++r) banks |= 1 << lanes[8 * n + r][0] / 16 % 8;
    if (!own_lane()) conflicts += 8 - __builtin_popcount(banks);
  }
}

void start_copy(const vector<Group> &x) {
  int bytes = x[2][0].bits, read = x[3][0].bits;
  Copy copy = {shared(x[0][0].bits, bytes), (const char *)x[1][0].bits, bytes, read};
  if (read) require_valid(copy.from, read, bytes);
  memset(copy.to, 0x7D, bytes);
  own().copies.open.push_back(copy);
  if (bytes < 16) return;
  unsigned &banks = banks_written[{own_thread() / 8, own().copy_count++}], bank = 1 << x[0][0].bits / 16 % 8;
  conflicts += bool(banks & bank);
  banks |= bank;
}

void finish_copy(const Copy &copy) {
  memset(copy.to, 0, copy.bytes);
  memcpy(copy.to, copy.from, copy.read);
  own().has_fenced_shared = false;
}

Arrival &arrival_at(uint32_t address) {
  if (!arrivals.count(address)) fault("an mbarrier is not initialized");
  return arrivals[address];
}

void start_box(const ptx::Operand *x) {
  Box box = {uint32_t(x[0].bits), *(const TensorMap *)x[1].bits};
  box.bytes = box.map.element_bytes;
  for (int n = 0; n < 5; ++n) box.corner[n] = x[2 + n].bits, box.bytes *= box.map.box[n];
  if (box.to % (8 * box.map.swizzle_bytes) || box.corner[0] * box.map.element_bytes % 16) fault("a box is not aligned");
  for (int at = 0; at < box.bytes; at += 16) memset(shared(box.to + at, 16), 0x7D, 16);
  arrival_at(x[7].bits).boxes.push_back(box);
}

void finish_box(const Box &box) {
  const TensorMap &map = box.map;
  for (uint32_t at = box.to; at < box.to + box.bytes; at += map.element_bytes) {
    long long offset = 0;
    bool is_inside = true;
    for (int n = 0, rest = (at - box.to) / map.element_bytes; n < 5; rest /= map.box[n++]) {
      int position = box.corner[n] + rest % map.box[n];
      is_inside &= position >= 0 && position < map.extents[n];
      offset += position * map.strides[n];
    }
    char *to = shared(at ^ (at >> 7) % (map.swizzle_bytes / 16) << 4, map.element_bytes);
    if (is_inside) require_valid(map.array + offset, map.element_bytes, map.element_bytes);
    is_inside ? memcpy(to, map.array + offset, map.element_bytes) : memset(to, 0, map.element_bytes);
  }
}

// Nothing else runs meanwhile, so a barrier must have come between the copies and this wait.
void await_phase(Arrival &arrival, int parity) {
  if (arrival.phase % 2 != parity) return;
  for (Box &box : arrival.boxes) finish_box(box), arrival.expected -= box.bytes;
  if (arrival.expected) fault("an mbarrier gets other bytes than it expects");
  arrival = {arrival.phase + 1};
}

// Reads element (line, k) of the matrix that a descriptor describes.
float described(uint64_t descriptor, bool is_transposed, bool is_bfloat, int line, int k) {
  auto field = [&](int at) { return uint32_t(descriptor >> at & 0x3FFF) << 4; };
  if (!(descriptor >> 62)) fault("only swizzled layouts are emulated");
  uint32_t width = 256 >> (descriptor >> 62), leading = field(16), stride = field(32);
  uint32_t at = field(0) + (is_transposed ? 2 * line / width * leading + 2 * line % width + k / 8 * stride + k % 8 * width
                                          : line / 8 * stride + line % 8 * width + 2 * k);
  at ^= (at >> 7) % (width / 16) << 4;
  return element(is_bfloat ? "bf16" : "f16", *(const uint16_t *)shared(at, 2), 0);
}

vector<float> terms_of(const Product &p) {
  vector<float> left = p.left, terms(p.sums.size());
  for (int n = 0; p.left.empty() && n < 32; ++n) {
    int row = own_thread() / 32 % 4 * 16 + own_lane() / 4 + n / 16 * 8;
    left.push_back(described(p.a, p.is_a_transposed, p.is_bfloat, row, n % 16));
  }
  for (size_t n = 0; n < terms.size() / 2; ++n)
    for (int k = 0; k < 16; ++k) {
      float b = described(p.b, p.is_b_transposed, p.is_bfloat, n / 2 * 8 + own_lane() % 4 * 2 + n % 2, k);
      for (int half = 0; half < 2; ++half) terms[n / 2 * 4 + half * 2 + n % 2] += left[half * 16 + k] * b;
    }
  return terms;
}

void start_product(const string &type, const vector<Group> &x) {
  if (!own().has_fenced_registers) fault("a wgmma has no wgmma.fence before it");
  if (!own().has_fenced_shared) fault("a wgmma has no proxy fence after the stores that it reads");
  bool is_in_registers = x[1].size() > 1;
  Product p = {{}, {}, x[1][0].bits, x[2][0].bits, bool(x[6][0].bits), bool(x.back()[0].bits), type == "bf16"};
  for (ptx::Operand sum : x[0]) p.sums.push_back((float *)sum.place);
  auto lanes = exchange(is_in_registers ? x[1] : Group());
  for (int n = 0; is_in_registers && n < 32; ++n)
    p.left.push_back(left_element(lanes, type, 2, own_lane() / 4 + n / 16 * 8, n % 16));
  p.terms = terms_of(p);
  own().products.open.push_back(p);
}

void finish_product(const Product &p) {
  if (memcmp(terms_of(p).data(), p.terms.data(), 4 * p.terms.size())) fault("a tile changed while a wgmma read it");
  for (size_t n = 0; n < p.sums.size(); ++n) *p.sums[n] += p.terms[n];
  own().has_fenced_registers = false;
}

struct Parsed {
  string opcode;
  vector<string> words;          // of the opcode
  vector<vector<string>> parts;  // of each operand
};

Parsed parse(const string &text) {
  Parsed parsed = {text.substr(0, text.find_first_of(" ;"))};
  std::istringstream opcode(parsed.opcode), rest(text.substr(parsed.opcode.size()));
  for (string word; getline(opcode, word, '.');) parsed.words.push_back(word);
  bool is_open = false;
  for (string part; rest >> part && part != ";";) {
    if (!is_open) parsed.parts.emplace_back();
    parsed.parts.back().push_back(part.substr(part.find_first_not_of("{[")));
    is_open = (is_open || part[0] == '{') && part.find('}') == string::npos;
  }
  return parsed;
}

}  // namespace

unsigned long long __cvta_generic_to_shared(const void *place) {
  size_t offset = (const unsigned char *)place - dynamic_shared;
  return offset < 256 << 10 ? DYNAMIC_START + offset : STATIC_START + ((const char *)place - __start_block_memory);
}

void ptx::run(const char *text, std::initializer_list<Operand> operands) {
  static std::map<const char *, Parsed> known;
  if (!*text) return;
  const Operand *given = operands.begin();
  if (strstr(text, "mbarrier.try_wait.parity")) return await_phase(arrival_at(given[1].bits), given[2].bits), void(*(unsigned *)given[0].place = 1);
  if (strstr(text, "cp.async.bulk.tensor.5d")) return start_box(given);
  if (!known.count(text)) known[text] = parse(text);
  const auto &[opcode, words, parts] = known[text];
  vector<Group> x;
  for (auto &group : parts) {
    x.emplace_back();
    for (auto &part : group)
      x.back().push_back(part[0] == '%' ? operands.begin()[atoi(&part[1])] : in(atoi(&part[0])));
  }
  auto is = [&](const char *start) { return known[text].opcode.rfind(start, 0) == 0; };
  auto number = [&](int n) { return as_float(x[n][0].bits); };
  if (is("mma.sync.aligned.m16n8")) mma(words, x);
  else if (is("ldmatrix.sync.aligned.m8n8")) ldmatrix(words[5] == "trans", x);
  else if (is("cp.async.cg.shared.global") || is("cp.async.ca.shared.global")) start_copy(x);
  else if (is("cp.async.commit_group")) own().copies.commit();
  else if (is("cp.async.wait_group")) own().copies.wait(x[0][0].bits, finish_copy);
  else if (is("mbarrier.init")) shared(x[0][0].bits, 8), arrivals[x[0][0].bits] = {};
  else if (is("mbarrier.arrive.expect_tx")) arrival_at(x[1][0].bits).expected += 1 + x[2][0].bits;
  else if (is("fence.proxy.async")) own().has_fenced_shared = true;
  else if (is("wgmma.fence")) own().has_fenced_registers = true;
  else if (is("wgmma.mma_async.sync.aligned.m64")) start_product(words[6], x);
  else if (is("wgmma.commit_group")) own().products.commit();
  else if (is("wgmma.wait_group")) own().products.wait(x[0][0].bits, finish_product);
  else if (is("mov.b64")) *(uint64_t *)x[0][0].place = x[1][0].bits | x[1][1].bits << 32;
  else if (is("ex2.approx.ftz.f32")) put(x[0][0], number(1) < -126 ? 0 : exp2f(number(1)));
  else if (is("max.NaN.f32")) put(x[0][0], isnan(number(1)) || isnan(number(2)) ? NAN : fmaxf(number(1), number(2)));
  else if (is("min.NaN.f32")) put(x[0][0], isnan(number(1)) || isnan(number(2)) ? NAN : fminf(number(1), number(2)));
  else if (is("cvt.rna.tf32.f32")) put(x[0][0], isfinite(number(1)) ? as_float((x[1][0].bits + 0x1000) & ~0x1FFFu) : number(1));
  else fault(text);
}

void ptx::begin_block(int count) {
  threads.assign(count, Thread());
  banks_written.clear();
  arrivals.clear();
}

void ptx::end_block() {
  for (auto &[address, arrival] : arrivals)
    if (arrival.boxes.size()) fault("nothing waits for a box");
  for (Thread &x : threads) {
    x.products.commit();
    x.products.wait(0, [](const Product &) { fault("nothing waits for a wgmma"); });
  }
}

long ptx::bank_conflicts() { return conflicts; }
