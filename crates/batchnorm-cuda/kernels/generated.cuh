// Made by `src/generate.rs` from `src/abi.rs`, which documents it. Do not edit it.

// The macros that choose a variant, as `src/plan/variant.rs` describes. In the emulator they
// are variables, so that one build serves all: never use them where C++ needs a constant.
#define FOR_VARIANT_MACROS(EACH) \
    EACH(DTYPE) \
    EACH(LANES) \
    EACH(MIXED) \
    EACH(RAGGED) \
    EACH(UNIFORM) \
    EACH(BACKWARD) \
    EACH(REDUCES) \
    EACH(ACTIVATION) \
    EACH(DERIVATIVE) \
    EACH(ADDS_RESIDUAL) \
    EACH(RELU_MASK) \
    EACH(MASKED) \
    EACH(PIPELINE) \
    EACH(WRITES_DRESIDUAL) \
    EACH(UNROLLED) \
    EACH(THREADS) \
    EACH(BLOCKS)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr int VECTOR_BYTES = 16;
constexpr int MAX_UNROLLED = 16;
constexpr int CHANNEL_BYTES = 80;
constexpr int COEFFICIENTS_BYTES = 32;
constexpr int LINE_BYTES = 128;
constexpr int MOST_PIPELINED = 2048;
constexpr int MAX_LANES = 8;

enum DType {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    BF16 = 3,
};

enum Activation {
    IDENTITY = 0,
    RELU = 1,
    RELU6 = 2,
    LEAKY_RELU = 3,
    SILU = 4,
    HARDSWISH = 5,
    GELU = 6,
    GELU_TANH = 7,
    MISH = 8,
};

enum Derivative {
    ONE = 0,
    FROM_OUTPUT = 1,
    FROM_INPUT = 2,
};

enum Tensor {
    X = 0,
    RESIDUAL = 1,
    Y = 2,
    DY = 3,
    DX = 4,
    DRESIDUAL = 5,
};

enum SavedArray {
    SAVED_MEAN = 0,
    SAVED_REMAINDER = 1,
    SAVED_VARIANCE = 2,
    SAVED_INVERSE = 3,
};

enum Flag {
    FROZEN = 1,
    ADD_TO_DX = 2,
    ADD_TO_DRESIDUAL = 4,
    ADD_TO_DSCALE = 8,
    ADD_TO_DSHIFT = 16,
    UNBIASED = 32,
    GIVEN_IS_UNBIASED = 64,
    TWO_STAGES = 128,
};

struct Moments {
    double count;
    double mean;
    double remainder;
    double variance;
};
static_assert(sizeof(Moments) == 32);

struct GradSums {
    double count;
    double dshift;
    double dscale;
};
static_assert(sizeof(GradSums) == 24);

struct Axis {
    u64 size;
    u64 magic;
    u64 shift;
    u64 strides[6];
};
static_assert(sizeof(Axis) == 72);

struct Walk {
    u64 channels;
    u64 channel_blocks;
    u64 positions;
    u32 block_channels;
    u32 span;
    u32 width;
    u32 rows;
    u32 sub_warp;
    u32 team;
    u32 teams;
    u32 iterations;
    u32 kept;
    u32 axis_count;
    u32 plane;
    u32 pitch;
    u32 gap;
    u32 relu_mask_pitch;
    u32 coefficients_at;
    u32 warp_sums_at;
    u32 slots_at;
    u32 stash_at;
    u64 channel_strides[6];
    u32 blocking_shifts[6];
    Axis axes[7];
};
static_assert(sizeof(Walk) == 672);

struct Validity {
    double count;
    u64 last;
};
static_assert(sizeof(Validity) == 16);

struct Addresses {
    char *tensors[6];
    char *scale;
    char *shift;
    char *mean;
    char *variance;
    char *inverse_deviation;
    char *saved;
    Moments *moments;
    GradSums *sums;
    char *dscale;
    char *dshift;
    char *running[2];
    char *updated[2];
    u64 *batches;
    u8 *mask;
    u64 *lengths;
    u8 *workspace;
    u64 *batches_before;
    Validity *validity;
    u32 *arrivals;
    double *partials;
    u8 *valid_bits;
};
static_assert(sizeof(Addresses) == 232);

struct Params {
    Addresses to;
    double count;
    double shrink;
    double epsilon;
    double slope;
    double weight;
    u64 flags;
    u64 ranks;
    u64 line;
    u64 sample_positions;
    Walk walk;
};
static_assert(sizeof(Params) == 976);
