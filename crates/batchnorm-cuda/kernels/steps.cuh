// The four steps, on one vector. Each is made with the coefficients of its lanes' channels; those
// that a variant does not use take no register.

template <class Real> struct Coefficients {
    Real center[MAX_LANES], inverse[MAX_LANES], gain[MAX_LANES], bias[MAX_LANES];
    Real tilt[MAX_LANES], level[MAX_LANES], slope;

    DEVICE Coefficients(const Tile& tile, int first_lane) : slope(Real(tile.p.slope)) {
        tile.each_lane<Real>(first_lane, [&](const Channel& channel, int lane) {
            center[lane] = Real(channel.statistics.center);
            inverse[lane] = Real(channel.statistics.inverse);
            gain[lane] = Real(channel.gain);
            bias[lane] = Real(channel.bias);
            tilt[lane] = Real(channel.tilt);
            level[lane] = Real(channel.level);
        });
    }

    DEVICE Real d(const Inputs& in, int lane) const {
        return element<Real>(in.x, lane) - center[lane];
    }

    DEVICE Real z(const Inputs& in, int lane) const {
        const Real line = d(in, lane) * gain[lane] + bias[lane];
        return RESIDUAL ? line + element<Real>(in.residual, lane) : line;
    }

    // dy times the activation's derivative.
    DEVICE Real g(const Inputs& in, int lane) const {
        const Real dy = element<Real>(in.dy, lane);
        if (ACTIVATION == SILU) return dy * silu_derivative(z(in, lane));
        if (!gated() || in.open >> lane & 1) return dy;
        return ACTIVATION == LEAKY_RELU ? slope * dy : 0;
    }
};

// The sums of d and of its square.
template <class Real> struct MomentsStep : Coefficients<Real> {
    using Coefficients<Real>::Coefficients;

    DEVICE void add(const Inputs& in, Pair<Real> (&sums)[MAX_LANES]) const {
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real d = this->d(in, lane);
            sums[lane].first += d;
            sums[lane].second += d * d;
        }
    }
};

// The sums of g and of g times the normalised d.
template <class Real> struct GradSumsStep : Coefficients<Real> {
    using Coefficients<Real>::Coefficients;

    DEVICE void add(const Inputs& in, Pair<Real> (&sums)[MAX_LANES]) const {
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            const Real g = this->g(in, lane);
            sums[lane].first += g;
            sums[lane].second += g * (this->d(in, lane) * this->inverse[lane]);
        }
    }
};

// y, and its open lanes for backward.
template <class Real> struct ApplyStep : Coefficients<Real> {
    using Coefficients<Real>::Coefficients;

    DEVICE void write(const Tile& tile, const Inputs& in, u32 step, int first_lane) const {
        Real values[MAX_LANES];
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            values[lane] = activate(this->z(in, lane), this->slope);
        }
        const Vector y = rounded(values);
        tile.store<Real>(Y, step, first_lane, y);
        if (GATES && tile.p.to.gates) {
            const u32 earlier = first_lane > 0 ? at(tile.gates(step)) : 0;
            at(tile.gates(step)) = u8(earlier | open_lanes<Real>(y) << first_lane);
        }
    }
};

// dx and dresidual.
template <class Real> struct GradApplyStep : Coefficients<Real> {
    using Coefficients<Real>::Coefficients;

    DEVICE void write(const Tile& tile, const Inputs& in, u32 step, int first_lane) const {
        auto give = [&](Tensor tensor, Flag add, Real (&values)[MAX_LANES]) {
            if (!tile.p.to.tensors[tensor]) return;
            if (tile.p.flags & add) {
                const Vector old = tile.load<Real>(tensor, step, first_lane);
                UNROLL for (int i = 0; i < lanes<Real>(); ++i) values[i] += element<Real>(old, i);
            }
            tile.store<Real>(tensor, step, first_lane, rounded(values));
        };
        Real g[MAX_LANES], dx[MAX_LANES];
        UNROLL for (int lane = 0; lane < lanes<Real>(); ++lane) {
            g[lane] = this->g(in, lane);
            const Real correction = this->d(in, lane) * this->tilt[lane] + this->level[lane];
            dx[lane] = this->gain[lane] * (tile.p.flags & FROZEN ? g[lane] : g[lane] + correction);
        }
        give(DX, ADD_TO_DX, dx);
        give(DADDEND, ADD_TO_DADDEND, g);
    }
};

template <class Real, template <class> class Step> DEVICE void write(const Tile& tile) {
    NO_UNROLL for (int lane = 0; lane < LANES; lane += lanes<Real>()) {
        const Step<Real> step(tile, lane);
        auto visit = [&](const Inputs& in, u32 index) { step.write(tile, in, index, lane); };
        // The steps that must be read again, then those that were kept.
        const u32 kept = min(tile.kept_steps<Real>(), tile.steps);
        NO_UNROLL for (u32 begin = kept, end = tile.steps; end > 0; end = begin, begin = 0) {
            tile.sweep<Real, WRITING>(begin, end, lane, visit);
        }
    }
}
