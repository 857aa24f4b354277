"""Notes what user code reads, so that tld knows when a kernel's TIR may be reused.

Everything ends in the `input_log`. Files reach it from the sandbox's observer, and the rest from
hooks in the worker itself:

environment       variables, by name
client            the time zone, the number of threads and the process group, which are the client's
clock             the clock and the like, which differ in every run: each is a volatile read
randomness        unseeded random numbers, which are volatile reads too
package_imports   keeps what an installed package reads as it loads from tainting its importer
compiler_import   what the compiler reads as the server imports it, before there is any log

The hooks ignore calls that tld, torch and the compiler make for themselves, which `callers` tells
apart. `value_flow` reads the caller's source to see if a value is only printed. Taint cannot tell
that, since it covers whole top-level statements and whole kernels.
"""
