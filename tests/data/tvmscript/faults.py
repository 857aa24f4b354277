"""One mistake in each kernel. Its line ends with the code of the diagnostic."""
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def too_many_threads(A: T.Buffer((4096,), "float32")):
    for bx in T.thread_binding(2, thread="blockIdx.x"):
        for tx in T.thread_binding(2048, thread="threadIdx.x"):  # thread-limit
            A[bx * 2048 + tx] = T.float32(0)


@T.prim_func(s_tir=True)
def tall_grid(A: T.Buffer((70000,), "float32")):
    by = T.launch_thread("blockIdx.y", 70000)  # grid-limit
    A[by] = T.float32(0)


@T.prim_func(s_tir=True)
def static_shared(A: T.Buffer((16384,), "float32")):
    tx = T.launch_thread("threadIdx.x", 128)  # shared-memory-limit
    S = T.alloc_buffer((16384,), "float32", scope="shared")
    for i in range(128):
        S[i * 128 + tx] = A[i * 128 + tx]
    for i in range(128):
        A[i * 128 + tx] = S[16383 - i * 128 - tx]


@T.prim_func(s_tir=True)
def dynamic_shared(A: T.Buffer((65536,), "float32")):
    tx = T.launch_thread("threadIdx.x", 128)  # shared-memory-limit
    S = T.alloc_buffer((65536,), "float32", scope="shared.dyn")
    for i in range(512):
        S[i * 128 + tx] = A[i * 128 + tx]
    for i in range(512):
        A[i * 128 + tx] = S[65535 - i * 128 - tx]


@T.prim_func(s_tir=True)
def past_the_end(A: T.Buffer((4, 128), "float32"), C: T.Buffer((128,), "float32")):
    for tx in T.thread_binding(128, thread="threadIdx.x"):
        C[tx] = A[3, tx]
        C[tx] = C[tx] + A[4, tx]  # out-of-bounds


@T.prim_func(s_tir=True)
def plain_loop(A: T.Buffer((128,), "float32")):
    for i in range(128):
        A[i] = T.float32(0)  # unbound-gpu-code
        A[i] = A[i] + T.float32(1)


@T.prim_func(s_tir=True)
def dynamic_vector(A: T.Buffer((128, 8), "float32"), n: T.int32):
    for tx in T.thread_binding(128, thread="threadIdx.x"):
        A[tx, 0] = T.float32(1)
        for j in T.vectorized(n):  # lowering
            A[tx, j] = T.float32(0)


@T.prim_func(s_tir=True)
def no_such_intrinsic(A: T.Buffer((128,), "int32")):
    for tx in T.thread_binding(128, thread="threadIdx.x"):
        A[tx] = 1
        A[tx] = A[tx] + T.vscale()  # lowering
        A[tx] = A[tx] * 2


@T.prim_func(s_tir=True)
def missing_in_a_block(A: T.Buffer((128, 64), "float32"), C: T.Buffer((128, 64), "float32")):
    for i, j in T.grid(128, 64):
        with T.sblock("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = T.call_extern("float32", "nowhere", A[vi, vj])  # device-compile


@T.macro
def clear(buffer, index):
    buffer[index] = T.float32(0)  # out-of-bounds


@T.prim_func(s_tir=True)
def through_a_macro(A: T.Buffer((128,), "float32")):
    for tx in T.thread_binding(128, thread="threadIdx.x"):
        clear(A, tx)
        clear(A, 128)


@T.prim_func(s_tir=True)
def calls_the_runtime(A: T.Buffer((128,), "float32")):
    T.call_packed("tvm.contrib.random.uniform", 0, 1, A.data)  # runtime-call
