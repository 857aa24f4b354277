"""Attention with an online softmax, which never stores the whole matrix of scores."""

import math

import tilelang
import tilelang.language as T


# tld: heads=8, length=1024, depth=64
@tilelang.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
def flash_attention(heads, length, depth, causal=False, tile=64):
    assert length % tile == 0, "the length must be a multiple of the tile"
    shape = (heads, length, depth)
    scale = math.log2(math.e) / math.sqrt(depth)  # so that exp2 can stand in for exp
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(length // tile, heads, threads=128) as (band, head):
            queries = T.alloc_shared((tile, depth), T.float16)
            keys = T.alloc_shared((tile, depth), T.float16)
            values = T.alloc_shared((tile, depth), T.float16)
            scores = T.alloc_fragment((tile, tile), T.float32)
            weights = T.alloc_fragment((tile, tile), T.float16)
            mixed = T.alloc_fragment((tile, depth), T.float32)
            peak = T.alloc_fragment((tile,), T.float32)
            decay = T.alloc_fragment((tile,), T.float32)
            added = T.alloc_fragment((tile,), T.float32)
            norm = T.alloc_fragment((tile,), T.float32)

            T.copy(Q[head, band * tile : (band + 1) * tile, :], queries)
            T.fill(peak, -T.infinity(T.float32))
            T.clear(mixed)
            T.clear(norm)
            for step in T.Pipelined(band + 1 if causal else length // tile, num_stages=2):
                T.copy(K[head, step * tile : (step + 1) * tile, :], keys)
                for i, j in T.Parallel(tile, tile):
                    hidden = causal and step * tile + j > band * tile + i
                    scores[i, j] = T.if_then_else(hidden, -T.infinity(T.float32), 0)
                T.gemm(queries, keys, scores, transpose_B=True, policy=by_rows)

                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(tile):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(tile, tile):
                    scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                T.reduce_sum(scores, added, dim=1)
                for i in T.Parallel(tile):
                    norm[i] = norm[i] * decay[i] + added[i]

                for i, d in T.Parallel(tile, depth):
                    mixed[i, d] *= decay[i]
                T.copy(scores, weights)
                T.copy(V[head, step * tile : (step + 1) * tile, :], values)
                T.gemm(weights, values, mixed, policy=by_rows)

            for i, d in T.Parallel(tile, depth):
                mixed[i, d] /= norm[i]
            T.copy(mixed, Out[head, band * tile : (band + 1) * tile, :])

    return main
