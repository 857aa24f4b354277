"""The kernels whose lowerings are stored for the dry run's tests. See lowerings.py."""

from collections import defaultdict

from harness import DATA, IMPORTS
from samples import kernel

FOLDER = DATA / "dry_run"
OUT = "(out_idx=[-1])"
BY_HAND = '(pass_configs={"tl.disable_thread_storage_sync": True})'
TILES = 'x: T.Tensor((1024, 64), "float16"), y: T.Tensor((1024, 64), "float16")'
DYNAMIC = 'x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")'


def pipeline(
    count=128, parity="k // 2 % 2", frees="T.barrier_wait(free[k % 2], k // 2 % 2 ^ 1)", **marks
):
    """A producer and a consumer with two stages between them."""
    at = defaultdict(str, {name: f"  # <- {code}" for name, code in marks.items()})
    body = f"""
        tile = T.alloc_shared((2, 64, 64), "float16")
        full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([{count}, {count}])
        if tx < 128:
            for k in T.serial(16):
                {frees}{at["free"]}
                s = k % 2
                T.tma_copy(x[k * 64 : k * 64 + 64, :], tile[s, :, :], barrier=full[s]){at["copy"]}
                T.barrier_arrive(full[s])
        else:
            for k in T.serial(16):
                T.barrier_wait(full[k % 2], {parity}){at["wait"]}
                for i in T.serial(32):
                    y[k * 64 + i * 2 + tx // 192, tx % 64] = tile[k % 2, i * 2 + tx // 192, tx % 64]
                T.barrier_arrive(free[k % 2])
    """
    return kernel(body, "1, threads=256", parameters=TILES, jit=BY_HAND)


def mbarrier_by_hand(between, mark=""):
    body = f"""
        cell = T.alloc_shared((1,), "uint64")
        if tx == 0:
            T.call_intrin("handle", "tirx.ptx_init_barrier_thread_count", cell[0], 128)
        {between}
        T.call_intrin("handle", "tirx.ptx_arrive_barrier", cell[0]){mark}
        y[tx] = x[tx]
    """
    return kernel(body, jit=BY_HAND)


