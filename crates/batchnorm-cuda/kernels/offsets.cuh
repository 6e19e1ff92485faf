// Where a channel's values are, in elements from the start of a tensor.

// Which index of the slow axis a position has, when there are at most two axes.
DEVICE u32 slow_index(const Walk& walk, u32 position) {
    const Axis& fast = walk.axes[0];
    return (__umulhi(position, u32(fast.magic)) + position) >> u32(fast.shift);
}

DEVICE u32 fast_index(const Walk& walk, u32 position) {
    return position - slow_index(walk, position) * u32(walk.axes[0].size);
}

DEVICE u64 position_offset(const Walk& walk, Tensor tensor, u64 position) {
    if (UNIFORM) {
        return u64(slow_index(walk, u32(position))) * u32(walk.axes[1].strides[X]) +
               u64(fast_index(walk, u32(position))) * u32(walk.axes[0].strides[X]);
    }
    u64 offset = 0;
    NO_UNROLL for (u32 depth = 0; depth + 1 < walk.axis_count; ++depth) {
        const Axis& axis = walk.axes[depth];
        const u64 quotient = (__umul64hi(position, axis.magic) + position) >> axis.shift;
        offset += (position - quotient * axis.size) * axis.strides[tensor];
        position = quotient;
    }
    return offset + position * walk.axes[walk.axis_count - 1].strides[tensor];
}

DEVICE u64 channel_offset(const Walk& walk, Tensor tensor, u64 channel) {
    const int layout = UNIFORM ? X : tensor;
    const u32 shift = walk.blocking_shifts[layout];
    return (channel >> shift) * walk.channel_strides[layout] + (channel & ((1u << shift) - 1));
}

DEVICE char* address(const Params& p, Tensor tensor, u64 offset) {
    return p.to.tensors[tensor] + offset * element_size();
}
