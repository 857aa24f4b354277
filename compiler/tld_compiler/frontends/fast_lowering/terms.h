// Z3's calls and objects as plain data, and the value of a term.

#include <stdint.h>

#include <vector>

// The functions of Z3's C API that the prover knows. Each takes a context and then the arguments
// that its string lists: `o` an object, `n` a number, `s` a string, `a` a count and an array of
// objects, `-` something that is not passed on to Z3.
#define Z3_FUNCTIONS(X)                                                                           \
  X(mk_const, "oo") X(mk_true, "") X(mk_false, "") X(mk_int, "no") X(mk_int64, "no")              \
  X(mk_unsigned_int64, "no") X(mk_not, "o") X(mk_and, "a") X(mk_or, "a") X(mk_xor, "oo")          \
  X(mk_eq, "oo") X(mk_distinct, "a") X(mk_le, "oo") X(mk_lt, "oo") X(mk_ge, "oo") X(mk_gt, "oo")  \
  X(mk_ite, "ooo") X(mk_add, "a") X(mk_sub, "a") X(mk_mul, "a") X(mk_unary_minus, "o")            \
  X(mk_div, "oo") X(mk_mod, "oo") X(mk_int2bv, "no") X(mk_bv2int, "on") X(mk_bvnot, "o")          \
  X(mk_bvand, "oo") X(mk_bvor, "oo") X(mk_bvxor, "oo") X(mk_bvshl, "oo") X(mk_bvashr, "oo")       \
  X(mk_bool_sort, "") X(mk_int_sort, "") X(get_sort, "o") X(get_sort_kind, "o")                   \
  X(get_ast_kind, "o") X(is_seq_sort, "o") X(is_re_sort, "o") X(mk_string_symbol, "s")            \
  X(mk_params, "") X(params_set_bool, "oon") X(params_set_uint, "oon") X(mk_solver, "")           \
  X(solver_set_params, "oo") X(solver_assert, "oo") X(solver_push, "o") X(solver_pop, "on")       \
  X(solver_check, "o") X(solver_check_assumptions, "oa") X(solver_get_assertions, "o")            \
  X(mk_ast_vector, "") X(ast_vector_push, "oo") X(ast_vector_resize, "on")                        \
  X(ast_vector_size, "o") X(ast_vector_get, "on") X(set_error_handler, "n")                       \
  X(set_ast_print_mode, "n") X(inc_ref, "o") X(dec_ref, "o") X(solver_inc_ref, "o")               \
  X(solver_dec_ref, "o") X(params_inc_ref, "o") X(params_dec_ref, "o") X(model_inc_ref, "o")      \
  X(model_dec_ref, "o") X(ast_vector_inc_ref, "o") X(ast_vector_dec_ref, "o")                     \
  X(solver_get_model, "o") X(model_eval, "oo--") X(get_numeral_int64, "o-")                       \
  X(model_get_num_consts, "o") X(model_get_num_funcs, "o") X(model_get_const_decl, "on")          \
  X(model_get_const_interp, "oo") X(get_decl_name, "o") X(get_symbol_string, "o")                 \
  X(ast_to_string, "o") X(get_error_code, "") X(mk_context_rc, "") X(del_context, "")             \
  X(mk_config, "") X(del_config, "") X(mk_context, "") X(mk_int_symbol, "n")                      \
  X(solver_get_reason_unknown, "o")

#define AS_ENUMERATOR(name, arguments) name,
#define AS_NAME(name, arguments) "Z3_" #name,
#define AS_ARGUMENTS(name, arguments) arguments,
enum Function : uint8_t { Z3_FUNCTIONS(AS_ENUMERATOR) unknown_function };
constexpr const char* NAMES[] = {Z3_FUNCTIONS(AS_NAME)};
constexpr const char* ARGUMENTS[] = {Z3_FUNCTIONS(AS_ARGUMENTS) ""};

using Word = uint64_t;
using Int = __int128;

