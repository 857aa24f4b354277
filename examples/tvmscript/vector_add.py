"""Adds two vectors of any length, with one thread for each element."""

from tvm.script import tirx as T

THREADS = 256


@T.prim_func(s_tir=True)
def vector_add(a: T.handle, b: T.handle, c: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "float32")
    B = T.match_buffer(b, (n,), "float32")
    C = T.match_buffer(c, (n,), "float32")
    for block in T.thread_binding(T.ceildiv(n, THREADS), thread="blockIdx.x"):
        for thread in T.thread_binding(THREADS, thread="threadIdx.x"):
            if block * THREADS + thread < n:
                C[block * THREADS + thread] = (
                    A[block * THREADS + thread] + B[block * THREADS + thread]
                )
