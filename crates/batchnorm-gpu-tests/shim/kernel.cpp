// The real kernel source, for the CPU.

#include <cstdlib>

#include "platform.h"

#include "generated.cuh"

#define DECLARE(name) static int name;
FOR_VARIANT_MACROS(DECLARE)

// In the order in which `nvrtc.rs` joins them.
#include "elements.cuh"
#include "activations.cuh"
#include "mask.cuh"
#include "channel.cuh"
#include "steps.cuh"
#include "offsets.cuh"
#include "pivot.cuh"
#include "team.cuh"
#include "tile.cuh"
#include "sweeps.cuh"
#include "general.cuh"
#include "pipeline.cuh"
#include "kernel.cuh"

static_assert(WARP == fibers::WARP_SIZE);

// `emulator/kernel.rs` documents it.
struct Grid {
    const char *options, *entry;
    const Params* params;
    const Range* allocations;
    size_t allocation_count;
    fibers::Shape shape;
};

extern "C" size_t params_bytes() { return sizeof(Params); }

extern "C" const char* emulate(const Grid* grid, uint64_t* loads) {
#define READ(name) name = atoi(strstr(grid->options, "-D" #name "=") + sizeof("-D" #name));
    FOR_VARIANT_MACROS(READ)
    first_allocation = grid->allocations;
    end_of_allocations = grid->allocations + grid->allocation_count;
    static Params params;
    std::memcpy(&params, grid->params, sizeof params);
    fibers::body = [] { batchnorm(params); };
    if (strcmp(grid->entry, "pack_mask") == 0) fibers::body = [] { pack_mask(params); };
    tensor_loads = 0;
    const char* fault = fibers::run(grid->shape);
    *loads = tensor_loads;
    return fault;
}
