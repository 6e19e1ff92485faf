//! The element types that both libraries have.

/// Evaluates `$body` with `$T` as the type that `$dtype` names.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body; F32 f32, F64 f64, F16 batchnorm::f16, BF16 batchnorm::bf16, U8 u8)
    };
    ($dtype:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $(candle_core::DType::$name => {
                type $T = $type;
                $body
            })*
            other => candle_core::bail!("batch norm takes floating-point tensors, got {other:?}"),
        }
    };
}
pub(crate) use with_type;
