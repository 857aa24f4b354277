import tilelang
import tilelang.language as T


@T.macro
def multiply(lhs, rhs, acc):
    T.clear(acc)
    T.gemm(lhs, rhs, acc)  # expect: error


@tilelang.jit(out_idx=[2])
def matmul(n=64):
    @T.prim_func
    def main(a: T.Tensor((n, n), "int16"), b: T.Tensor((n, n), "int16"), c: T.Tensor((n, n), "float32")):
        with T.Kernel(1, threads=128):
            lhs = T.alloc_shared((n, n), "int16")
            rhs = T.alloc_shared((n, n), "int16")
            acc = T.alloc_fragment((n, n), "float32")
            T.copy(a, lhs)
            T.copy(b, rhs)
            multiply(lhs, rhs, acc)
            T.copy(acc, c)

    return main
