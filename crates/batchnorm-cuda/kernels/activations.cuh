// The activations. Each has one formula, of which the compiler keeps the part that a variant uses.

DEVICE float reciprocal(float value) { return __fdividef(1.0f, value); }
DEVICE double reciprocal(double value) { return 1 / value; }
DEVICE double positive_part(double value) { return value <= 0 ? 0 : fabs(value); }

template <class Real> DEVICE Real sigmoid(Real z) { return reciprocal(1 + exp(-z)); }

// Each comparison is false for NaN, which so passes through.
template <class Real> DEVICE Real clamped(Real z, Real low, Real high) {
    return z < low ? low : z > high ? high : z;
}

// An activation at one point. The derivative is set only where DERIVATIVE is FROM_INPUT.
template <class Real> struct Activated {
    Real value, derivative;
};

template <class Real> DEVICE Activated<Real> activate(Real z, Real slope) {
    switch (Activation(ACTIVATION)) {
    case IDENTITY:
        break;
    case RELU:
        return {positive_part(z)};
    case RELU6:
        return {clamped<Real>(z, 0, 6)};
    case LEAKY_RELU:
        return {z < 0 ? slope * z : z};
    case SILU: {
        const Real s = sigmoid(z);
        return {z * s, s * (1 + z * (1 - s))};
    }
    case HARDSWISH: {
        const Real ramp = clamped<Real>(z + 3, 0, 6) * Real(1.0 / 6);
        return {z * ramp, z <= -3 ? 0 : z >= 3 ? 1 : z * Real(1.0 / 3) + Real(0.5)};
    }
    case GELU: {
        const Real below = Real(0.5) + Real(0.5) * erf(z * Real(0.70710678118654752));
        const Real density = Real(0.39894228040143268) * exp(Real(-0.5) * z * z);
        return {z * below, below + z * density};
    }
    case GELU_TANH: {
        // (1 + tanh u) / 2 is the sigmoid of 2u. It is flat long before the cube could overflow.
        const Real c = clamped<Real>(z, -20, 20), linear = Real(1.5957691216057307);
        const Real cubic = linear * Real(0.044715) * c * c, s = sigmoid(c * (linear + cubic));
        return {z * s, s + c * s * (1 - s) * (linear + 3 * cubic)};
    }
    case MISH: {
        // With e = exp z and n = e (e + 2), tanh(ln(1 + e)) is n / (n + 2). It is 1 long before n
        // could overflow.
        const Real c = z > 40 ? 40 : z, e = exp(c), n = e * (e + 2), r = reciprocal(n + 2);
        return {z * (n * r), n * r + 4 * (c * (e * r)) * ((e + 1) * r)};
    }
    }
    return {z};
}

// For a derivative that is FROM_OUTPUT: a bit for each lane of y, set where it is 1.
template <class Real> DEVICE u32 relu_mask_of(const Vector& y) {
    u32 bits = 0;
    UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
        const Real value = element<Real>(y, lane);
        const bool flat = value <= 0 || (ACTIVATION == RELU6 && value >= 6);
        if (ACTIVATION == LEAKY_RELU ? value > 0 : !flat) bits |= 1u << lane;
    }
    return bits;
}

// The same for a y that `activate` has just made. A ReLU's has no sign bits, so adding 0x7fff to a
// half sets its top bit unless it is zero, and one multiplication gathers all eight.
template <class Real> DEVICE u32 relu_mask_of_own(const Vector& y) {
    if (ACTIVATION != RELU || lanes<Real>() < 8) return relu_mask_of<Real>(y);
    auto tops = [&](int word) {
        const u32 low = y.words[word] + 0x7fff7fffu, high = y.words[word + 1] + 0x7fff7fffu;
        return __byte_perm(low, high, 0x7531) & 0x80808080u;
    };
    return (tops(0) >> 4 | tops(2)) * 0x00204081u >> 24;
}

// dy times that derivative where the bit is clear.
template <class Real> DEVICE Real outside_relu_mask(Real dy, Real slope) {
    return ACTIVATION == LEAKY_RELU ? slope * dy : 0;
}
