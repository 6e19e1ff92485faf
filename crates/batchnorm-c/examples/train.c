// One training step with a ReLU, on a batch of 4 values in one channel. It checks its results.
//
//     cc train.c $(pkg-config --cflags --libs batchnorm) -lm

#include <batchnorm.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void check(batchnorm_status status) {
    if (status != BATCHNORM_STATUS_OK) {
        fprintf(stderr, "batchnorm: %s\n", batchnorm_last_error());
        exit(EXIT_FAILURE);
    }
}

// With no strides, a tensor is row-major.
static DLTensor tensor(float *data, int ndim, int64_t *shape) {
    return (DLTensor){
        .data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

static void expect(const char *name, const float *actual, const double *expected, int count) {
    for (int i = 0; i < count; ++i) {
        if (!(fabs(actual[i] - expected[i]) < 1e-5)) {
            fprintf(stderr, "%s[%d] is %f, not %f\n", name, i, actual[i], expected[i]);
            exit(EXIT_FAILURE);
        }
    }
}

int main(void) {
    int64_t shape[] = {4, 1}, channels[] = {1};
    float x[] = {1, 2, 3, 8}, y[4], dy[] = {1, 2, 4, -3}, dx[4];
    float scale = 2, shift = 1.5f, mean = 0, variance = 1, dscale, dshift;
    DLTensor large[] = {tensor(x, 2, shape), tensor(y, 2, shape), tensor(dy, 2, shape),
                        tensor(dx, 2, shape)};
    DLTensor small[] = {tensor(&scale, 1, channels),  tensor(&shift, 1, channels),
                        tensor(&mean, 1, channels),   tensor(&variance, 1, channels),
                        tensor(&dscale, 1, channels), tensor(&dshift, 1, channels)};

    batchnorm_context *context;
    check(batchnorm_context_create(NULL, NULL, &context));

    batchnorm_record record;
    batchnorm_args args = batchnorm_default_args();
    args.x = &large[0];
    args.y = &large[1];
    args.scale = &small[0];
    args.shift = &small[1];
    args.running_mean = &small[2];
    args.running_variance = &small[3];
    args.activation = "relu";
    args.record = &record;

    batchnorm_sizes sizes;
    check(batchnorm_query_sizes(context, BATCHNORM_PASS_FORWARD, &args, &sizes));
    args.saved = (batchnorm_memory){malloc(sizes.saved), sizes.saved};
    check(batchnorm_forward(context, &args));

    args.dy = &large[2];
    args.dx = &large[3];
    args.dscale = &small[4];
    args.dshift = &small[5];
    check(batchnorm_backward(context, &args));

    // PyTorch's results.
    expect("y", y, (double[]){0, 0.3858287, 1.12861, 4.842514}, 4);
    expect("dx", dx, (double[]){-1.741691, 0.2177126, 2.177117, -0.6531378}, 4);
    expect("the rest", (float[]){dscale, dshift, mean, variance},
           (double[]){-6.870723, 3, 0.35, 1.866667}, 4);

    // A backward call that differs from its forward call is refused.
    args.scale = NULL;
    if (batchnorm_backward(context, &args) != BATCHNORM_STATUS_INVALID) return EXIT_FAILURE;
    printf("batchnorm %s trained, and then refused a slip: %s\n", batchnorm_version(),
           batchnorm_last_error());

    free(args.saved.data);
    batchnorm_context_destroy(context);
    return EXIT_SUCCESS;
}