CASES = {
    "sound_pipeline": pipeline(),
    "pipeline_with_a_wrong_count": pipeline(count=256, free="deadlock"),
    "pipeline_that_frees_too_soon": pipeline(frees="pass", copy="data-race", wait="deadlock"),
    "barrier_in_a_ragged_loop": kernel("""
        for k in T.serial(tx // 32):
            y[tx] = x[k]
            T.sync_threads()  # <- deadlock
        y[tx] = x[tx]
        T.sync_threads()
    """),
    "barrier_in_half_a_warp": kernel(
        'if tx < 16:\n    T.call_extern("void", "__syncthreads")  # <- deadlock\ny[tx] = x[tx]'
    ),
    "sum_into_a_fragment": kernel("""
        total = T.alloc_fragment((1,), "float32")
        T.clear(total)
        for i in T.Parallel(128):
            total[0] += x[i]  # <- data-race
        y[tx] = total[0]
    """),
    "sum_into_a_reducer": kernel("""
        total = T.alloc_reducer((1,), "float32", replication="all")
        T.clear(total)
        for i in T.Parallel(128):
            total[0] += x[i]
        T.finalize_reducer(total)
        y[tx] = total[0]
    """),
    "mbarrier_used_before_it_is_set_up": mbarrier_by_hand("pass", "  # <- data-race"),
    "mbarrier_used_after_a_sync": mbarrier_by_hand("T.sync_threads()"),
    "barrier_after_a_return": kernel(
        "if tx >= 64:\n    T.thread_return()\nT.sync_threads()\ny[tx] = x[tx]"
    ),
    "barrier_under_data": kernel("if x[tx // 128] > 0:\n    T.sync_threads()\ny[tx] = x[tx]"),
    "barrier_in_a_loop_that_data_may_skip": kernel(
        """
        tile = T.alloc_shared((128,), "float32")
        tile[tx] = x[tx]
        for k in T.serial(T.cast(x[0], "int32") - 1):
            T.sync_threads()
        y[tx] = tile[127 - tx]
        """,
        jit=BY_HAND,
    ),
    "named_barrier_too_wide": kernel("""
        if tx < 64:
            T.sync_threads(3, 128)  # <- deadlock
        y[tx] = x[tx]
    """),
    "race_in_a_late_trip": kernel("""
        total = T.alloc_var("float32", init=0.0)
        for k in T.serial(100):
            total += x[k + tx]
            if k == 99:
                y[0] = total  # <- data-race
    """),
    "counter_carried_over_skipped_trips": kernel("""
        count = T.alloc_var("int32", init=0)
        for k in T.serial(100):
            count += 1
        y[T.if_then_else(count == 100, tx, 0)] = x[tx]
    """),
    "blocks_add_without_an_atomic": kernel(
        "y[tx] += x[bx * 128 + tx]  # <- data-race", "2, threads=128"
    ),
    "blocks_store_the_same": kernel("y[tx] = x[tx] * 2", "2, threads=128"),
    "block_reads_its_neighbours_result": kernel(
        "y[bx * 128 + tx] = y[(bx * 128 + tx + 128) % 256] + 1  # <- data-race", "2, threads=128"
    ),
    "all_threads_store_a_reduction": kernel("""
        row, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
        T.copy(x, row)
        T.reduce_sum(row, total)
        y[0] = total[0]
    """),
    "half_a_buffer_is_written": kernel("""
        line = T.alloc_shared((128,), "float32")
        if tx < 64:
            line[tx] = x[tx]
        y[tx] = line[127 - tx]  # <- uninitialized
    """),
    "garbage_that_is_masked_off": kernel("""
        line, held = T.alloc_shared((128,), "float32"), T.alloc_local((1,), "float32")
        if tx < 64:
            line[tx] = x[tx]
        held[0] = line[127 - tx] * 2
        y[tx] = T.if_then_else(tx >= 64, held[0], 0.0)
    """),
    "shared_index_past_the_end": kernel("""
        line = T.alloc_shared((128,), "float32")
        line[tx] = x[tx]
        y[tx] = line[tx + 1]  # <- out-of-bounds
    """),
    "every_other_element": kernel("y[tx * 2] = x[tx]  # <- unwritten-output", jit=OUT),
    "output_read_while_empty": kernel(
        "for i in T.Parallel(256):\n    y[i] += x[i]  # <- uninitialized", jit=OUT
    ),
    "dynamic_tail_dropped": kernel(
        "y[bx * 128 + tx] = x[bx * 128 + tx]  # <- unwritten-output",
        "n // 128, threads=128",
        'n = T.dynamic("n")',
        DYNAMIC,
        jit=OUT,
    ),
    "dynamic_tail_kept": kernel(
        "y[bx * 128 + tx] = x[bx * 128 + tx]",
        "T.ceildiv(n, 128), threads=128",
        'n = T.dynamic("n")',
        DYNAMIC,
        jit=OUT,
    ),
    "race_across_a_fence": kernel(
        """
        line = T.alloc_shared((128,), "float32")
        line[tx] = x[tx]
        T.call_extern("void", "__threadfence_system")
        y[tx] = line[127 - tx]  # <- data-race
        """,
        jit=BY_HAND,
    ),
    "gather_scatter_and_atomic": kernel("""
        place = T.cast(x[tx], "int32")
        y[place] = x[place + 1]
        T.atomic_add(y[128 + tx], 1.0)
    """),
    "foreign_function_may_sync": kernel(
        """
        line = T.alloc_shared((128,), "float32")
        line[tx] = x[tx]
        T.call_extern("handle", "my_barrier")
        y[tx] = line[127 - tx]
    """,
        jit=BY_HAND,
    ),
}


def read_texts():
    files = {
        str(path.relative_to(FOLDER).with_suffix("")): path.read_text()
        for path in FOLDER.rglob("*.py")
    }
    cases = {f"cases/{name}": IMPORTS + text for name, text in CASES.items()}
    return cases | {name: text for name, text in files.items() if needs_only_lowering(text)}


def needs_only_lowering(text):
    """Returns whether a sample is plain TileLang, and so needs neither TVM nor a rehearsal."""
    return "import tilelang" in text and "autotune" not in text


TEXTS = read_texts()  # the source of every sample, by name
