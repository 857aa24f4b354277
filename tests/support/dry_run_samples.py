"""The kernels whose lowerings are stored for the dry run's tests. See lowerings.py."""

from collections import defaultdict

from harness import DATA, IMPORTS
from samples import VECTORS, kernel

FOLDER = DATA / "dry_run"
OUT = "(out_idx=[-1])"
BY_HAND = '(pass_configs={"tl.disable_thread_storage_sync": True})'
UNSPECIALIZED = '(pass_configs={"tl.disable_warp_specialized": True})'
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


def with_hand_syncs(body, launch="1, threads=128", parameters=VECTORS):
    return kernel(body, launch, parameters=parameters, jit=BY_HAND)


def copy_async(wait, source="tx * 4", copy="", use=""):
    return with_hand_syncs(f"""
        line = T.alloc_shared((256,), "float32")
        pointer = T.access_ptr
        if tx < 32:
            T.ptx_cp_async(pointer(line[tx * 4], "w", 4), pointer(x[{source}], "r", 4), 4){copy}
        {wait}
        T.sync_threads()
        y[tx] = line[127 - tx]{use}
    """)


def lookup(index, mark=""):
    """A read of a table of 128 elements, at an index that comes from a 64-bit hash."""
    return kernel(f"""
        table = T.alloc_shared((128,), "float32")
        table[tx] = x[tx]
        h = T.cast(tx, "uint64") * T.uint64(0x9E3779B97F4A7C15)
        y[tx] = table[T.cast({index}, "int32")]{mark}
    """)


def handover(release, acquire, producers="tx < 32", mark=""):
    """One warp hands values to the other, with a flag in global memory."""
    body = f"""
        line = T.alloc_shared((32,), "float32")
        if {producers}:
            line[tx % 32] = x[tx]
            {release}
        else:
            while T.atomic_load(flag[tx % 32], "{acquire}") == 0:
                T.evaluate(0)
            y[tx] = line[tx % 32]{mark}
    """
    return with_hand_syncs(body, "1, threads=64", f'{VECTORS}, flag: T.Tensor((32,), "int32")')


def in_cluster(body, blocks=2, cluster=2, mark=""):
    text = with_hand_syncs(body, f"{blocks}, threads=128, cluster_dims={cluster}")
    return text.replace("T.Kernel", "T.ClusterKernel").replace("as bx:", f"as bx:{mark}")


def exchange_in_cluster(before, between, mark=""):
    return in_cluster(f"""
        line = T.alloc_shared((128,), "float32")
        {before}
        line[tx] = x[bx * 128 + tx]
        {between}
        T.cluster_wait()
        y[bx * 128 + tx] = line[127 - tx]{mark}
    """)


def wgmma(after, left="T.alloc_shared"):
    body = f"""
        a, b = {left}((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.copy(x[0, 0], a)
        T.copy(x[64, 0], b)
        T.clear(c)
        T.wgmma_gemm(a, b, c)
        {after}
        T.wait_wgmma(0)
        T.copy(c, y[64, 0])
    """
    return kernel(body, parameters=TILES, jit=UNSPECIALIZED)


def read_after_tma_store(wait, mark=""):
    body = f"""
        tile = T.alloc_shared((64, 64), "float16")
        T.copy(x[0, 0], tile)
        T.tma_copy(tile, y[0:64, :])
        {wait}
        T.sync_threads()
        x[64, tx % 64] = y[63, tx % 64]{mark}
    """
    return kernel(body, parameters=TILES, jit=UNSPECIALIZED)


def register_limits(producer, consumers, mark=""):
    body = f"""
        if tx < 128:
            T.dec_max_nreg({producer})
        else:
            T.inc_max_nreg({consumers}){mark}
        T.sync_threads()
        y[tx % 256] = x[0]
    """
    return kernel(body, "1, threads=384", jit=UNSPECIALIZED)


def shared_floats(count, scope="shared.dyn", target="sm_90a", extra="", mark=""):
    body = f"""
        line = T.alloc_shared(({count},), "float32", scope="{scope}")
        line[tx] = x[tx]
        {extra}
        y[tx] = line[127 - tx]
    """
    text = kernel(body, jit=f'(target={{"kind": "cuda", "arch": "{target}"}})')
    return text.replace("as bx:", f"as bx:{mark}")


