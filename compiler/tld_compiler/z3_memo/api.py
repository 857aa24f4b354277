"""The functions of Z3's C API that the stand-in knows. Each takes a context, then its arguments.

Arguments:  o  one of Z3's objects    u  32 bits    l  64 bits    b  a boolean    s  a string
            a  objects, as many as the argument before it says
            O, L  where to put an object or 64 bits, if the result is true
Results:    o, u, b  the same    v  none    s  a string, which ends what is remembered
            r  none, and it only counts references, so that it can wait for the next call
            -  whatever it is: the function takes no context
"""

from typing import NamedTuple

TESTED_Z3 = "4.15.4"


class Prototype(NamedTuple):
    name: str
    result: str
    arguments: str


def _each(result: str, arguments: str, names: str) -> list[Prototype]:
    return [Prototype(f"Z3_{name}", result, arguments) for name in names.split()]


FUNCTIONS = [
    # The stand-in knows these five by their place.
    *_each("-", "", "mk_context_rc"),
    *_each("v", "", "del_context"),
    *_each("u", "", "get_error_code"),
    *_each("-", "", "mk_config del_config"),
    # Settings
    *_each("v", "l", "set_error_handler"),
    *_each("v", "u", "set_ast_print_mode"),
    *_each("o", "", "mk_params"),
    *_each("v", "oob", "params_set_bool"),
    *_each("v", "oou", "params_set_uint"),
    # References
    *_each("r", "o", "inc_ref ast_vector_inc_ref model_inc_ref params_inc_ref solver_inc_ref"),
    *_each("r", "o", "dec_ref ast_vector_dec_ref model_dec_ref params_dec_ref solver_dec_ref"),
    *_each("r", "o", "stats_inc_ref stats_dec_ref"),
    # Sorts, names and constants
    *_each("o", "", "mk_bool_sort mk_int_sort mk_true"),
    *_each("o", "o", "get_sort get_decl_name"),
    *_each("u", "o", "get_sort_kind get_ast_kind"),
    *_each("b", "o", "is_re_sort is_seq_sort"),
    *_each("o", "s", "mk_string_symbol"),
    *_each("o", "oo", "mk_const"),
    *_each("o", "uo", "mk_int"),
    *_each("o", "lo", "mk_int64 mk_unsigned_int64"),
    *_each("b", "oL", "get_numeral_int64"),
    # Logic and integers
    *_each("o", "o", "mk_not mk_unary_minus"),
    *_each("o", "oo", "mk_xor mk_eq mk_ge mk_gt mk_le mk_lt mk_div mk_mod"),
    *_each("o", "ooo", "mk_ite"),
    *_each("o", "ua", "mk_and mk_or mk_distinct mk_add mk_sub mk_mul"),
    # Bit vectors
    *_each("o", "uo", "mk_int2bv"),
    *_each("o", "ob", "mk_bv2int"),
    *_each("o", "o", "mk_bvneg mk_bvnot"),
    *_each("o", "oo", "mk_bvadd mk_bvsub mk_bvmul mk_bvsdiv mk_bvsmod mk_bvshl mk_bvashr"),
    *_each("o", "oo", "mk_bvand mk_bvor mk_bvxor mk_bvsge mk_bvsgt mk_bvsle mk_bvslt mk_concat"),
    # Floats and sequences, which the operators of Z3's C++ header refer to
    *_each("o", "", "mk_fpa_rna mk_fpa_rne mk_fpa_rtn mk_fpa_rtp mk_fpa_rtz"),
    *_each("o", "o", "mk_fpa_neg"),
    *_each("o", "oo", "mk_fpa_geq mk_fpa_gt mk_fpa_leq mk_fpa_lt"),
    *_each("o", "ooo", "mk_fpa_add mk_fpa_sub mk_fpa_mul mk_fpa_div"),
    *_each("o", "ua", "mk_re_concat mk_re_union mk_seq_concat"),
    # Vectors of terms
    *_each("o", "", "mk_ast_vector"),
    *_each("v", "oo", "ast_vector_push"),
    *_each("v", "ou", "ast_vector_resize"),
    *_each("u", "o", "ast_vector_size"),
    *_each("o", "ou", "ast_vector_get"),
    # Solvers
    *_each("o", "", "mk_solver"),
    *_each("v", "oo", "solver_set_params solver_assert"),
    *_each("v", "o", "solver_push"),
    *_each("v", "ou", "solver_pop"),
    *_each("u", "o", "solver_check"),
    *_each("u", "oua", "solver_check_assumptions"),
    *_each("o", "o", "solver_get_assertions solver_get_model solver_get_statistics"),
    # Models
    *_each("u", "o", "model_get_num_consts model_get_num_funcs"),
    *_each("o", "ou", "model_get_const_decl model_get_func_decl"),
    *_each("o", "oo", "model_get_const_interp"),
    *_each("b", "oobO", "model_eval"),
    # Text
    *_each("s", "o", "ast_to_string get_symbol_string stats_to_string"),
    *_each("s", "u", "get_error_msg"),
    *_each("s", "ssssuao", "benchmark_to_smtlib_string"),
]
