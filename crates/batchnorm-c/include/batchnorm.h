// Batch normalization on DLPack tensors. The manual is docs/c.md.
//
// cbindgen generates this file. To update it, run `UPDATE_HEADER=1 cargo test -p batchnorm-c`.

#ifndef BATCHNORM_H
#define BATCHNORM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A framework's own copy of DLPack will do, if it is included first.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

// The pass of `batchnorm_inference`.
#define BATCHNORM_PASS_INFERENCE 0

// The pass of `batchnorm_forward`.
#define BATCHNORM_PASS_FORWARD 1

// The pass of `batchnorm_backward`.
#define BATCHNORM_PASS_BACKWARD 2

// The pass of `batchnorm_frozen_backward`.
#define BATCHNORM_PASS_FROZEN_BACKWARD 3

// The pass of `batchnorm_backward_from_statistics`.
#define BATCHNORM_PASS_BACKWARD_FROM_STATISTICS 4

// The momentum is the weight of the batch's value, as in PyTorch.
#define BATCHNORM_MOMENTUM_OF_NEW 0

// The momentum is the weight of the running value, as in Paddle, MXNet, Keras and ONNX.
#define BATCHNORM_MOMENTUM_OF_OLD 1

// Every batch so far weighs the same. This needs `batches`, and ignores the momentum.
#define BATCHNORM_MOMENTUM_CUMULATIVE 2

// How a call ended. `batchnorm_last_error` says more about any status but the first.
typedef enum batchnorm_status {
  // It succeeded. On a GPU, its work is queued.
  BATCHNORM_STATUS_OK = 0,
  // An argument is wrong. Nothing was written.
  BATCHNORM_STATUS_INVALID = 1,
  // The arguments are valid, but no backend takes them. Nothing was written.
  BATCHNORM_STATUS_UNSUPPORTED = 2,
  // Memory could not be had. Nothing was written.
  BATCHNORM_STATUS_OUT_OF_MEMORY = 3,
  // A backend or the library itself failed. The outputs may be partly written.
  BATCHNORM_STATUS_FAILED = 4,
} batchnorm_status;

// The backends to run on, and a cache of their plans. Threads can share one.
typedef struct batchnorm_context batchnorm_context;

// What a forward call did, against which its backward call is checked. It is always in host memory.
// It may be copied, and is valid within one build of the library.
typedef struct batchnorm_record {
  // Only the library reads these.
  uint64_t words[16];
} batchnorm_record;

// Bytes that the caller lends, on the device of `x`. `data` is NULL if there are none.
typedef struct batchnorm_memory {
  // The first byte.
  void *data;
  // How many there are.
  size_t bytes;
} batchnorm_memory;

// The arguments of every pass. Start from `batchnorm_default_args`, and leave NULL what you do not
// have. A pass ignores the fields that it has no use for, so one struct can serve both forward and
// backward.
//
// Large tensors have the shape and type of `x`, and any strides that are not negative. Per-channel
// arrays are contiguous float32, or float64 if `x` is. Everything is on the device of `x`.
typedef struct batchnorm_args {
  // The input: float32, float64, float16 or bfloat16, with 2 to 8 dimensions.
  const DLTensor *x;
  // The axis of `x` that holds the channels. A negative one counts from the end. The default is 1.
  int32_t channel_axis;
  // The output. In inference it may be `x` itself. Backward reads it if the activation is "relu",
  // "relu6" or "leaky_relu".
  const DLTensor *y;
  // The factor of each channel.
  const DLTensor *scale;
  // The offset of each channel.
  const DLTensor *shift;
  // A tensor that is added before the activation.
  const DLTensor *residual;
  // A bool or uint8 for each index of the other axes than the channel axis. Where it is zero, no
  // input counts and the outputs are zero.
  const DLTensor *mask;
  // In place of a mask, an int64 for each sample: how many indices of the last of those axes count.
  const DLTensor *lengths;
  // What is added to the variance. The default is 1e-5.
  double epsilon;
  // NULL, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh" or "mish".
  const char *activation;
  // The slope of "leaky_relu" below zero. The default is 0.01.
  double slope;
  // Inference and frozen backward normalise by this. Forward updates it, if it is given.
  const DLTensor *running_mean;
  // As `running_mean`.
  const DLTensor *running_variance;
  // One int64, which forward adds 1 to when it updates the running statistics.
  const DLTensor *batches;
  // How fast the running statistics move. The default is 0.1.
  double momentum;
  // One of the `BATCHNORM_MOMENTUM_` constants. The default is `BATCHNORM_MOMENTUM_OF_NEW`.
  uint32_t momentum_kind;
  // Whether the running variance divides by the number of values, and not by one less. The default
  // is false, as in PyTorch.
  bool biased_running_variance;
  // The gradient of `y`.
  const DLTensor *dy;
  // Receives the gradient of `x`. It may be `dy` itself.
  const DLTensor *dx;
  // Receives the gradient of `residual`.
  const DLTensor *dresidual;
  // Receives the gradient of `scale`.
  const DLTensor *dscale;
  // Receives the gradient of `shift`.
  const DLTensor *dshift;
  // Whether the gradient is added to what `dx` holds.
  bool accumulate_dx;
  // Likewise for `dresidual`.
  bool accumulate_dresidual;
  // Likewise for `dscale`.
  bool accumulate_dscale;
  // Likewise for `dshift`.
  bool accumulate_dshift;
  // Forward and inference fill this, if it is given. Backward and frozen backward need it, and take
  // the epsilon and the activation from it.
  struct batchnorm_record *record;
  // The batch's statistics, which forward writes if it has this or a `record`, and backward reads.
  // They are four per-channel arrays, one after another: the mean, what rounding left out of the
  // mean, the biased variance, and 1 / sqrt(variance + epsilon).
  struct batchnorm_memory saved;
  // Optional memory that forward fills beside `saved`, to make backward faster.
  struct batchnorm_memory workspace;
  // The batch's mean, for `batchnorm_backward_from_statistics` alone.
  const DLTensor *batch_mean;
  // The batch's 1 / sqrt(variance + epsilon), likewise.
  const DLTensor *batch_inverse_deviation;
  // Memory for the duration of the call. Without it the library uses its own, which it keeps for
  // each thread or stream.
  struct batchnorm_memory scratch;
  // The `CUstream` or `cudaStream_t` that a call on a GPU is queued on. NULL is the default stream.
  void *stream;
} batchnorm_args;

