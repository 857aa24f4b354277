// Remembers the results of functions that depend on nothing but a layout, such as its inverse.
//
// Layout inference tries every operation as a starting point, and so asks for the same results
// again and again. Two layouts are the same here if TVM finds them structurally equal. An exception
// passes through, and is not remembered. The results last as long as the process.

#include <stdint.h>

#include <unordered_map>

namespace {

// These two are tvm-ffi's TVMFFIObject and TVMFFIAny.
struct Object {
  uint64_t reference_counts;
  int32_t type_index;
};
struct Any {
  int32_t type_index, padding;
  Object* object;
};

struct Layout {
  void* virtual_functions;
  Object header;
};

// A reference to an object, which the caller makes room for. An inverse comes with a level.
struct Result {
  Object* object;
  int level;
};

using Method = Result* (*)(Result*, Layout*, bool);

struct Entry {
  Any layout;
  bool flag;
  Result result;
};

const int MOST_METHODS = 5;

struct {
  Method real;
  bool takes_flag, returns_level;
  std::unordered_multimap<uint64_t, Entry> known;
} methods[MOST_METHODS];

uint64_t (*structural_hash)(const Any&, bool map_free_vars, bool skip_tensor_content);
bool (*structural_equal)(const Any&, const Any&, bool map_free_vars, bool skip_tensor_content);

Object* shared(Object* object) {
  __atomic_fetch_add(&object->reference_counts, 1, __ATOMIC_RELAXED);
  return object;
}

Result* call(int number, Result* result, Layout* self, bool flag) {
  auto& [real, takes_flag, returns_level, known] = methods[number];
  if (!structural_hash) return real(result, self, flag);
  flag = takes_flag && flag;
  Any layout{self->header.type_index, 0, &self->header};
  uint64_t hash = structural_hash(layout, false, false);
  for (auto [found, end] = known.equal_range(hash); found != end; ++found) {
    Entry& entry = found->second;
    if (entry.flag != flag || !structural_equal(entry.layout, layout, false, false)) continue;
    result->object = shared(entry.result.object);
    if (returns_level) result->level = entry.result.level;
    return result;
  }
  real(result, self, flag);
  shared(layout.object);
  Result kept{shared(result->object), returns_level ? result->level : 0};
  known.emplace(hash, Entry{layout, flag, kept});
  return result;
}

template <int number>
Result* entry(Result* result, Layout* self, uint8_t flag) {
  return call(number, result, self, flag);
}

}  // namespace

extern "C" {

// Takes a method of a layout, and returns the one that stands in for it.
void* stand_in_for_method(int number, Method real, bool takes_flag, bool returns_level) {
  decltype(&entry<0>) entries[MOST_METHODS] = {entry<0>, entry<1>, entry<2>, entry<3>, entry<4>};
  methods[number].real = real;
  methods[number].takes_flag = takes_flag;
  methods[number].returns_level = returns_level;
  return reinterpret_cast<void*>(entries[number]);
}

void remember_layouts(decltype(structural_hash) hash, decltype(structural_equal) equal) {
  structural_hash = hash;
  structural_equal = equal;
}
}
