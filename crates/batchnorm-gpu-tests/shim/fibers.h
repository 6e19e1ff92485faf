// A grid of CUDA threads as fibers on one host thread. A fiber runs until it must wait, so a
// missing barrier lets it get as far ahead of the others as it ever could on a GPU.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace fibers {

constexpr unsigned BLOCK_SIZE = 256, WARP_SIZE = 32, STACK_BYTES = 32 << 10;

struct Barrier {
    unsigned arrived = 0, generation = 0;
};

struct Warp {
    Barrier barrier;
    double values[2][WARP_SIZE];
};

struct Block;

struct Fiber {
    jmp_buf resume;
    std::unique_ptr<char[]> stack;
    Block* block;
    unsigned index;
    // It cannot go on while this barrier is in this generation.
    const Barrier* barrier;
    unsigned generation;
    bool done;
};

struct Block {
    unsigned index, running = 0;
    Fiber fibers[BLOCK_SIZE];
    Warp warps[BLOCK_SIZE / WARP_SIZE];
    Barrier barrier;
    bool votes[2];
    std::vector<char> shared;
};

// Which of the threads that could run does.
enum Order : unsigned {
    // The last blocks and threads go first.
    REVERSED = 1,
    // Blocks take turns at every barrier. Otherwise each runs until it must wait for another.
    FAIR = 2,
};

inline std::vector<std::unique_ptr<Block>> blocks;
inline Fiber* current;
inline jmp_buf scheduler;
inline void (*body)();
inline const char* fault;
inline bool paused;

inline void yield() {
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Ends the launch.
[[noreturn]] inline void fail(const char* why) {
    fault = why;
    _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, unsigned threads) {
    if (++barrier.arrived == threads) {
        barrier = {0, barrier.generation + 1};
        return;
    }
    current->barrier = &barrier;
    current->generation = barrier.generation;
    yield();
}

inline void fiber_main() {
    while (true) {
        yield();
        body();
        current->done = true;
        --current->block->running;
    }
}

inline void create(Fiber& fiber) {
    fiber.stack.reset(new char[STACK_BYTES]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    current = &fiber;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a fiber until it yields. Returns whether it did more than poll.
inline bool advance(Fiber& fiber) {
    if (fault || fiber.done || (fiber.barrier && fiber.barrier->generation == fiber.generation)) {
        return false;
    }
    const bool was_polling = fiber.barrier == nullptr;
    fiber.barrier = nullptr;
    current = &fiber;
    paused = false;
    if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
    return !(paused && was_polling);
}

// Runs each warp as far as it can go by itself.
inline bool advance(Block& block, unsigned order) {
    const unsigned flip = order & REVERSED ? BLOCK_SIZE - 1 : 0;
    bool progress = false;
    for (unsigned first = 0; first < BLOCK_SIZE; first += WARP_SIZE) {
        for (bool moved = true; moved; progress |= moved) {
            moved = false;
            for (unsigned i = first; i < first + WARP_SIZE; ++i) {
                moved |= advance(block.fibers[i ^ flip]);
            }
        }
    }
    return progress;
}

inline void start(Block& block, unsigned index, size_t shared_bytes) {
    block.index = index;
    block.running = BLOCK_SIZE;
    // Every float and double in it is NaN.
    block.shared.assign(shared_bytes, char(0xff));
    for (unsigned i = 0; i < BLOCK_SIZE; ++i) {
        Fiber& fiber = block.fibers[i];
        if (!fiber.stack) create(fiber);
        fiber.block = &block;
        fiber.index = i;
        fiber.barrier = nullptr;
        fiber.done = false;
    }
}

// Runs `count` blocks, `at_once` at a time. Returns what went wrong, or null.
inline const char* run(unsigned count, unsigned at_once, size_t shared_bytes, unsigned order) {
    fault = nullptr;
    while (blocks.size() < at_once) blocks.push_back(std::make_unique<Block>());
    for (unsigned first = 0; first < count && !fault; first += at_once) {
        for (unsigned i = 0; i < at_once; ++i) {
            start(*blocks[i], order & REVERSED ? count - 1 - (first + i) : first + i, shared_bytes);
        }
        for (bool running = true; running && !fault;) {
            bool progress = running = false;
            for (unsigned i = 0; i < at_once; ++i) {
                while (blocks[i]->running > 0 && advance(*blocks[i], order)) {
                    progress = true;
                    if (order & FAIR) break;
                }
                running |= blocks[i]->running > 0;
            }
            if (running && !progress && !fault) fault = "its threads wait for each other for ever";
        }
    }
    // Fibers that were stopped half-way cannot be used again.
    if (fault) blocks.clear();
    return fault;
}

}  // namespace fibers