// A sort is one of these two, or else it is the width of a bit vector.
const int BOOL_SORT = -1, INT_SORT = 0;
// No value is computed that is larger than this, so that no sum or difference overflows.
const Int LARGEST = Int(1) << 120;

struct Object;

struct Call {
  Function function;
  Object* operands[3];
  Word number;
};

// A term, a solver or anything else that a call has made.
struct Object : Call {
  int sort;
  uint32_t serial;  // its number in its context
  Int value;        // a constant's, or the one that it last had
  Word real;        // its counterpart in a context that has been replayed
  Word visit;       // the last walk that reached it,
  uint32_t place;   // and its place in that walk
};

inline bool is_term(Function function) { return function <= mk_bvashr; }
inline bool is_variable(const Object* term) { return term->function == mk_const; }
inline bool is_constant(const Object* term) {
  return mk_true <= term->function && term->function <= mk_unsigned_int64;
}
inline bool is_leaf(const Object* term) { return term->function <= mk_unsigned_int64; }
inline Int magnitude(Int value) { return value < 0 ? -value : value; }

inline Int as_unsigned(Int value, int width) { return value & ((Int(1) << width) - 1); }
inline Int as_signed(Int bits, int width) {
  return bits >> (width - 1) ? bits - (Int(1) << width) : bits;
}

// Lists terms and all that they are made of, with operands before their users.
class Walk {
 public:
  std::vector<Object*> terms;

  bool has(const Object* term) const { return term->visit == visit_; }

  void add(Object* term) {
    if (has(term)) return;
    term->visit = visit_;
    for (Object* operand : term->operands) {
      if (operand && !is_leaf(term)) add(operand);
    }
    term->place = terms.size();
    terms.push_back(term);
  }

 private:
  static inline Word visits_ = 0;
  Word visit_ = ++visits_;
};

// Sets an operation's value from those of its operands, as SMT-LIB defines it. Returns false where
// that leaves the value open, as for a division by zero, or where the value is too large.
inline bool evaluate(Object* term) {
  Int a = term->operands[0]->value;
  Int b = term->operands[1] ? term->operands[1]->value : 0;
  Int& value = term->value;
  int width = term->operands[0]->sort;
  switch (term->function) {
    case mk_not: value = !a; break;
    case mk_and: case mk_bvand: value = a & b; break;
    case mk_or: case mk_bvor: value = a | b; break;
    case mk_xor: case mk_bvxor: value = a ^ b; break;
    case mk_eq: value = a == b; break;
    case mk_distinct: value = a != b; break;
    case mk_le: value = a <= b; break;
    case mk_lt: value = a < b; break;
    case mk_ge: value = a >= b; break;
    case mk_gt: value = a > b; break;
    case mk_ite: value = a ? b : term->operands[2]->value; break;
    case mk_unary_minus: value = -a; break;
    case mk_add: value = a + b; return magnitude(value) < LARGEST;
    case mk_sub: value = a - b; return magnitude(value) < LARGEST;
    case mk_mul: {
      bool is_small = a == int32_t(a) && b == int32_t(b);
      if (!is_small && a && magnitude(b) >= LARGEST / magnitude(a)) return false;
      value = a * b;
      break;
    }
    case mk_div: case mk_mod: {  // The remainder is never negative.
      if (!b) return false;
      bool is_small = a == uint32_t(a) && b == uint32_t(b);
      Int remainder = is_small ? uint32_t(a) % uint32_t(b) : (a % b + magnitude(b)) % b;
      if (term->function == mk_mod) value = remainder;
      else value = is_small ? uint32_t(a) / uint32_t(b) : (a - remainder) / b;
      break;
    }
    case mk_int2bv: value = as_unsigned(a, term->sort); break;
    case mk_bv2int: value = term->number ? as_signed(a, width) : a; break;
    case mk_bvnot: value = as_unsigned(~a, width); break;
    case mk_bvshl: value = b < width ? as_unsigned(Word(a) << int(b), width) : 0; break;
    case mk_bvashr:
      value = as_unsigned(as_signed(a, width) >> int(b < width ? b : width), width);
      break;
    default: return false;
  }
  return true;
}
