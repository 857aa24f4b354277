"""Threads hand values to each other through shared memory, with or without the sync that it takes."""

import tilelang
import tilelang.language as T

by_hand = tilelang.jit(
    out_idx=[-1], pass_configs={"tl.disable_thread_storage_sync": True, "tl.disable_warp_specialized": True}
)


# tld: synced=sweep(True, False)
@by_hand
def rotate(synced):
    @T.prim_func
    def main(x: T.Tensor((4, 256), "float32"), y: T.Tensor((4, 256), "float32")):
        with T.Kernel(4, threads=256) as b:
            t = T.get_thread_binding()
            line = T.alloc_shared((256,), "float32")
            line[t] = x[b, t]
            if synced:
                T.sync_threads()
            y[b, t] = line[(t + 1) % 256]

    return main


# tld: synced=sweep(True, False)
@by_hand
def tree_sum(synced):
    @T.prim_func
    def main(x: T.Tensor((4, 256), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(4, threads=256) as b:
            t = T.get_thread_binding()
            sums = T.alloc_shared((256,), "float32")
            sums[t] = x[b, t]
            T.sync_threads()
            for level in T.serial(8):
                if t < (128 >> level):
                    sums[t] += sums[t + (128 >> level)]
                if synced:
                    T.sync_threads()
            if t == 0:
                y[b] = sums[0]

    return main


# tld: synced=sweep(True, False)
@by_hand
def refill(synced):
    @T.prim_func
    def main(x: T.Tensor((40, 128), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            line = T.alloc_shared((128,), "float32")
            total = T.alloc_var("float32", init=0.0)
            for r in T.serial(40):
                line[t] = x[r, t]
                T.sync_threads()
                total += line[127 - t]
                if synced:
                    T.sync_threads()
            y[t] = total

    return main


# tld: synced=sweep(True, False)
@by_hand
def broadcast(synced):
    @T.prim_func
    def main(x: T.Tensor((4, 128), "float32"), y: T.Tensor((4, 128), "float32")):
        with T.Kernel(4, threads=128) as b:
            t = T.get_thread_binding()
            first = T.alloc_shared((1,), "float32")
            if t == 0:
                first[0] = x[b, 0]
            if synced:
                T.sync_threads()
            y[b, t] = x[b, t] - first[0]

    return main


# tld: synced=sweep(True, False)
@by_hand
def transpose(synced):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 65), "float32")
            for i, j in T.Parallel(64, 64):
                tile[i, j] = x[i, j]
            if synced:
                T.sync_threads()
            for i, j in T.Parallel(64, 64):
                y[i, j] = tile[j, i]

    return main


# tld: synced=sweep(True, False)
@by_hand
def scan(synced):
    @T.prim_func
    def main(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            sums = T.alloc_shared((128,), "float32")
            left = T.alloc_var("float32")
            sums[t] = x[t]
            for level in T.serial(7):
                T.sync_threads()
                left = T.if_then_else(t >= (1 << level), sums[t - (1 << level)], 0.0)
                if synced:
                    T.sync_threads()
                sums[t] += left
            y[t] = sums[t]

    return main


# tld: synced=sweep(True, False)
@by_hand
def product(synced):
    @T.prim_func
    def main(a: T.Tensor((32, 256), "float16"), b: T.Tensor((256, 64), "float16"), c: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=128):
            lhs = T.alloc_shared((32, 32), "float16")
            rhs = T.alloc_shared((32, 64), "float16")
            acc = T.alloc_fragment((32, 64), "float32")
            T.clear(acc)
            for k in T.serial(8):
                T.copy(a[0, k * 32], lhs)
                T.copy(b[k * 32, 0], rhs)
                T.sync_threads()
                T.gemm(lhs, rhs, acc)  # tld: ignore[slow-gemm]
                if synced:
                    T.sync_threads()
            T.copy(acc, c)

    return main


# tld: synced=sweep(True, False)
@by_hand
def histogram(synced):
    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=256):
            t = T.get_thread_binding()
            bins = T.alloc_shared((8,), "float32")
            if t < 8:
                bins[t] = 0.0
            T.sync_threads()
            T.atomic_add(bins[t % 8], x[t])
            if synced:
                T.sync_threads()
            if t < 8:
                y[t] = bins[t]

    return main