def queue(condition, size, mark=""):
    """Threads take places in a list from a counter."""
    body = f"""
        count, places = T.alloc_shared((1,), "int32"), T.alloc_shared(({size},), "float32")
        T.clear(count)
        T.clear(places)
        T.sync_threads()
        if {condition}:
            place = T.atomic_add(count[0], 1, return_prev=True)
            places[place] = x[tx]{mark}
        T.sync_threads()
        y[tx] = places[tx % {size}]
    """
    return kernel(body, parameters=f'{VECTORS}, chosen: T.Tensor((128,), "int32")')


def paged(shape, start, index, mark=""):
    """A read from a cache, of a page that a table names."""
    cache = f'cache: T.Tensor({shape}, "float16"), table: T.Tensor((8,), "int32")'
    body = f"start = {start}\ny[tx] = cache[{index}]{mark}"
    return kernel(body, parameters=f'{cache}, y: T.Tensor((128,), "float16")')


def tiles_summed(row, mark=""):
    body = f"""
        tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
        T.clear(total)
        for k in T.Pipelined(16, num_stages=2):
            T.copy(x[{row}, 0], tile){mark}
            for i, j in T.Parallel(64, 64):
                total[i, j] += tile[i, j]
        T.copy(total, y[0, 0])
    """
    return kernel(body, parameters=TILES, jit=UNSPECIALIZED)


def with_layout(layout, mark=""):
    """The first row of a tile is copied in through a pointer, and then read by its indices."""
    return kernel(f"""
        tile = T.alloc_shared((4, 4), "float32")
        T.annotate_layout({{tile: T.Layout((4, 4), lambda i, j: ({layout}))}})
        if tx == 0:
            T.ptx_cp_async(T.access_ptr(tile[0, 0], "w", 4), T.access_ptr(x[0], "r", 4), 4)
        T.ptx_wait_group(0)
        T.sync_threads()
        y[tx] = tile[0, tx % 4]{mark}
    """)


def reduced_tile(reduction, start="0", before="", mark=""):
    """A reduction of 96 elements of a vector of 256, through shared memory."""
    return kernel(
        f"""
        staged, tile = T.alloc_shared((96,), "float32"), T.alloc_fragment((96,), "float32")
        top = T.alloc_fragment((1,), "float32")
        {before}
        T.copy(x[{start}], staged)
        T.copy(staged, tile)
        T.{reduction}(tile, top){mark}
        T.copy(top, y[bx : bx + 1])
        """,
        "3, threads=32",
    )


def specialized(index, mark="", jit=""):
    """A kernel that gets a producer warp group, and whose warps each write one element."""
    body = f"""
        tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.clear(acc)
        for k in T.Pipelined(16, num_stages=2):
            T.copy(x[k * 64, 0], tile)
            T.gemm(tile, tile, acc)
        T.copy(acc, y[0, 0])
        warp = T.get_warp_idx(){mark}
        y[64, {index}] = 1
    """
    return kernel(body, parameters=TILES, jit=jit)


HUGE = "(T.int64(2**32),)"
PADDED, SPREAD = "  # <- padded-reduction", "  # <- whole-buffer-atomic"
RACE, INVALID = "  # <- data-race", "  # <- invalid-operand"
NO_ROOM, NO_CLUSTER = "  # <- shared-memory-limit", "  # <- cluster-limit"
AN_MBARRIER = "done = T.alloc_barrier(128); T.barrier_arrive(done); T.barrier_wait(done, 0)"
RELEASE = 'T.atomic_store(flag[tx % 32], 1, "{}")'.format