// One worker's share of a call.
typedef void (*batchnorm_work)(const void *job, size_t worker);

// The host's threads, which the native CPU backend then uses in place of its own. The functions are
// called on whichever threads use the context, and must not throw.
typedef struct batchnorm_thread_pool {
  // The first argument of both functions. It must outlive the context.
  void *state;
  // How many threads can work at once. Every call asks, so it must be cheap.
  size_t (*workers)(void *state);
  // Calls `work(job, worker)` once for each worker from 0 to `workers - 1`, at once or one after
  // another, and returns when all of those calls have.
  void (*run)(void *state, size_t workers, batchnorm_work work, const void *job);
} batchnorm_thread_pool;

// How many bytes a call can use of each kind of lent memory.
typedef struct batchnorm_sizes {
  // For `saved`.
  size_t saved;
  // For `workspace`.
  size_t workspace;
  // For `scratch`.
  size_t scratch;
} batchnorm_sizes;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library, such as "0.1.0".
const char *batchnorm_version(void);

// Arguments with no tensors, and with PyTorch's options.
struct batchnorm_args batchnorm_default_args(void);

// Makes a context, and stores it in `*context`.
//
// `backend` is NULL to let the library choose for each call, or else the only one to use: "native",
// "onednn", "cuda" or "cudnn". `pool` is NULL for the library's own threads, and is copied.
//
// # Safety
//
// Each pointer is NULL or valid, and the pool does what its fields say.
enum batchnorm_status batchnorm_context_create(const char *backend,
                                               const struct batchnorm_thread_pool *pool,
                                               struct batchnorm_context **context);

// Frees a context. NULL is ignored.
//
// # Safety
//
// It comes from `batchnorm_context_create`, and no call uses it now or later.
void batchnorm_context_destroy(struct batchnorm_context *context);

// The message of the last call that failed on this thread, or "" if none has. It is valid until
// another call fails on this thread, or the thread ends.
const char *batchnorm_last_error(void);

// Normalises `x` into `y` by `running_mean` and `running_variance`.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_inference(const struct batchnorm_context *context,
                                          const struct batchnorm_args *args);

// Normalises `x` into `y` by the batch's own statistics, and updates any running ones.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_forward(const struct batchnorm_context *context,
                                        const struct batchnorm_args *args);

// The gradients of the `batchnorm_forward` call that filled `record` and `saved`. Give it that
// call's inputs again: any that it needs and that differs from the record is an error.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_backward(const struct batchnorm_context *context,
                                         const struct batchnorm_args *args);

// The gradients of the `batchnorm_inference` call that filled `record`, for training through a layer
// whose statistics are frozen. Give it that call's inputs again.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_frozen_backward(const struct batchnorm_context *context,
                                                const struct batchnorm_args *args);

// `batchnorm_backward` for a framework that kept only `batch_mean` and `batch_inverse_deviation`.
// With no record nothing can be checked, so the other arguments must be those of the forward call.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_backward_from_statistics(const struct batchnorm_context *context,
                                                         const struct batchnorm_args *args);

// Stores in `*sizes` how much memory a pass can use with these arguments, and runs nothing. `pass`
// is one of the `BATCHNORM_PASS_` constants. `saved`, `workspace` and `scratch` may still be empty,
// but all else must be as it will be in the call. To ask about a backward pass before forward has
// run, leave `record` NULL and give forward's arguments too.
//
// # Safety
//
// Each pointer, here and in `args`, is NULL or valid.
enum batchnorm_status batchnorm_query_sizes(const struct batchnorm_context *context,
                                            uint32_t pass,
                                            const struct batchnorm_args *args,
                                            struct batchnorm_sizes *sizes);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BATCHNORM_H */
