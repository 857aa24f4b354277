// Asks the real Z3: either a new solver, or one that has been told a context's whole history.

#include <stdio.h>
#include <string.h>
#include <unistd.h>

// On the machines that the prover runs on, this can stand for any function of Z3's C API.
using Entry = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word);
inline Entry real_functions[unknown_function];

enum Answer : int { UNSAT = -1, UNKNOWN = 0, SAT = 1 };  // as in Z3_lbool

// Ends the process, after which the job is done again with plain Z3.
[[noreturn]] inline void give_up(const char* reason) {
  fprintf(stderr, "the prover gives up: %s\n", reason);
  _exit(70);
}

inline Word z3(Function function, Word a = 0, Word b = 0, Word c = 0, Word d = 0, Word e = 0) {
  return real_functions[function](a, b, c, d, e, 0, 0, 0);
}

inline Word new_real_context(Function constructor) {
  Word config = z3(mk_config);
  Word context = z3(constructor, config);
  z3(del_config, config);
  z3(set_error_handler, context, 0);
  return context;
}

// Makes a call in a real context, where `real_of` gives the counterpart of each operand.
template <class RealOf>
Word call_real(Word context, const Call& call, RealOf real_of) {
  Word arguments[4] = {}, array[2], *argument = arguments;
  Object* const* operand = call.operands;
  for (const char* kind = ARGUMENTS[call.function]; *kind; kind++) {
    if (*kind == 'o') {
      *argument++ = real_of(*operand++);
    } else if (*kind == 'a') {
      for (Word i = 0; i < call.number; i++) array[i] = real_of(*operand++);
      *argument++ = call.number;
      *argument++ = Word(array);
    } else {
      *argument++ = call.number;
    }
  }
  Word result = z3(call.function, context, arguments[0], arguments[1], arguments[2], arguments[3]);
  if (int(z3(get_error_code, context))) give_up(NAMES[call.function]);
  return result;
}

// An answer that is due to a lack of memory is the machine's, and must not be used or remembered.
inline Answer checked_answer(Word context, Word solver, Word result) {
  if (int(z3(get_error_code, context))) give_up("Z3 has failed");
  if (int(result) == UNKNOWN) {
    auto reason = reinterpret_cast<const char*>(z3(solver_get_reason_unknown, context, solver));
    if (strstr(reason, "mem") || strstr(reason, "alloc")) give_up(reason);
  }
  return Answer(int(result));
}

// A context and a solver for one query. What it answers depends on the query's content alone.
class NewSolver {
 public:
  NewSolver(const Query& query, Word resource_limit) : query_(query) {
    z3(solver_inc_ref, context_, solver_);
    Word settings = z3(mk_params, context_);
    z3(params_inc_ref, context_, settings);
    z3(params_set_uint, context_, settings, symbol("random_seed"), 42);
    z3(params_set_uint, context_, settings, symbol("rlimit"), resource_limit);
    z3(solver_set_params, context_, solver_, settings);
    z3(params_dec_ref, context_, settings);
    z3(solver_push, context_, solver_);  // This selects the incremental solver, which TVM uses.
    for (Object* term : query.terms) real_terms_.push_back(translate(term));
    for (size_t i = 0; i < query.variables.size(); i++) {
      if (query.variables[i]->sort != INT_SORT) continue;
      Word variable = real_terms_[query.variables[i]->place];
      auto [low, high] = query.ranges[i];
      if (low > -LARGEST) add(z3(mk_le, context_, numeral(low), variable));
      if (high < LARGEST) add(z3(mk_le, context_, variable, numeral(high)));
    }
  }

  ~NewSolver() {
    z3(solver_dec_ref, context_, solver_);
    z3(del_context, context_);
  }

  Answer check_with_assumption() {
    for (size_t i = 0; i + 1 < query_.facts.size(); i++) add(real_terms_[query_.facts[i]->place]);
    Word assumption = real_terms_[query_.facts.back()->place];
    Word result = z3(solver_check_assumptions, context_, solver_, 1, Word(&assumption));
    return checked_answer(context_, solver_, result);
  }

