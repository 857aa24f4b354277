// Stands in for Z3's C API while a kernel is lowered. It knows no logic, only what has happened.
//
// Every history of calls on a context is a path in a tree that all workers share. While a context
// repeats a path, call for call and byte for byte, it gets the answers that Z3 gave then. At its
// first new call, a real context is made, the path is replayed into it, and Z3 answers from there
// on. So each answer is Z3's own, to this very history. Nothing is hashed, and no error remembered.
//
// Z3's objects are addresses, which differ between runs. The caller gets their numbers in order of
// creation instead. `api.py` describes each function's arguments and result.

#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

namespace {

// On the machines that we allow, this can stand for any function of integers and pointers.
using Word = uint64_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word);
using Cell = uint32_t;  // calls are written down in these

struct Api {
  char result;
  char arguments[8];
  Function real;
  Function* slot;  // through which the compiler calls it
};

struct Answer {
  Word result, out;
};

// Any changes of reference counts, then one call that has an answer. Never changed once it is in
// the tree, but for `next`.
struct Step {
  Step* next;
  Step* alternative;
  Answer answer;
  size_t length;
  Cell* calls() { return reinterpret_cast<Cell*>(this + 1); }
};

struct Tree {
  Word used;  // bytes after this header. `memo.py` reads the first two fields.
  Word is_contradicted;
  Step root;
};

struct Context {
  Step* last;                // null once the history is not to be remembered
  std::vector<Step*> owed;   // what Z3 has not been told
  std::vector<Cell> calls;   // those since `last`
  Word real = 0;
  std::vector<Word> objects{0};  // Z3's own, by number
};

// In the order of `api.py`, whose first functions these are.
enum { MK_CONTEXT, DEL_CONTEXT, GET_ERROR_CODE, MK_CONFIG, DEL_CONFIG, MOST_FUNCTIONS = 128 };
const Word OURS = 1;  // the lowest bit of a context, which no address of Z3's has

Api apis[MOST_FUNCTIONS];
Tree* tree;
size_t capacity;
Word contexts, real_contexts;

Word call(int function, Word argument) {
  return apis[function].real(argument, 0, 0, 0, 0, 0, 0, 0);
}

void write_call(std::vector<Cell>& calls, int function, const Word* argument) {
  calls.push_back(function);
  for (const char* kind = apis[function].arguments; *kind; kind++, argument++) {
    if (*kind == 'o' || *kind == 'u') {
      calls.push_back(*argument);
    } else if (*kind == 'b') {
      calls.push_back(uint8_t(*argument));
    } else if (*kind == 'l') {
      calls.push_back(*argument);
      calls.push_back(*argument >> 32);
    } else if (*kind == 's') {
      const char* text = reinterpret_cast<const char*>(*argument);
      size_t start = calls.size();
      calls.resize(start + strlen(text) / sizeof(Cell) + 1);
      strcpy(reinterpret_cast<char*>(&calls[start]), text);
    } else if (*kind == 'a') {
      const Word* objects = reinterpret_cast<const Word*>(*argument);
      for (Cell index = 0; index < Cell(argument[-1]); index++) calls.push_back(objects[index]);
    }
  }
}

Word number_of(Context& context, Word object) {
  if (!object) return 0;
  context.objects.push_back(object);
  return context.objects.size() - 1;
}

// Makes the call that `write_call` wrote at `cell`, and moves past it.
Answer make_call(Context& context, const Cell*& cell) {
  const Api& api = apis[*cell++];
  Word all[8] = {context.real}, *argument = all + 1;
  std::vector<Word> array;
  Answer answer{};
  for (const char* kind = api.arguments; *kind; kind++, argument++) {
    if (*kind == 'o') {
      *argument = context.objects[*cell++];
    } else if (*kind == 'u' || *kind == 'b') {
      *argument = *cell++;
    } else if (*kind == 'l') {
      *argument = cell[0] | Word(cell[1]) << 32;
      cell += 2;
    } else if (*kind == 's') {
      *argument = Word(cell);
      cell += strlen(reinterpret_cast<const char*>(cell)) / sizeof(Cell) + 1;
    } else if (*kind == 'a') {
      while (array.size() < argument[-1]) array.push_back(context.objects[*cell++]);
      *argument = Word(array.data());
    } else {
      *argument = Word(&answer.out);
    }
  }
  Word result = api.real(all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]);
  if (api.result == 'o') answer.result = number_of(context, result);
  if (api.result == 'u') answer.result = uint32_t(result);
  if (api.result == 'b') answer.result = uint8_t(result);
  if (api.result == 's') answer.result = result;
  if (strchr(api.arguments, 'O')) answer.out = number_of(context, answer.out);
  return answer;
}

Answer make_calls(Context& context, const Cell* cell, size_t length) {
  Answer answer{};
  for (const Cell* end = cell + length; cell < end;) answer = make_call(context, cell);
  return answer;
}

