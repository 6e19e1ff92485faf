// What the host tells the kernel. `src/params.rs` mirrors the structs and documents their fields.
//
// These macros choose a variant, as `src/variant.rs` describes: DTYPE, LANES, MIXED, UNIFORM,
// BACKWARD, REDUCES, ACTIVATION, RESIDUAL, GATES, BATCH and BLOCKS. In the emulator they are
// variables, so that one build serves every variant: never use them where C++ needs a constant.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { F32, F64, F16, BF16 };
enum { IDENTITY, RELU, RELU6, LEAKY_RELU, SILU };
enum Tensor { X, ADDEND, Y, DY, DX, DADDEND, TENSORS };
enum SavedArray { SAVED_MEAN, SAVED_REMAINDER, SAVED_VARIANCE, SAVED_INVERSE };

enum Flag {
    FROZEN = 1,
    ADD_TO_DX = 2,
    ADD_TO_DADDEND = 4,
    ADD_TO_DSCALE = 8,
    ADD_TO_DSHIFT = 16,
    UNBIASED = 32,
    GIVEN_IS_UNBIASED = 64,
    TWO_STAGES = 128,
};

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int MAX_LANES = 8;
constexpr int MAX_BATCH = 16;
constexpr int MAX_AXES = 7;

template <class T> struct alignas(2 * sizeof(T)) Pair {
    T first, second;
};

struct Moments {
    double count, mean, remainder, variance;
};

struct GradSums {
    double count, dshift, dscale;
};

struct Axis {
    u64 size, magic, shift, strides[TENSORS];
};

struct Walk {
    u64 channels, groups, positions;
    u32 group, span, width, rows, crew, team, teams, steps, kept_steps, axis_count;
    u32 slots_at, stash_at;
    u64 channel_strides[TENSORS];
    u32 block_shifts[TENSORS];
    Axis axes[MAX_AXES];
};

struct Addresses {
    char* tensors[TENSORS];
    char *scale, *shift, *mean, *variance, *saved;
    Moments* moments;
    GradSums* sums;
    char *dscale, *dshift, *running[2], *updated[2];
    u64 *batches, *batches_before;
    u8* gates;
    u32* arrivals;
    Pair<double>* partials;
};

struct Params {
    Addresses to;
    double count, shrink, epsilon, slope, weight;
    u64 flags;
    Walk walk;
};
