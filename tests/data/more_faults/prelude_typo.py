import tilelang
import tilelang.language as T

HELPERS = """
__device__ float cube(float v) {
  float square = v * v;
  return sqaure * v;  // expect: error
}
"""


@tilelang.jit(out_idx=[1])
def cubes(n=256):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128, threads=128, prelude=HELPERS) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = T.call_extern("float32", "cube", x[block * 128 + i])

    return main
