// The real kernel source, for the CPU.

#include "platform.h"

// What NVRTC gets as macros. `Grid::definitions` has them in this order.
static int DTYPE, LANES, MIXED, UNIFORM, BACKWARD, REDUCES, ACTIVATION, RESIDUAL, GATES, BATCH;

#include "params.cuh"
// In the order in which `compile.rs` joins them.
#include "elements.cuh"
#include "channel.cuh"
#include "tile.cuh"
#include "reduce.cuh"
#include "steps.cuh"
#include "passes.cuh"

static_assert(THREADS == fibers::BLOCK_SIZE && WARP == fibers::WARP_SIZE);

// `emulator/kernel.rs` documents it.
struct Grid {
    const int* definitions;
    const Params* params;
    const Range* allocations;
    size_t allocation_count;
    unsigned blocks, blocks_at_once, shared_bytes, order;
};

extern "C" size_t params_bytes() { return sizeof(Params); }

extern "C" const char* emulate(const Grid* grid) {
    const int* value = grid->definitions;
    for (int* name : {&DTYPE, &LANES, &MIXED, &UNIFORM, &BACKWARD, &REDUCES, &ACTIVATION, &RESIDUAL,
                      &GATES, &BATCH}) {
        *name = *value++;
    }
    first_allocation = grid->allocations;
    end_of_allocations = grid->allocations + grid->allocation_count;
    static Params params;
    std::memcpy(&params, grid->params, sizeof params);
    fibers::body = [] { batchnorm(params); };
    return fibers::run(grid->blocks, grid->blocks_at_once, grid->shared_bytes, grid->order);
}
