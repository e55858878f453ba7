// The kernel: each block runs its channel of every work item in turn, and the last block to leave tells the host.
#include "scheduler.cuh"

INLINE void copy_words(u64* to, const u64* from, u32 words) {
    ROLLED for (u32 at = threadIdx.x; at < words; at += THREADS) to[at] = from[at];
}

INLINE void mirror(Signals* to, const Signals* from, u32 count) {
    ROLLED for (u32 at = threadIdx.x; at < count * MIRRORED; at += THREADS) {
        u32 link = at / MIRRORED, word = at % MIRRORED;
        store_relaxed((u64*)&to[link] + word, load_acquire((const u64*)&from[link] + word));
    }
}

// Adds to `counter` for the whole block, and returns the sum.
INLINE u32 draw(Shared& shared, u32* counter, u32 amount) {
    if (threadIdx.x == 0) shared.ticket = atomicAdd(counter, amount) + amount;
    __syncthreads();
    return shared.ticket;
}

// Gated blocks must all hear the same, so the first to start takes a copy of what has come in.
INLINE void freeze_signals(const Context& context, Shared& shared) {
    State& state = *context.state;
    if (draw(shared, &state.entered, 1) == 1) {
        mirror(context.heard, context.inbox, context.mirrored);
        __syncthreads();
        if (threadIdx.x == 0) fence(true), store_relaxed(&state.mirrored, 1);
    }
    while (threadIdx.x == 0 && !load_acquire(&state.mirrored)) relax();
    __syncthreads();
}

// Tells the readers of this block's lent buffers not to trust them.
INLINE void revoke(const Block& block) {
    ROLLED for (u32 strand = threadIdx.x; strand < block.shared.item.strands; strand += THREADS) {
        ROLLED for (u32 at = 0; at < block.strand(strand).move_count; at++) {
            const Move& move = block.at<Move>(block.strand(strand).moves)[at];
            ROLLED for (u32 to = 0; move.settles && to < move.destinations; to++) {
                const Link& link = *block.at<Link>(block.at<Operand>(move.operands)[to].index);
                store_relaxed(&link.told[block.channel()].revoked, 1);
            }
        }
    }
}

INLINE Outcome run_items(const Launch& launch, Shared& shared) {
    const Context& context = launch.context;
    Progress& progress = context.is_gated ? context.saved[blockIdx.x] : shared.progress;
    const u64 sequence = context.state->sequence;
    bool resumes = launch.resumes;
    Tally tally = {};
    if (threadIdx.x < 3) shared.picks[threadIdx.x] = NOBODY;
    for (u32 index = resumes ? progress.item : 0; index < launch.items; index++, resumes = false) {
        const Item* given = index == 0 ? &launch.first : &launch.rest[index - 1];
        Item& item = shared.item;
        __syncthreads();
        copy_words((u64*)&item, (const u64*)given, sizeof(Item) / 8);
        __syncthreads();
        bool fits = item.program_words <= PROGRAM_WORDS;
        const char* program = (const char*)(fits ? shared.program : item.program);
        const Block block = {context, shared, progress, program, item.ordinal ? sequence + item.ordinal : 0};
        if (!block.has_part_in(item.call)) continue;

        // These three reads all cross to the host or the caller's memory, so different warps make them side by side.
        bool is_aborted = threadIdx.x == THREADS - 1 && load_relaxed(&context.report->abort);
        if (fits) copy_words(shared.program, item.program, item.program_words);
        if (threadIdx.x == THREADS / 2 && item.call.scale_at) {
            ROLLED for (u32 at = 0; at < 1u << item.call.narrow_shift; at++) ((char*)&item.call.scale)[at] = item.call.scale_at[at];
        }
        if (!resumes && threadIdx.x == 0) {
            progress.item = index, progress.open = item.strands;
            for (u32& lane : progress.lanes) lane = 0;
            if (blockIdx.x == 0 && block.sequence) {
                store_relaxed(&context.report->history[block.sequence % HISTORY], block.record());
            }
        }
        if (__syncthreads_or(is_aborted)) return ABORTED;
        ROLLED for (u32 strand = threadIdx.x; !resumes && strand < item.strands; strand += THREADS) seek(block, strand, {});
        __syncthreads();

        Outcome outcome = run_item(block, tally);
        if (outcome == ABORTED) revoke(block);
        if (outcome != DONE) return outcome;
    }
    return DONE;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) tutti_run(const __grid_constant__ Launch launch) {
    SHARED(Shared, shared);
    const Context& context = launch.context;
    State& state = *context.state;
    Report& report = *context.report;
    // The host queues as many passes as a gated launch could need.
    if (launch.resumes && state.is_done) return;
    if (context.is_gated) freeze_signals(context, shared);

    Outcome outcome = run_items(launch, shared);

    __syncthreads();
    if (threadIdx.x == 0 && (gridDim.x > 1 || context.is_relayed)) fence(!context.is_relayed);
    if (gridDim.x > 1) {
        // The high half counts the blocks that gave up, for one is enough to spoil the launch.
        u32 left = draw(shared, &state.left, outcome == ABORTED ? 1 << 16 | 1 : 1);
        if (u16(left) != gridDim.x) return;
        if (left >> 16) outcome = ABORTED;
    }
    if (context.is_gated && outcome != ABORTED) {
        fence(false);
        mirror(context.outbox, context.told, context.mirrored);
        __syncthreads();
    }
    if (threadIdx.x != 0) return;
    if (context.is_relayed) fence(false);
    if (outcome == BLOCKED && launch.is_last) raise_fault(report, OVERRUN), outcome = ABORTED;
    state.runs++, state.entered = state.left = 0, state.mirrored = 0, state.is_done = outcome != BLOCKED;
    if (outcome == BLOCKED) return store_relaxed(&report.gate, 0), fence(false);
    state.sequence += launch.collectives;
    if (outcome == DONE) store_relaxed(&report.finished_call, state.sequence);
    if (launch.id) store_relaxed(&report.finished_launch, launch.id);
}

// For benchmarks to compare with.
extern "C" __global__ void tutti_nothing() {}