# The checks that find these run during lowering, so a slow test lowers them again.
CASES_OF_LOWERING = {
    "minimum_of_a_padded_tile": reduced_tile("reduce_min", "bx * 96", mark=PADDED),
    "minimum_of_tiles_that_fit": reduced_tile("reduce_min", "bx * 80"),
    "sum_of_a_padded_tile": reduced_tile("reduce_sum", "bx * 96"),
    "padding_of_ones_own": reduced_tile(
        "reduce_max", "bx * 96", "T.annotate_safe_value({x: -1e9})"
    ),
    "warp_index_after_specialization": specialized("warp", "  # <- shifted-warp-index"),
    "warp_index_within_its_group": specialized("warp % 4"),
    "warp_index_without_specialization": specialized("warp", jit=UNSPECIALIZED),
    "atomic_of_own_values_on_a_buffer": kernel(f"own = x[tx] * 2\nT.atomic_add(y, own){SPREAD}"),
    "atomic_of_one_value_on_a_buffer": kernel("T.atomic_add(y, x[0])"),
    "atomic_on_a_buffer_by_one_thread": kernel("if tx == 0:\n    T.atomic_add(y, x[tx])"),
    "mbarrier_beyond_shared_memory": shared_floats(227 * 256, extra=AN_MBARRIER, mark=NO_ROOM),
    "mbarrier_within_shared_memory": shared_floats(226 * 256, extra=AN_MBARRIER),
    "all_of_shared_memory": shared_floats(227 * 256),
    "too_much_static_memory": shared_floats(49 * 256, "shared", "sm_80", mark=NO_ROOM),
    "all_static_memory": shared_floats(48 * 256, "shared", "sm_80"),
    "extended_static_memory": shared_floats(64 * 256, "shared", "sm_90a"),
    "cluster_too_large": in_cluster("y[tx] = x[tx]", 32, 32, NO_CLUSTER),
    "cluster_that_does_not_divide_the_grid": in_cluster("y[tx] = x[tx]", 6, 4, NO_CLUSTER),
    "largest_cluster": in_cluster("y[tx] = x[tx]", 32, 16),
}
CASES = {
    **CASES_OF_LOWERING,
    "queue_that_overflows": queue("tx % 2 == 0", 63, "  # <- out-of-bounds"),
    "queue_that_is_just_full": queue("tx % 2 == 0", 64),
    "queue_of_chosen_threads": queue("chosen[tx] > 0", 64),
    "queue_in_a_tensor": kernel(
        """
        places = T.alloc_shared((128,), "float32")
        places[T.atomic_add(count[0], 1, return_prev=True)] = x[tx]
        T.sync_threads()
        y[tx] = places[tx]
        """,
        parameters=f'{VECTORS}, count: T.Tensor((1,), "int32")',
    ),
    "page_times_a_stride_in_32_bits": paged(
        HUGE, "table[bx] * 16384", "start + tx", "  # <- index-overflow"
    ),
    "page_times_a_stride_in_64_bits": paged(
        HUGE, 'T.cast(table[bx], "int64") * 16384', "start + tx"
    ),
    "page_times_rows_in_32_bits": paged((2**25, 128), "table[bx] * 128", "start, tx"),
    "place_within_a_page_in_32_bits": paged(
        HUGE, "table[1] * 128", 'T.cast(table[0], "int64") * 16384 + start + tx'
    ),
    "pages_that_32_bits_reach": paged((2**30,), "table[bx] * 16384", "start + tx"),
    "one_block_clears_and_all_add": kernel(
        f"if bx == 0:\n    y[tx] = 0\nT.atomic_add(y[tx], x[bx * 128 + tx]){RACE}", "2, threads=128"
    ),
    "each_block_clears_what_it_adds_to": kernel(
        "y[bx * 128 + tx] = 0\nT.atomic_add(y[bx * 128 + tx], x[bx * 128 + tx])", "2, threads=128"
    ),
    "all_blocks_only_add": kernel("T.atomic_add(y[tx], x[bx * 128 + tx])", "2, threads=128"),
    "out_idx_names_an_input": kernel("y[tx] = x[tx]", jit="(out_idx=[0])").replace(
        '"float32")):', '"float32")):  # <- unwritten-output'
    ),
    "forgotten_block_offset": kernel("y[bx * 64 + tx] = x[tx]  # <- unread-input", "4, threads=64"),
    "half_an_input_written_twice": kernel("y[bx * 128 + tx] = x[tx]", "2, threads=128"),
    "half_an_input_read_on_purpose": kernel("y[bx * 64 + tx] = x[bx * 64 + tx]", "2, threads=64"),
    "forgotten_loop_offset": tiles_summed("0", "  # <- unread-input"),
    "every_other_tile_read_on_purpose": tiles_summed("k * 32"),
    "pointer_into_a_transposed_layout": with_layout("j, i", "  # <- uninitialized"),
    "pointer_into_a_layout_that_keeps_rows": with_layout("3 - i, j"),
    "wait_all_commits_by_itself": copy_async("T.ptx_wait_group(0)"),
    "wait_that_leaves_a_group": copy_async("T.ptx_commit_group(); T.ptx_wait_group(1)", use=RACE),
    "misaligned_async_copy": copy_async("T.ptx_wait_group(0)", "tx * 4 + 2", copy=INVALID),
    "top_bits_of_a_uint64": lookup("h >> T.uint64(57)"),
    "remainder_of_a_uint64": lookup("h % T.uint64(127)"),
    "quotient_of_a_uint64": lookup("h // T.uint64(3 << 56)"),
    "minimum_of_a_uint64": lookup("T.min(h, T.uint64(127))"),
    "too_many_bits_of_a_uint64": lookup("h >> T.uint64(56)", "  # <- out-of-bounds"),
    "release_and_acquire": handover(RELEASE("release"), "acquire"),
    "release_by_an_update": handover('T.atomic_add(flag[tx], 1, "release")', "acquire"),
    "release_by_a_fence": handover(
        f'T.call_extern("void", "__threadfence"); {RELEASE("relaxed")}', "relaxed"
    ),
    "relaxed_flag": handover(RELEASE("relaxed"), "relaxed", mark=RACE),
    "acquire_that_comes_first_in_the_text": with_hand_syncs(
        """
        line = T.alloc_shared((32,), "float32")
        if tx < 32:
            while T.atomic_load(y[128], "acquire") == 0:
                T.evaluate(0)
            x[tx] = line[tx]
        else:
            line[tx - 32] = x[tx]
            T.atomic_store(y[128], 1, "release")
        """,
        "1, threads=64",
    ),
    "cluster_waits_in_different_places": in_cluster("""
        full = T.alloc_barrier(64)
        T.sync_threads()
        T.cluster_arrive()
        if tx < 64:
            T.cluster_wait()
            T.barrier_arrive(full)
        else:
            T.barrier_wait(full, 0)
            T.cluster_wait()
        y[bx * 128 + tx] = x[bx * 128 + tx]
    """),
    "cluster_wait_without_an_arrival": in_cluster("T.cluster_wait()  # <- deadlock\ny[tx] = x[tx]"),
    "store_before_the_cluster_arrival": exchange_in_cluster("", "T.cluster_arrive()"),
    "store_after_the_cluster_arrival": exchange_in_cluster("T.cluster_arrive()", "", RACE),
    "accumulator_read_after_the_wait": wgmma("T.wgmma_gemm(a, b, c)"),
    "accumulator_read_in_flight": wgmma(f"T.copy(c, y[0, 0]){RACE}"),
    "accumulator_cleared_in_flight": wgmma(f"T.clear(c){RACE}"),
    "register_operand_read_in_flight": wgmma("T.copy(a, y[0, 0])", "T.alloc_fragment"),
    "register_operand_overwritten": wgmma(f"T.clear(a){RACE}", "T.alloc_fragment"),
    "tma_store_awaited_in_full": read_after_tma_store("T.tma_store_wait(0, read=False)"),
    "tma_store_awaited_for_its_reads": read_after_tma_store("T.tma_store_wait(0)", RACE),
    "barrier_of_whole_warps": kernel("T.sync_threads(14 + tx // 64, 64)\ny[tx] = x[tx]"),
    "barrier_of_48_threads": kernel(
        f"if tx < 48:\n    T.sync_threads(3, 48){INVALID}\ny[tx] = x[tx]"
    ),
    "barrier_16": kernel(f"T.sync_threads(15 + tx // 64, 64){INVALID}\ny[tx] = x[tx]"),
    "registers_that_just_fit": register_limits(24, 240),
    "registers_beyond_the_pool": register_limits(40, 240, "  # <- deadlock"),
    "register_count_that_ptx_refuses": register_limits(24, 236, INVALID),
    "shuffle": kernel("y[tx] = T.shfl_xor(x[tx], 16)"),
    "shuffle_with_the_mask_first": kernel(
        f"y[tx] = T.shfl_xor(T.uint32(0xFFFFFFFF), x[tx], 16){INVALID}"
    ),
    "shuffle_of_12_lanes": kernel(f"y[tx] = T.shfl_down(x[tx], 1, width=12){INVALID}"),
    "shuffle_from_an_earlier_segment": kernel("""
        line = T.alloc_shared((16,), "float32")
        if tx < 16:
            line[tx] = x[tx]
        y[tx] = line[T.shfl_xor(tx % 32, 16, width=16)]
    """),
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
    "blocks_store_the_same": kernel("y[tx] = x[tx] * x[128 + tx]", "2, threads=128"),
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
    "dynamic_tail_assumed_away": kernel(
        "T.assume(n % 128 == 0)\ny[bx * 128 + tx] = x[bx * 128 + tx]",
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
