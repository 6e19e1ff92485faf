// A grid of CUDA threads as fibers on one host thread. A fiber runs until it must wait, so a
// missing barrier lets it get as far ahead of the others as it ever could on a GPU.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <random>
#include <vector>

namespace fibers {

constexpr unsigned MOST_THREADS = 512, WARP_SIZE = 32, STACK_BYTES = 32 << 10;

struct Barrier {
    unsigned arrived = 0, generation = 0;
};

struct Warp {
    Barrier barrier;
    double values[2][WARP_SIZE];
};

// A copy into shared memory that has started and not arrived.
struct Copy {
    void* to;
    const void* from;
    unsigned bytes, stage;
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
    // Nor before this round of the blocks.
    uint64_t resumes_in;
    bool done;
    std::deque<Copy> copies;
    // How many stages of copies it has closed.
    unsigned stages;
};

struct Block {
    unsigned index, running = 0;
    Fiber fibers[MOST_THREADS];
    Warp warps[MOST_THREADS / WARP_SIZE];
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
    // Blocks and warps are passed over at random, some blocks far more often than others.
    STARVING = 4,
    // Copies arrive as they start. Otherwise they arrive only when they are waited for.
    EARLY_COPIES = 8,
};

struct Shape {
    unsigned blocks, blocks_at_once, threads, shared_bytes, order;
};

inline Shape shape;
inline uint64_t round;
inline std::minstd_rand dice;
inline std::vector<std::unique_ptr<Block>> blocks;
inline Fiber* current;
inline jmp_buf scheduler;
inline void (*body)();
inline const char* fault;
// Whether the fiber that ran last stopped to poll, and whether it posted anything.
inline bool paused, posted;

inline void yield() {
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Lets the other blocks run before this thread goes on.
inline void stand_aside() {
    posted = true;
    current->resumes_in = round + 1;
    yield();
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
        if (!current->copies.empty()) fail("it ended with copies under way");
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
    const bool waits = fiber.barrier && fiber.barrier->generation == fiber.generation;
    if (fault || fiber.done || waits || round < fiber.resumes_in) return false;
    const bool was_polling = fiber.barrier == nullptr;
    fiber.barrier = nullptr;
    current = &fiber;
    paused = posted = false;
    if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
    return posted || !(paused && was_polling);
}

// Whether to leave something for later. The odds of that are `odds` to 1.
inline bool passes_over(unsigned odds) { return shape.order & STARVING && dice() % (odds + 1) > 0; }

// Runs each warp as far as it can go by itself.
inline bool advance(Block& block, bool choosy) {
    const unsigned flip = shape.order & REVERSED ? shape.threads - 1 : 0;
    bool progress = false;
    for (unsigned first = 0; first < shape.threads; first += WARP_SIZE) {
        if (choosy && passes_over(1)) continue;
        for (bool moved = true; moved; progress |= moved) {
            moved = false;
            for (unsigned i = first; i < first + WARP_SIZE; ++i) {
                moved |= advance(block.fibers[i ^ flip]);
            }
        }
    }
    return progress;
}

inline void start(Block& block, unsigned index) {
    block.index = index;
    block.running = shape.threads;
    // Every float and double in it is NaN.
    block.shared.assign(shape.shared_bytes, char(0xff));
    for (unsigned i = 0; i < shape.threads; ++i) {
        Fiber& fiber = block.fibers[i];
        if (!fiber.stack) create(fiber);
        fiber.block = &block;
        fiber.index = i;
        fiber.barrier = nullptr;
        fiber.done = false;
        fiber.stages = 0;
    }
}

// Runs the blocks that are on the GPU to their end.
inline void run_resident() {
    // After a round in which nothing moved, none is passed over, so that a deadlock shows.
    for (bool running = true, choosy = true; running && !fault;) {
        bool progress = running = false;
        ++round;
        for (unsigned i = 0; i < shape.blocks_at_once; ++i) {
            Block& block = *blocks[i];
            const bool waits = choosy && passes_over(i % 3 == 1 ? 15 : 0);
            while (!waits && block.running > 0 && advance(block, choosy)) {
                progress = true;
                if (shape.order & FAIR) break;
            }
            running |= block.running > 0;
        }
        if (running && !progress && !choosy && !fault)
            fault = "its threads wait for each other for ever";
        choosy = progress;
    }
}

// Returns what went wrong, or null.
inline const char* run(Shape launched) {
    shape = launched;
    fault = nullptr;
    dice.seed(shape.blocks + shape.order);
    while (blocks.size() < shape.blocks_at_once) blocks.push_back(std::make_unique<Block>());
    for (unsigned first = 0; first < shape.blocks && !fault; first += shape.blocks_at_once) {
        for (unsigned i = 0; i < shape.blocks_at_once; ++i) {
            start(*blocks[i], shape.order & REVERSED ? shape.blocks - 1 - (first + i) : first + i);
        }
        run_resident();
    }
    // Fibers that were stopped half-way cannot be used again.
    if (fault) blocks.clear();
    return fault;
}

}  // namespace fibers
