// The memory that the kernel shares with the host. `src/layout.rs` has the same types and explains their fields, and a
// test compares the two files field by field.
#pragma once
#include "machine.cuh"

constexpr u32 THREADS = 512;
constexpr u32 SHARED_BYTES = 64 << 10;
constexpr u32 STAGED_PROGRAM_WORDS = 1024;
constexpr u32 SLOTS = 4;
constexpr u32 MAX_CHANNELS = 256;
constexpr u32 MAX_LANES = 8;
constexpr u32 MAX_OP_QUEUES = 512;
constexpr u32 MAX_OPERANDS = 96;
constexpr u32 HISTORY = 16;
constexpr u32 NAME_BITS = 24;
constexpr u32 NEED_BITS = 44;
constexpr u32 NO_BLOCK = ~0u;

// A slot's header: stamp, whether the data is lent, its length in grains, and the call's fingerprint.
constexpr u64 STAMP_MASK = 3;
constexpr u64 LENT = 4;
constexpr u32 LENGTH_SHIFT = 3;
constexpr u32 LENGTH_GRAIN = 256;
constexpr u32 FINGERPRINT_SHIFT = 20;

enum Protocol : u8 { LL, LL128, SIMPLE };
enum Form : u8 { RAW, WIDE, FINAL };
enum Place : u8 { INPUT, OUTPUT, SCRATCH, LINK };
enum Type : u8 { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, F8E4M3, F8E5M2 };
enum Operation : u8 { SUM, PRODUCT, MIN, MAX, AVERAGE, PREMUL_SUM, AND, OR, XOR };
enum Trait : u8 { NEAR = 1, LINES = 2, PROXIED = 4 };
enum Fault : u64 { STRAY = 1, REVOKED = 2, OVERRUN = 3 };
enum Verdict : u64 { HOLD, RELEASE, TRAP };

struct Signals {
    u64 headers[SLOTS];
    u64 credit;
    u64 wanted;
    u64 revoked;
    u64 proxied;
    u64 addresses[SLOTS];
    u64 padding[4];
};

struct Link {
    Signals* heard;
    Signals* told;
    char* slots;
    u64* counts;
    u32 slot_stride;
    u32 channel_stride;
    u32 id;
    u16 first_channel;
    u8 depth;
    u8 traits;
};

struct Operand {
    u32 index;
    i32 step;
    Place place;
    u8 kind;
    u8 may_lend;
    u8 padding[5];
};

struct Need {
    u32 per_segment;
    i32 moves;
    i32 step;
    u16 counter;
    u16 trails;
};

struct Move {
    u32 operands;
    u32 needs;
    u32 call;
    u32 repeats;
    u32 block;
    i32 block_step;
    u16 sources;
    u16 destinations;
    u16 need_count;
    u8 lane;
    u8 settles;
};

struct OpQueue {
    u32 moves;
    u32 move_count;
};

struct Call {
    char* input;
    char* output;
    u64 total;
    u64 length;
    u64 fingerprint;
    u64 scale;
    const char* scale_at;
    u32 share;
    u32 turns;
    u32 channels;
    u32 divisor;
    u16 first_channel;
    Type data_type;
    Operation operation;
    Protocol protocol;
    u8 narrow_shift;
    u8 wide_shift;
    u8 scratch_shift;
    Form forms[5];
    u8 padding[3];
};

struct Item {
    const u64* program;
    u32 program_words;
    u32 op_queues;
    u32 links;
    u32 segments;
    u32 in_flight;
    u32 cells;
    u32 padding;
    u32 name;
    Call call;
};

struct Stall {
    u64 token;
    u64 record;
    u64 op_queues;
    u64 beats;
};

struct Report {
    u64 abort;
    u64 gate;
    u64 verdict;
    u64 padding[13];
    u64 finished_launch;
    u64 finished_replays;
    u64 finished_call;
    u64 failed_launch;
    u64 fault;
    u64 fault_record;
    u64 fault_headers[2];
    u64 history[HISTORY];
    Stall stalls[MAX_CHANNELS];
    u64 waits[MAX_OP_QUEUES];
};

struct State {
    u64 sequence;
    u64 runs;
    u64 replays;
    u64 fingerprints;
    u64 mirrored;
    u32 entered;
    u32 left;
    u32 is_done;
    u32 faulted;
};

struct Cursor {
    u32 segment;
    u32 entry;
    u32 repeat;
    u32 turn;
    u32 done;
};

struct Progress {
    u32 item;
    u32 open;
    u32 lanes[MAX_LANES];
    Cursor op_queues[MAX_OP_QUEUES];
};

struct Context {
    Report* report;
    State* state;
    char* scratch;
    Progress* saved;
    Signals* inbox;
    Signals* outbox;
    Signals* heard;
    Signals* told;
    u32 scratch_bytes;
    u32 line_bytes;
    u32 mirrored;
    u16 channels;
    u8 is_gated;
    u8 rotates;
};

struct Launch {
    Context context;
    Item first;
    const Item* rest;
    u64 id;
    u64 fingerprints;
    u32 items;
    u32 collectives;
    u32 first_channel;
    u16 resumes;
    u16 is_last;
};
