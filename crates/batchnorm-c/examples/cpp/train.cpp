// One training step of a residual block's batch norm, as a framework would run it: channels last, on
// its own threads, and in its own memory. It checks the results against the formulas.

#include <batchnorm.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int64_t BATCH = 8, SIDE = 28, CHANNELS = 64, COUNT = BATCH * SIDE * SIDE;

void check(batchnorm_status status) {
    if (status != BATCHNORM_STATUS_OK) throw std::runtime_error(batchnorm_last_error());
}

struct Tensor {
    std::vector<int64_t> shape;
    std::vector<float> values;
    DLTensor dl{};

    explicit Tensor(std::vector<int64_t> dims) : shape(std::move(dims)) {
        static std::mt19937 engine;
        size_t size = 1;
        for (int64_t dim : shape) size *= dim;
        while (values.size() < size) values.push_back(std::normal_distribution<float>()(engine));
        dl = {values.data(), {kDLCPU, 0}, int(shape.size()), {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
    }
    Tensor(const Tensor &) = delete;
};

// A real pool would keep its threads.
struct Pool {
    size_t runs = 0;

    static size_t workers(void *) noexcept { return 2; }

    static void run(void *state, size_t workers, batchnorm_work work, const void *job) noexcept {
        ++static_cast<Pool *>(state)->runs;
        std::vector<std::thread> threads;
        for (size_t worker = 1; worker < workers; ++worker) threads.emplace_back(work, job, worker);
        work(job, 0);
        for (std::thread &thread : threads) thread.join();
    }
};

batchnorm_memory lend(std::vector<char> &memory, size_t bytes) {
    memory.resize(bytes);
    return {memory.data(), bytes};
}

void expect(const char *name, double actual, double expected, double size = 10) {
    if (!(std::abs(actual - expected) <= 1e-5 * size)) {
        throw std::runtime_error(name + (" is " + std::to_string(actual)) + ", not " +
                                 std::to_string(expected));
    }
}

void train() {
    const std::vector<int64_t> shape{BATCH, SIDE, SIDE, CHANNELS}, channels{CHANNELS};
    Tensor x(shape), residual(shape), y(shape), dy(shape), dx(shape), dresidual(shape);
    Tensor scale(channels), shift(channels), dscale(channels), dshift(channels);

    Pool pool;
    const batchnorm_thread_pool threads{&pool, Pool::workers, Pool::run};
    batchnorm_context *context;
    check(batchnorm_context_create("native", &threads, &context));
    const std::unique_ptr<batchnorm_context, void (*)(batchnorm_context *)> owner(
        context, batchnorm_context_destroy);

    batchnorm_record record;
    batchnorm_args args = batchnorm_default_args();
    args.x = &x.dl;
    args.channel_axis = -1;
    args.y = &y.dl;
    args.scale = &scale.dl;
    args.shift = &shift.dl;
    args.residual = &residual.dl;
    args.activation = "relu";
    args.record = &record;

    std::vector<char> saved, workspace, scratch;
    batchnorm_sizes sizes;
    check(batchnorm_query_sizes(context, BATCHNORM_PASS_FORWARD, &args, &sizes));
    args.saved = lend(saved, sizes.saved);
    args.workspace = lend(workspace, sizes.workspace);
    args.scratch = lend(scratch, sizes.scratch);
    check(batchnorm_forward(context, &args));

    args.dy = &dy.dl;
    args.dx = &dx.dl;
    args.dresidual = &dresidual.dl;
    args.dscale = &dscale.dl;
    args.dshift = &dshift.dl;
    check(batchnorm_query_sizes(context, BATCHNORM_PASS_BACKWARD, &args, &sizes));
    args.scratch = lend(scratch, sizes.scratch);
    check(batchnorm_backward(context, &args));
    if (pool.runs == 0) throw std::runtime_error("the pool was not used");

    for (int64_t c = 0; c < CHANNELS; ++c) {
        const auto mean_of = [&](auto term) {
            double sum = 0;
            for (int64_t i = c; i < COUNT * CHANNELS; i += CHANNELS) sum += term(i);
            return sum / COUNT;
        };
        const double mean = mean_of([&](int64_t i) { return x.values[i]; });
        const double variance = mean_of([&](int64_t i) { return std::pow(x.values[i] - mean, 2); });
        const double inverse = 1 / std::sqrt(variance + args.epsilon);
        const auto normalized = [&](int64_t i) { return (x.values[i] - mean) * inverse; };
        const auto g = [&](int64_t i) { return y.values[i] > 0 ? dy.values[i] : 0.0; };
        const double offset = mean_of(g);
        const double slope = mean_of([&](int64_t i) { return g(i) * normalized(i); });
        expect("dshift", dshift.values[c], offset * COUNT, COUNT);
        expect("dscale", dscale.values[c], slope * COUNT, COUNT);
        for (int64_t i = c; i < COUNT * CHANNELS; i += CHANNELS) {
            const double z = scale.values[c] * normalized(i) + shift.values[c] + residual.values[i];
            expect("y", y.values[i], std::fmax(z, 0));
            expect("dresidual", dresidual.values[i], g(i));
            expect("dx", dx.values[i],
                   scale.values[c] * inverse * (g(i) - offset - normalized(i) * slope));
        }
    }
}

}  // namespace

int main() try {
    train();
    std::puts("batchnorm trained on the program's own threads");
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
