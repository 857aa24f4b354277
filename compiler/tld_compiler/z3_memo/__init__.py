"""Remembers Z3's answers from one lowering to the next. `stand_in.cc` says why that is exact."""
