// The four steps, on one vector. They know nothing of threads or layouts.

// What is read for one vector.
struct Inputs {
    Vector x, dy, y, residual;
    // A bit for each lane. `valid` is set only where a mask or a plane's end leaves lanes out.
    u32 relu_mask, valid;
};

DEVICE bool is_valid(const Inputs& in, int lane) {
    return !(MASKED || RAGGED) || in.valid >> lane & 1;
}

// How many values a lane adds up in its own type. More would round more; fewer cost more barriers.
constexpr u32 RUN = 64;

// A channel's numbers, in the type of the arithmetic.
template <class Real> struct alignas(16) Coefficients {
    Real center, y_scale, y_shift, dx_slope, dx_offset, magnification, magnified_center;
};

static_assert(sizeof(Coefficients<float>) == COEFFICIENTS_BYTES);

template <class Real> DEVICE Coefficients<Real> coefficients_of(const Channel& channel) {
    const Real center = Real(channel.statistics.center),
               magnification = Real(channel.magnification);
    return {center, Real(channel.y_scale), Real(channel.y_shift), Real(channel.dx_slope),
            Real(channel.dx_offset), magnification, center * magnification};
}

// Whether backward takes the statistics as constants.
DEVICE bool is_frozen(const Params& p) { return !PIPELINE && p.flags & FROZEN; }

template <class Real> struct Steps {
    // Of each lane's channel. Those that a sweep does not use take no register.
    Coefficients<Real> of[MAX_LANES];
    Real slope;

    DEVICE Real d(const Inputs& in, int lane) const {
        return element<Real>(in.x, lane) - of[lane].center;
    }

    // Both forms round once. The first is one instruction; the second cannot overflow on the way.
    DEVICE Real magnified_d(const Inputs& in, int lane) const {
        const Real x = element<Real>(in.x, lane), magnification = of[lane].magnification;
        const Real magnified = sizeof(Real) == 4 ? fma(x, magnification, -of[lane].magnified_center)
                                                 : d(in, lane) * magnification;
        return is_valid(in, lane) ? magnified : 0;
    }

    DEVICE Activated<Real> activated(const Inputs& in, int lane) const {
        const Real z = d(in, lane) * of[lane].y_scale + of[lane].y_shift;
        return activate(ADDS_RESIDUAL ? z + element<Real>(in.residual, lane) : z, slope);
    }

    // dy times the activation's derivative.
    DEVICE Real g(const Inputs& in, int lane) const {
        const Real dy = element<Real>(in.dy, lane);
        Real g = DERIVATIVE == FROM_INPUT ? dy * activated(in, lane).derivative : dy;
        if (DERIVATIVE == FROM_OUTPUT && !(in.relu_mask >> lane & 1))
            g = outside_relu_mask(g, slope);
        return is_valid(in, lane) ? g : 0;
    }

    DEVICE void moments(const Inputs& in, Pair<Real> (&sums)[MAX_LANES]) const {
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real d = magnified_d(in, lane);
            sums[lane].first += d;
            sums[lane].second += d * d;
        }
    }

    DEVICE Vector apply(const Inputs& in) const {
        Real y[MAX_LANES];
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real value = activated(in, lane).value;
            y[lane] = !MASKED || is_valid(in, lane) ? value : 0;
        }
        return rounded(y);
    }

    DEVICE void grad_sums(const Inputs& in, Pair<Real> (&sums)[MAX_LANES]) const {
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real term = g(in, lane);
            sums[lane].first += term;
            sums[lane].second += term * magnified_d(in, lane);
        }
    }

    DEVICE void grad_apply(const Params& p, const Inputs& in, Real (&dx)[MAX_LANES],
                           Real (&dresidual)[MAX_LANES]) const {
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real term = dresidual[lane] = g(in, lane);
            const Real correction = d(in, lane) * of[lane].dx_slope + of[lane].dx_offset;
            const Real value = of[lane].y_scale * (is_frozen(p) ? term : term + correction);
            dx[lane] = !MASKED || is_valid(in, lane) ? value : 0;
        }
    }
};

// Adds up the sums of a vector's lanes in the first, if they share a channel.
template <class Real> DEVICE void join_alike_lanes(Pair<Real> (&sums)[MAX_LANES]) {
    UNROLL for (int lane = 1; !MIXED && lane < lanes<Real>(); ++lane) {
        sums[0].first += sums[lane].first;
        sums[0].second += sums[lane].second;
    }
}
