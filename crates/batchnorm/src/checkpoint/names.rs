//! What each framework calls a layer's tensors.

/// The names of a layer's tensors in a checkpoint.
///
/// A key is the layer's prefix and then the name. A dot goes between them if the prefix ends in a
/// letter or digit, so `layer1.0.bn1`, `conv1_bn/`, `bn0_` and the empty prefix all work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Names {
    /// The scale's.
    pub scale: &'static str,
    /// The shift's.
    pub shift: &'static str,
    /// The running mean's.
    pub mean: &'static str,
    /// The running variance's.
    pub variance: &'static str,
    /// The batch counter's, if the framework keeps one.
    pub batches: Option<&'static str>,
}

impl Names {
    /// PyTorch's and candle's.
    pub const PYTORCH: Self = Self {
        batches: Some("num_batches_tracked"),
        ..Self::of(["weight", "bias", "running_mean", "running_var"])
    };
    /// Paddle's.
    pub const PADDLE: Self = Self::of(["weight", "bias", "_mean", "_variance"]);
    /// Those of MXNet's operator. It stores `gamma` even when `fix_gamma` leaves it unused, so a
    /// layer without a scale skips that tensor.
    pub const MXNET: Self = Self::of(["gamma", "beta", "moving_mean", "moving_var"]);
    /// Those of MXNet's Gluon layer.
    pub const GLUON: Self = Self::of(["gamma", "beta", "running_mean", "running_var"]);
    /// Keras's.
    pub const KERAS: Self = Self::of(["gamma", "beta", "moving_mean", "moving_variance"]);
    /// The inputs of ONNX's `BatchNormalization`.
    pub const ONNX: Self = Self::of(["scale", "B", "input_mean", "input_var"]);

    const fn of([scale, shift, mean, variance]: [&'static str; 4]) -> Self {
        Self { scale, shift, mean, variance, batches: None }
    }

    /// The keys of the scale, the shift, the mean and the variance.
    pub(super) fn keys(&self, prefix: &str) -> [String; 4] {
        [self.scale, self.shift, self.mean, self.variance].map(|name| key(prefix, name))
    }

    pub(super) fn batches_key(&self, prefix: &str) -> Option<String> {
        self.batches.map(|name| key(prefix, name))
    }

    /// Whether a file may have a scale for a layer that has none.
    pub(super) fn stores_unused_scale(&self) -> bool {
        *self == Self::MXNET
    }
}

fn key(prefix: &str, name: &str) -> String {
    let separator = if prefix.ends_with(char::is_alphanumeric) { "." } else { "" };
    [prefix, separator, name].concat()
}
