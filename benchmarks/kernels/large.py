"""Kernels of the size that production libraries have. `large.toml` says how each is edited."""

import tilelang
import tilelang.language as T

LOG2_E = 1.44269504
FAST_MATH = {"tl.enable_fast_math": True}


@tilelang.jit(pass_configs=FAST_MATH)
def attention_backward(H, S, D, cap=30.0, bk=128, bq=32, stages=2):
    """The gradients of causal attention with capped scores. `dQ` must start as zeros."""
    scale = D**-0.5
    half, single = "bfloat16", "float32"
    rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor((H, S, D), half),
        K: T.Tensor((H, S, D), half),
        V: T.Tensor((H, S, D), half),
        O: T.Tensor((H, S, D), half),
        dO: T.Tensor((H, S, D), half),
        LogSums: T.Tensor((H, S), single),
        Deltas: T.Tensor((H, S), single),
        dQ: T.Tensor((H, S, D), single),
        dK: T.Tensor((H, S, D), half),
        dV: T.Tensor((H, S, D), half),
    ):
        with T.Kernel(T.ceildiv(S, 64), H, threads=128) as (block, h):
            out = T.alloc_fragment((64, D), single)
            d_out = T.alloc_fragment((64, D), single)
            delta = T.alloc_fragment((64,), single)
            T.copy(O[h, block * 64 : (block + 1) * 64, :], out)
            T.copy(dO[h, block * 64 : (block + 1) * 64, :], d_out)
            for i, j in T.Parallel(64, D):
                out[i, j] *= d_out[i, j]
            T.reduce_sum(out, delta, dim=1)
            T.copy(delta, Deltas[h, block * 64 : (block + 1) * 64])

        with T.Kernel(T.ceildiv(S, bk), H, threads=256) as (ki, h):
            k = T.alloc_shared((bk, D), half)
            v = T.alloc_shared((bk, D), half)
            q = T.alloc_shared((bq, D), half)
            do = T.alloc_shared((bq, D), half)
            ds_shared = T.alloc_shared((bk, bq), half)
            log_sums = T.alloc_shared((bq,), single)
            deltas = T.alloc_shared((bq,), single)
            capped = T.alloc_fragment((bk, bq), single)
            p = T.alloc_fragment((bk, bq), single)
            dp = T.alloc_fragment((bk, bq), single)
            p_half = T.alloc_fragment((bk, bq), half)
            ds = T.alloc_fragment((bk, bq), half)
            dk = T.alloc_fragment((bk, D), single)
            dv = T.alloc_fragment((bk, D), single)
            dq = T.alloc_fragment((bq, D), single)
            T.copy(K[h, ki * bk : (ki + 1) * bk, :], k)
            T.copy(V[h, ki * bk : (ki + 1) * bk, :], v)
            T.clear(dk)
            T.clear(dv)
            for qi in T.Pipelined(ki * bk // bq, T.ceildiv(S, bq), num_stages=stages):
                T.copy(Q[h, qi * bq : (qi + 1) * bq, :], q)
                T.gemm(k, q, capped, transpose_B=True, clear_accum=True, policy=rows)
                T.copy(LogSums[h, qi * bq : (qi + 1) * bq], log_sums)
                for i, j in T.Parallel(bk, bq):
                    capped[i, j] = T.tanh(capped[i, j] * (scale / cap))
                for i, j in T.Parallel(bk, bq):
                    p[i, j] = T.exp2((capped[i, j] * cap - log_sums[j]) * LOG2_E)
                for i, j in T.Parallel(bk, bq):
                    p[i, j] = T.if_then_else(ki * bk + i <= qi * bq + j, p[i, j], 0)
                T.copy(dO[h, qi * bq : (qi + 1) * bq, :], do)
                T.gemm(v, do, dp, transpose_B=True, clear_accum=True, policy=rows)
                T.copy(p, p_half)
                T.gemm(p_half, do, dv, policy=rows)
                T.copy(Deltas[h, qi * bq : (qi + 1) * bq], deltas)
                for i, j in T.Parallel(bk, bq):
                    dp[i, j] = p[i, j] * (dp[i, j] - deltas[j]) * scale
                for i, j in T.Parallel(bk, bq):
                    ds[i, j] = dp[i, j] * (1 - capped[i, j] * capped[i, j])
                T.gemm(ds, q, dk, policy=rows)
                T.copy(ds, ds_shared)
                T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                for i, j in T.Parallel(bq, D):
                    T.atomic_add(dQ[h, qi * bq + i, j], dq[i, j])
            T.copy(dk, dK[h, ki * bk : (ki + 1) * bk, :])
            T.copy(dv, dV[h, ki * bk : (ki + 1) * bk, :])

    return main


@tilelang.jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def gated_linear_attention(H, S, DK, DV, chunk=64, threads=128):
    """Linear attention with a decay for each key channel, a normalized output and a gate."""
    scale = DK**-0.5
    half, single = "bfloat16", "float32"

    @T.prim_func
    def main(
        Q: T.Tensor((H, S, DK), half),
        K: T.Tensor((H, S, DK), half),
        V: T.Tensor((H, S, DV), half),
        LogDecay: T.Tensor((H, S, DK), single),
        Gate: T.Tensor((H, S, DV), half),
        Weight: T.Tensor((DV,), single),
        O: T.Tensor((H, S, DV), half),
        State: T.Tensor((H, DK, DV), single),
    ):
        with T.Kernel(H, threads=threads) as h:
            decay = T.alloc_shared((chunk, DK), single)
            q = T.alloc_shared((chunk, DK), half)
            k = T.alloc_shared((chunk, DK), half)
            k_to_end = T.alloc_shared((chunk, DK), half)
            v = T.alloc_shared((chunk, DV), half)
            gate = T.alloc_shared((chunk, DV), half)
            state_half = T.alloc_shared((DK, DV), half)
            scores_half = T.alloc_shared((chunk, chunk), half)
            row = T.alloc_fragment((chunk, DK), single)
            squares = T.alloc_fragment((chunk, DK), single)
            norm = T.alloc_fragment((chunk,), single)
            scores = T.alloc_fragment((chunk, chunk), single)
            state = T.alloc_fragment((DK, DV), single)
            o = T.alloc_fragment((chunk, DV), single)
            o_squares = T.alloc_fragment((chunk, DV), single)
            o_norm = T.alloc_fragment((chunk,), single)
            T.clear(state)
            for c in T.serial(T.ceildiv(S, chunk)):
                start = c * chunk
                T.copy(LogDecay[h, start : start + chunk, :], decay)
                T.cumsum(decay, dim=0)
                T.copy(Q[h, start : start + chunk, :], row)
                for i, j in T.Parallel(chunk, DK):
                    squares[i, j] = row[i, j] * row[i, j]
                T.reduce_sum(squares, norm, dim=1)
                for i, j in T.Parallel(chunk, DK):
                    q[i, j] = row[i, j] * T.rsqrt(norm[i] + 1e-6) * T.exp(decay[i, j]) * scale
                T.copy(K[h, start : start + chunk, :], row)
                for i, j in T.Parallel(chunk, DK):
                    squares[i, j] = row[i, j] * row[i, j]
                T.reduce_sum(squares, norm, dim=1)
                for i, j in T.Parallel(chunk, DK):
                    row[i, j] *= T.rsqrt(norm[i] + 1e-6)
                for i, j in T.Parallel(chunk, DK):
                    k[i, j] = row[i, j] * T.exp(-decay[i, j])
                for i, j in T.Parallel(chunk, DK):
                    k_to_end[i, j] = row[i, j] * T.exp(decay[chunk - 1, j] - decay[i, j])
                T.copy(V[h, start : start + chunk, :], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    scores_half[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.copy(state, state_half)
                T.gemm(q, state_half, o, clear_accum=True)
                T.gemm(scores_half, v, o)
                for i, j in T.Parallel(DK, DV):
                    state[i, j] *= T.exp(decay[chunk - 1, i])
                T.gemm(k_to_end, v, state, transpose_A=True)
                for i, j in T.Parallel(chunk, DV):
                    o_squares[i, j] = o[i, j] * o[i, j]
                T.reduce_sum(o_squares, o_norm, dim=1)
                T.copy(Gate[h, start : start + chunk, :], gate)
                for i, j in T.Parallel(chunk, DV):
                    o[i, j] *= T.rsqrt(o_norm[i] / DV + 1e-6) * Weight[j]
                for i, j in T.Parallel(chunk, DV):
                    o[i, j] *= gate[i, j] / (1 + T.exp(-T.cast(gate[i, j], single)))
                T.copy(o, O[h, start : start + chunk, :])
            T.copy(state, State[h, :, :])

    return main
