"""A cut keeps the declarations that a kernel can reach. These tests need no compiler."""

import pytest

from tld_compiler.native.cutting import index, reach

HEADER = """# 1 "header.h"
extern int is_single;
struct Plain { int value; };
struct Other { int value; };
inline Plain operator+(Plain a, Plain b) { return a; /* adds plains */ }
inline Other operator+(Other a, Other b) { return a; /* adds others */ }
inline Other operator"" _other(long double x) { return Other(); }
template <class T> struct Trait { int general; };
template <class T> struct Trait<T*> { int for_pointers; };
template <> struct Trait<Other> { int for_others; };
__attribute__((constant)) int table[4];
namespace outer {
inline int ask() { return ::is_single; }
struct Found {};
inline int by_argument(Found) { return 1; }
namespace inner { inline int ask(int hides) { return 2; } }
}
"""


def cut_for(body, pieces_read=None):
    pieces_read = {} if pieces_read is None else pieces_read
    return reach.cut(HEADER, index.index_of(HEADER), reach.references_in(body), set(), pieces_read)


@pytest.mark.parametrize(
    ("body", "kept", "left_out"),
    [
        ("Plain a; a + a;", "adds plains", "adds others"),
        ("Trait<int> t;", "for_pointers", "for_others"),
        ("Trait<Other> t;", "for_others", "Plain"),
        ("auto x = 1.5_other;", "_other(long double", "Plain"),
        ("Other x;", "adds others", "_other(long double"),
        ("outer::ask();", "extern int is_single", "hides"),
        ("outer::Found f; by_argument(f);", "by_argument(Found)", "is_single"),
        ("using namespace outer::inner; ask(1);", "hides", "Found"),
        ("", "table[4]", "Plain"),
    ],
)
def test_a_cut_keeps_all_that_a_name_could_mean_and_no_more(body, kept, left_out):
    cut = cut_for(body)
    assert kept in cut
    assert left_out not in cut


def test_what_was_read_for_other_cuts_changes_no_cut():
    bodies = ["Trait<Other> t;", "outer::ask();", "Plain a; a + a;", "Trait<int> t; outer::ask();"]
    pieces_read = {}
    assert [cut_for(body, pieces_read) for body in bodies] == list(map(cut_for, bodies))
    assert pieces_read
