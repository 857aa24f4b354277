// Stands in for Z3's C API while a kernel is lowered.
//
// TVM asks whether a formula is unsatisfiable, and about 99 times in 100 it is not. So its terms
// are kept here, with no Z3 context, and a query is answered by the first of these that can:
//
// 1. A witness: values under which every assertion evaluates to true.
// 2. A new Z3 solver, on a small part of TVM's budget.
// 3. Z3 with the context's whole history replayed, because near its budget Z3's answer depends on
//    that history. If the history was not kept, a new solver gets the whole budget.
//
// So "unsatisfiable" only ever comes from Z3. The answers of 2 and 3 are remembered by all that
// decides them, and nothing else carries over from one lowering to the next. Python does that, and
// may run 3 in the background: see `solving.py`.

#include <deque>
#include <memory>
#include <utility>

#include "terms.h"
#include "query.h"
#include "real_z3.h"

namespace {

const int QUICK_TRIES = 100, LONG_TRIES = 1000, LAST_TRIES = 30000;
const Word SMALL_BUDGET_DIVISOR = 10;
const size_t LONGEST_HISTORY = 1 << 18;
const Word OURS = 1;  // the lowest bit of a handle, which no address of Z3's has

using Model = std::vector<std::pair<Object*, Int>>;

// What an object holds that is no term.
struct Symbol : Object {
  Object* variables[2];  // the integer and the boolean of this name
};
struct Settings : Object {
  Word resource_limit;
  bool has_resource_limit;
};
struct Solver : Object {
  std::vector<Object*> assertions;
  std::vector<size_t> scopes;
  Word resource_limit;
  Model model;  // of the last check without an assumption
};
struct TermVector : Object {
  std::vector<Object*> terms;
};

struct Context {
  std::deque<Object> objects;
  std::deque<Settings> settings;
  std::deque<Solver> solvers;
  std::deque<TermVector> vectors;
  std::unordered_map<std::string, Symbol> symbols;
  std::unordered_map<int, Object*> sorts;
  std::unique_ptr<History> history;
  uint32_t serials = 0;
  std::string text;  // the last that was returned
};

// `prover.py` reads these in this order.
struct Counts {
  Word witnessed, solved, replayed;
  Word unconfirmed;   // answers that stock's Z3 might not have found within its budget
  Word inconclusive;  // queries that stock's Z3 might have settled, and a new solver did not
} counts;

bool is_on;
// Returns the answer that is remembered for a key, or else that of `solve(closure)`.
int (*find_answer)(const char* key, size_t size, bool is_hard, int (*solve)(void*), void* closure);
// Stands for a context that was made before the prover was switched on, as TileLang 0.1.12's is.
Context& inherited_context = *new Context;

// Answers

// A hard query is one for the whole budget, of which TVM only asks whether it is unsatisfiable.
enum Difficulty : bool { EASY, HARD };

template <class Solve>
Answer remembered_or(std::string key, Difficulty difficulty, Solve solve) {
  auto call = [](void* closure) -> int { return (*static_cast<Solve*>(closure))(); };
  return Answer(find_answer(key.data(), key.size(), difficulty, call, &solve));
}

std::string key_of(const char* question, Word budget, const std::string& content) {
  return question + std::to_string(budget) + ":" + content;
}

// TVM's `CanProve`, to which satisfiable and unknown are alike.
Answer check_with_assumption(Context& context, const Call& check) {
  Solver& solver = *static_cast<Solver*>(check.operands[0]);
  Query query(solver.assertions, check.operands[1]);
  if (query.find_witness(QUICK_TRIES)) return counts.witnessed++, SAT;
  auto solve = [&](Word budget) {
    counts.solved++;
    return NewSolver(query, budget).check_with_assumption();
  };

  Word budget = solver.resource_limit;  // Zero is no limit.
  Word small_budget = (budget + SMALL_BUDGET_DIVISOR - 1) / SMALL_BUDGET_DIVISOR;
  std::string content = query.content();
  Answer answer = remembered_or(key_of("first ", small_budget, content), EASY, [&] {
    if (query.find_witness(LONG_TRIES)) return counts.witnessed++, SAT;
    Answer answer = solve(small_budget);
    if (answer == UNKNOWN && query.find_witness(LAST_TRIES)) return counts.witnessed++, SAT;
    return answer;
  });
  if (answer == UNKNOWN && context.history) {
    return remembered_or(key_of("history ", 0, context.history->content(check)), HARD, [&] {
      counts.replayed++;
      return context.history->replay(check);
    });
  }
  if (answer == UNKNOWN) {
    answer = remembered_or(key_of("whole ", budget, content), HARD, [&] { return solve(budget); });
  }
  counts.unconfirmed += answer != SAT;
  counts.inconclusive += answer == UNKNOWN;
  return answer;
}

// TVM's count of the values that a variable can take. It excludes each model's value, and asks again.
Answer check_for_model(Solver& solver) {
  Query query(solver.assertions, nullptr);
  query.start_from(solver.model);
  counts.unconfirmed++;
  Answer answer = SAT;
  if (query.find_witness(QUICK_TRIES)) {
    counts.witnessed++;
  } else {
    bool has_model = false;
    auto solve = [&] {
      has_model = true;
      if (query.find_witness(LONG_TRIES)) return counts.witnessed++, SAT;
      counts.solved++;
      return NewSolver(query, solver.resource_limit).check_for_model();
    };
    answer = remembered_or(key_of("model ", solver.resource_limit, query.content()), EASY, solve);
    if (answer == SAT && !has_model) answer = solve();
  }
  counts.inconclusive += answer == UNKNOWN;
  solver.model = answer == SAT ? query.model() : Model();
  return answer;
}

// Objects

template <class Kind>
Kind* initialize(Context& context, Kind& object, const Call& call) {
  static_cast<Call&>(object) = call;
  object.serial = ++context.serials;
  return &object;
}

template <class Kind>
Kind* make(Context& context, std::deque<Kind>& owner, const Call& call) {
  return initialize(context, owner.emplace_back(), call);
}

Object* make_term(Context& context, const Call& call, int sort, Int value = 0) {
  Object* term = make(context, context.objects, call);
  term->sort = sort;
  term->value = value;
  return term;
}

Object* make_sort(Context& context, int sort) {
  Object*& made = context.sorts[sort];
  return made ? made : made = make_term(context, Call{get_sort}, sort);
}

Object* make_constant(Context& context, int sort, Int value) {
  if (sort == BOOL_SORT) return make_term(context, Call{value ? mk_true : mk_false}, sort, value);
  if (sort != INT_SORT || value != int64_t(value)) give_up("a model has a value that is too large");
  return make_term(context, Call{mk_int64, {}, Word(value)}, sort, value);
}

// Returns the term that a call makes, after checking its sorts as Z3 would.
Object* term_of(Context& context, const Call& call) {
  auto [a, b, c] = call.operands;
  auto expect = [&](bool is_right) {
    if (!is_right) give_up(NAMES[call.function]);
  };
  auto operation = [&](int operand_sort, int sort) {
    expect(a && a->sort == operand_sort && (b ? b->sort == operand_sort : !call.number));
    return make_term(context, call, sort);
  };
  switch (call.function) {
    case mk_const: {
      expect(b->sort == INT_SORT || b->sort == BOOL_SORT);
      Object*& variable = static_cast<Symbol*>(a)->variables[b->sort == BOOL_SORT];
      return variable ? variable : variable = make_term(context, call, b->sort);
    }
    case mk_true: case mk_false:
      return make_term(context, call, BOOL_SORT, call.function == mk_true);
    case mk_int: case mk_int64: case mk_unsigned_int64: {
      expect(a->sort == INT_SORT);
      Int value = call.function == mk_unsigned_int64 ? Int(call.number) : int64_t(call.number);
      return make_term(context, call, INT_SORT, call.function == mk_int ? int32_t(value) : value);
    }
    case mk_not: case mk_and: case mk_or: case mk_xor: return operation(BOOL_SORT, BOOL_SORT);
    case mk_eq: case mk_distinct: return operation(a ? a->sort : 0, BOOL_SORT);
    case mk_le: case mk_lt: case mk_ge: case mk_gt: return operation(INT_SORT, BOOL_SORT);
    case mk_add: case mk_sub: case mk_mul: case mk_div: case mk_mod: case mk_unary_minus:
      return operation(INT_SORT, INT_SORT);
    case mk_ite:
      expect(a->sort == BOOL_SORT && b->sort == c->sort);
      return make_term(context, call, b->sort);
    case mk_int2bv:
      expect(a->sort == INT_SORT && 1 <= call.number && call.number <= 64);
      return make_term(context, call, call.number);
    case mk_bv2int:
      expect(a->sort > 0);
      return make_term(context, call, INT_SORT);
    default:
      expect(a->sort > 0);
      return operation(a->sort, a->sort);
  }
}

Object* value_in(Context& context, const Model& model, Object* term) {
  Walk walk;
  walk.add(term);
  for (Object* part : walk.terms) {
    if (is_variable(part)) part->value = 0;
  }
  for (auto& [variable, value] : model) variable->value = value;
  for (Object* part : walk.terms) {
    if (!is_leaf(part) && !evaluate(part)) give_up("a term has no value in a model");
  }
  return make_constant(context, term->sort, term->value);
}

// Calls

Word handle_of(const void* address) { return Word(address) | OURS; }
const char* name_of(const Object* symbol) { return reinterpret_cast<const char*>(symbol->number); }
bool counts_references(Function function) {
  return inc_ref <= function && function <= ast_vector_dec_ref;
}

// Returns the object that a call gives, or null if the call is not of that kind.
Object* object_for(Context& context, Call& call) {
  Object* first = call.operands[0];
  if (is_term(call.function)) return term_of(context, call);
  switch (call.function) {
    case mk_bool_sort: return make_sort(context, BOOL_SORT);
    case mk_int_sort: return make_sort(context, INT_SORT);
    case get_sort: return make_sort(context, first->sort);
    case mk_string_symbol: {
      auto [entry, is_new] = context.symbols.try_emplace(reinterpret_cast<char*>(call.number));
      call.number = Word(entry->first.c_str());  // The caller's text does not last.
      return is_new ? initialize(context, entry->second, call) : &entry->second;
    }
    case mk_params: return make(context, context.settings, call);
    case mk_solver: return make(context, context.solvers, call);
    case mk_ast_vector: return make(context, context.vectors, call);
    case solver_get_assertions: {
      TermVector* vector = make(context, context.vectors, call);
      vector->terms = static_cast<Solver*>(first)->assertions;
      return vector;
    }
    case ast_vector_get: return static_cast<TermVector*>(first)->terms.at(call.number);
    // A solver stands for its last model, and a variable for its declaration.
    case solver_get_model:
      context.history.reset();  // Z3's model would have been another, and so would what follows.
      return first;
    case model_get_const_decl: return static_cast<Solver*>(first)->model.at(call.number).first;
    case model_get_const_interp:
      return value_in(context, static_cast<Solver*>(first)->model, call.operands[1]);
    case get_decl_name: return first->operands[0];
    default: return nullptr;
  }
}

void set_parameter(Settings& settings, const std::string& name, Word value) {
  if (name == "rlimit") {
    settings.resource_limit = value;
    settings.has_resource_limit = true;
  } else if (name == "timeout" ? value != UINT32_MAX : name != "model" && name != "random_seed") {
    give_up("a solver has a time limit, or a parameter that the prover does not know");
  }
}

// Returns the result of any other call.
Word result_of(Context& context, const Call& call, const Word* arguments) {
  auto [first, second, third] = call.operands;
  auto solver = [&] { return static_cast<Solver*>(call.operands[0]); };
  auto vector = [&] { return static_cast<TermVector*>(call.operands[0]); };
  switch (call.function) {
    case get_sort_kind: return first->sort == BOOL_SORT ? 1 : first->sort == INT_SORT ? 2 : 4;
    case get_ast_kind: return is_constant(first) && first->sort == INT_SORT ? 0 : 1;
    case params_set_bool: case params_set_uint:
      set_parameter(*static_cast<Settings*>(first), name_of(second), call.number);
      return 0;
    case solver_set_params: {
      Settings* settings = static_cast<Settings*>(second);
      if (settings->has_resource_limit) solver()->resource_limit = settings->resource_limit;
      return 0;
    }
    case solver_assert:
      if (second->sort != BOOL_SORT) give_up(NAMES[solver_assert]);
      solver()->assertions.push_back(second);
      return 0;
    case solver_push: solver()->scopes.push_back(solver()->assertions.size()); return 0;
    case solver_pop:
      if (call.number > solver()->scopes.size()) give_up(NAMES[solver_pop]);
      for (Word i = 0; i < call.number; i++) {
        solver()->assertions.resize(solver()->scopes.back());
        solver()->scopes.pop_back();
      }
      return 0;
    case solver_check: return check_for_model(*solver());
    case solver_check_assumptions:
      if (call.number != 1 || second->sort != BOOL_SORT) give_up(NAMES[solver_check_assumptions]);
      return check_with_assumption(context, call);
    case ast_vector_push: vector()->terms.push_back(second); return 0;
    case ast_vector_resize: vector()->terms.resize(call.number); return 0;
    case ast_vector_size: return vector()->terms.size();
    case model_eval:
      *reinterpret_cast<Word*>(arguments[3]) = handle_of(value_in(context, solver()->model, second));
      return true;
    case get_numeral_int64:
      *reinterpret_cast<int64_t*>(arguments[1]) = first->value;
      return is_constant(first) && first->value == int64_t(first->value);
    case model_get_num_consts: return solver()->model.size();
    case get_symbol_string: return first->number;
    case ast_to_string:
      if (!is_constant(first)) give_up(NAMES[ast_to_string]);
      if (first->sort == BOOL_SORT) return Word(first->value ? "true" : "false");
      context.text = std::to_string(Word(magnitude(first->value)));
      if (first->value < 0) context.text = "(- " + context.text + ")";
      return Word(context.text.c_str());
    case is_seq_sort: case is_re_sort: case model_get_num_funcs: return 0;
    case set_error_handler: case set_ast_print_mode: return 0;
    default:
      if (!counts_references(call.function)) give_up("TVM calls a function that it does not know");
      return 0;
  }
}

template <Function function>
Call read_call(const Word* argument) {
  Call call{function};
  Object** operand = call.operands;
  auto add_operand = [&](Word handle) {
    if (!(handle & OURS)) give_up("TVM uses an object of the real Z3");
    *operand++ = reinterpret_cast<Object*>(handle - OURS);
  };
  for (const char* kind = ARGUMENTS[function]; *kind; kind++, argument++) {
    if (*kind == 'o') {
      add_operand(*argument);
    } else if (*kind == 'a') {
      call.number = uint32_t(*argument++);
      if (call.number > 2) give_up(NAMES[function]);
      for (Word i = 0; i < call.number; i++) add_operand(reinterpret_cast<Word*>(*argument)[i]);
    } else if (*kind != '-') {
      // Only as many bits of a register count as the argument's type has.
      bool is_boolean = function == params_set_bool || function == mk_bv2int;
      bool is_wide = *kind == 's' || function == mk_int64 || function == mk_unsigned_int64 ||
                     function == set_error_handler;
      call.number = is_wide ? *argument : is_boolean ? uint8_t(*argument) : uint32_t(*argument);
    }
  }
  return call;
}

Word answer(Context& context, Call call, const Word* arguments) {
  Object* object = object_for(context, call);
  Word result = object ? handle_of(object) : result_of(context, call, arguments);
  if (context.history) {
    context.history->add(call, object);
    if (context.history->size() > LONGEST_HISTORY) context.history.reset();
  }
  return result;
}

template <Function function>
Word entry(Word handle, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  if constexpr (function != unknown_function) {
    bool takes_context = function != mk_config && function != del_config;
    if (!is_on || !takes_context) return real_functions[function](handle, a, b, c, d, e, f, g);
  }
  if (function == get_error_code) return 0;
  if (function == mk_context_rc) {
    Context* context = new Context;
    context->history = std::make_unique<History>();
    return handle_of(context);
  }
  Context* context = handle & OURS ? reinterpret_cast<Context*>(handle - OURS) : &inherited_context;
  if (function == del_context) {
    if (context != &inherited_context) delete context;
    return 0;
  }
  // An object from before the prover was switched on may be released, though not used.
  if (counts_references(function) && !(context->history && a & OURS)) return 0;
  const Word arguments[] = {a, b, c, d};
  return answer(*context, read_call<function>(arguments), arguments);
}

template <size_t... functions>
Entry entry_for(size_t function, std::index_sequence<functions...>) {
  const Entry entries[] = {entry<Function(functions)>...};
  return entries[function];
}

}  // namespace

extern "C" {

// Returns the name of a function that the prover knows, or null after the last.
const char* function_name(int function) {
  return function < unknown_function ? NAMES[function] : nullptr;
}

// Takes Z3's function of that number, and returns the one that stands in for it. What it returns
// for the number after the last stands in for any other function, and gives up.
Entry stand_in_for(int function, Entry real) {
  if (function < unknown_function) real_functions[function] = real;
  return entry_for(function, std::make_index_sequence<unknown_function + 1>());
}

void switch_on(decltype(find_answer) callback) {
  find_answer = callback;
  is_on = true;
}

const Counts* answer_counts() { return &counts; }
}