  // If the query is satisfiable, its variables get the values of Z3's model.
  Answer check_for_model() {
    for (Object* fact : query_.facts) add(real_terms_[fact->place]);
    Answer answer = checked_answer(context_, solver_, z3(solver_check, context_, solver_));
    if (answer != SAT) return answer;
    Word model = z3(solver_get_model, context_, solver_);
    z3(model_inc_ref, context_, model);
    for (Object* variable : query_.variables) {
      Word term = real_terms_[variable->place], value = 0;
      if (variable->sort == BOOL_SORT) term = z3(mk_ite, context_, term, numeral(1), numeral(0));
      int64_t number = 0;
      bool has_value = uint8_t(z3(model_eval, context_, model, term, true, Word(&value)));
      if (!has_value || !uint8_t(z3(get_numeral_int64, context_, value, Word(&number)))) {
        give_up("a model has a value that is too large");
      }
      variable->value = number;
    }
    z3(model_dec_ref, context_, model);
    return SAT;
  }

 private:
  const Query& query_;
  Word context_ = new_real_context(mk_context);
  Word solver_ = z3(mk_solver, context_);
  std::vector<Word> real_terms_;

  void add(Word fact) { z3(solver_assert, context_, solver_, fact); }
  Word symbol(const char* name) { return z3(mk_string_symbol, context_, Word(name)); }

  Word numeral(Int value) {
    if (value < INT64_MIN || value > UINT64_MAX) give_up("a bound is too large");
    Function constructor = value < 0 ? mk_int64 : mk_unsigned_int64;
    return z3(constructor, context_, Word(value), z3(mk_int_sort, context_));
  }

  Word translate(Object* term) {
    bool is_boolean = term->sort == BOOL_SORT;
    if (is_variable(term)) {
      Word sort = z3(is_boolean ? mk_bool_sort : mk_int_sort, context_);
      return z3(mk_const, context_, z3(mk_int_symbol, context_, term->place), sort);
    }
    if (is_constant(term) && !is_boolean) return numeral(term->value);
    return call_real(context_, *term, [&](Object* operand) { return real_terms_[operand->place]; });
  }
};

// Every call that a context has had. Z3 answers a replay exactly as it would have answered them.
class History {
 public:
  ~History() {
    if (real_context_) z3(del_context, real_context_);
  }

  size_t size() const { return steps_.size(); }
  void add(const Call& call, Object* result) { steps_.push_back({call, result}); }

  // Returns a text that is the same only for the same calls, followed by this one.
  std::string content(const Call& last) const {
    std::string text;
    for (const Step& step : steps_) describe(text, step.call);
    describe(text, last);
    return text;
  }

  // Makes the calls that Z3 has not had yet, and then the check, which is the next to be added.
  Answer replay(const Call& check) {
    if (!real_context_) real_context_ = new_real_context(mk_context_rc);
    auto real_of = [](Object* operand) { return operand->real; };
    for (; replayed_ < steps_.size(); replayed_++) {
      auto& [call, result] = steps_[replayed_];
      Word made = call_real(real_context_, call, real_of);
      if (result) result->real = made;
    }
    replayed_++;
    Word result = call_real(real_context_, check, real_of);
    return checked_answer(real_context_, check.operands[0]->real, result);
  }

 private:
  struct Step {
    Call call;
    Object* result;
  };
  std::vector<Step> steps_;
  size_t replayed_ = 0;
  Word real_context_ = 0;

  static void describe(std::string& text, const Call& call) {
    append_bytes(text, call.function);
    for (Object* operand : call.operands) {
      if (operand) append_bytes(text, operand->serial);
    }
    if (call.function != mk_string_symbol) return append_bytes(text, call.number);
    const char* name = reinterpret_cast<const char*>(call.number);
    text.append(name, strlen(name) + 1);
  }
};