void replay(Context& context) {
  Word config = call(MK_CONFIG, 0);
  context.real = call(MK_CONTEXT, config);
  call(DEL_CONFIG, config);
  real_contexts++;
  for (Step* step : context.owed) {
    Answer again = make_calls(context, step->calls(), step->length);
    if (again.result != step->answer.result || again.out != step->answer.out) {
      // The earlier answer cannot be taken back. The daemon gives a killed job to a new worker.
      tree->is_contradicted = true;
      kill(0, SIGKILL);
    }
  }
}

Step* recall(Step* last, const std::vector<Cell>& calls) {
  Step* step = __atomic_load_n(&last->next, __ATOMIC_ACQUIRE);
  for (; step; step = step->alternative) {
    bool is_as_long = step->length == calls.size();
    if (is_as_long && !memcmp(step->calls(), calls.data(), calls.size() * sizeof(Cell))) break;
  }
  return step;
}

// A step joins the tree only when it is whole, so a worker may be killed at any moment.
Step* remember(Step* last, const std::vector<Cell>& calls, Answer answer) {
  size_t size = sizeof(Step) + (calls.size() + 1) / 2 * sizeof(Word);
  size_t start = sizeof(Tree) + __atomic_fetch_add(&tree->used, size, __ATOMIC_RELAXED);
  if (start + size > capacity) return nullptr;
  Step* step = reinterpret_cast<Step*>(reinterpret_cast<char*>(tree) + start);
  *step = Step{nullptr, nullptr, answer, calls.size()};
  memcpy(step->calls(), calls.data(), calls.size() * sizeof(Cell));
  while (!__atomic_compare_exchange_n(&last->next, &step->alternative, step, false,
                                      __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
  }
  return step;
}

Cell error_of(const Context& context) {
  return context.real ? call(GET_ERROR_CODE, context.real) : 0;
}

Answer answer_to(Context& context, const Api& api) {
  if (!context.real) {
    if (Step* step = recall(context.last, context.calls)) {
      context.owed.push_back(context.last = step);
      return step->answer;
    }
    replay(context);
  }
  Answer answer = make_calls(context, context.calls.data(), context.calls.size());
  bool is_lasting = context.last && api.result != 's' && !error_of(context);
  context.last = is_lasting ? remember(context.last, context.calls, answer) : nullptr;
  return answer;
}

void finish(Context* context) {
  if (context->real) {
    make_calls(*context, context->calls.data(), context->calls.size());
    call(DEL_CONTEXT, context->real);
  }
  delete context;
}

__attribute__((noinline)) Word stand_in(int function, const Word* all) {
  const Api& api = apis[function];
  if (function == MK_CONTEXT) {
    contexts++;
    return Word(new Context{&tree->root}) | OURS;
  }
  if (api.result == '-' || !(all[0] & OURS)) {
    return api.real(all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]);
  }
  Context* context = reinterpret_cast<Context*>(all[0] - OURS);
  if (function == GET_ERROR_CODE) return error_of(*context);
  if (function == DEL_CONTEXT) {
    finish(context);
    return 0;
  }
  write_call(context->calls, function, all + 1);
  if (api.result == 'r') return 0;
  Answer answer = answer_to(*context, api);
  context->calls.clear();
  const char* out = strpbrk(api.arguments, "OL");
  if (out && answer.result) *reinterpret_cast<Word*>(all[1 + (out - api.arguments)]) = answer.out;
  return answer.result;
}

template <int function>
Word entry(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h) {
  const Word all[] = {a, b, c, d, e, f, g, h};
  return stand_in(function, all);
}

template <int count>
void list_entries(Function* entries) {
  entries[count - 1] = entry<count - 1>;
  if constexpr (count > 1) list_entries<count - 1>(entries);
}

}  // namespace

extern "C" {

void describe(int function, char result, const char* arguments, Function real, Function* slot) {
  apis[function] = Api{result, {}, real, slot};
  strcpy(apis[function].arguments, arguments);
}

// Points the compiler's calls here, in this process alone: all of them, or else none.
bool switch_on(Tree* shared, size_t size) {
  Word page = getpagesize();
  for (const Api& api : apis) {
    void* start = reinterpret_cast<void*>(Word(api.slot) / page * page);
    if (api.slot && mprotect(start, page, PROT_READ | PROT_WRITE)) return false;
  }
  tree = shared;
  capacity = size;
  Function entries[MOST_FUNCTIONS];
  list_entries<MOST_FUNCTIONS>(entries);
  for (int function = 0; function < MOST_FUNCTIONS; function++) {
    if (apis[function].slot) *apis[function].slot = entries[function];
  }
  return true;
}

Word count_contexts(bool only_real) { return only_real ? real_contexts : contexts; }
}
