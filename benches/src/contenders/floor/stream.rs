//! The floor's inner loop, in the widest vectors that the processor has.

use std::ops::Range;

use crate::job::LINE;

/// How outputs are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stores {
    Ordinary,
    /// Past the caches.
    #[cfg(target_arch = "x86_64")]
    Streaming,
}

impl Stores {
    pub(super) const ALL: &[Self] = &[
        Self::Ordinary,
        #[cfg(target_arch = "x86_64")]
        Self::Streaming,
    ];
}

/// One or two inputs, whose exclusive or goes to each of up to two outputs.
pub(super) struct Stream {
    pub(super) inputs: Vec<*mut u8>,
    pub(super) outputs: Vec<*mut u8>,
    pub(super) lines: usize,
}

// SAFETY: only `run` uses the addresses, and its caller answers for races.
unsafe impl Sync for Stream {}

impl Stream {
    /// # Safety
    ///
    /// Each address is aligned to a line and valid for `lines`, which no other thread writes.
    /// A [`fence`] must come before any other access to the outputs.
    pub(super) unsafe fn run(&self, lines: Range<usize>, stores: Stores) {
        // SAFETY: the caller's promise, and each function's feature is detected first.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx512f") {
                return x86::avx512(self, lines, stores);
            } else if is_x86_feature_detected!("avx2") {
                return x86::avx2(self, lines, stores);
            }
            let xor = |a: [u64; 2], b: [u64; 2]| [a[0] ^ b[0], a[1] ^ b[1]];
            let _ = stores;
            self.copy(lines, xor, |to, value| to.write(value));
        }
    }

    /// Has a loop for each number of tensors, so that none tests it in every iteration.
    #[inline(always)]
    unsafe fn copy<V: Copy>(
        &self,
        lines: Range<usize>,
        xor: impl Fn(V, V) -> V,
        store: impl Fn(*mut V, V),
    ) {
        let per_line = LINE / size_of::<V>();
        let vectors = lines.start * per_line..lines.end * per_line;
        // SAFETY: the promise of `run` covers each of these vectors.
        let load = |input: *mut u8, index| unsafe { input.cast::<V>().add(index).read() };
        let touch = |input: *mut u8, index| {
            // SAFETY: likewise.
            unsafe { input.cast::<V>().add(index).read_volatile() };
        };
        let store =
            |output: *mut u8, index, value| store(output.cast::<V>().wrapping_add(index), value);
        match (&self.inputs[..], &self.outputs[..]) {
            (&[a], &[]) => vectors.for_each(|index| touch(a, index)),
            (&[a, b], &[]) => {
                vectors.for_each(|index| [a, b].into_iter().for_each(|it| touch(it, index)))
            }
            (&[a], &[to]) => {
                for index in vectors {
                    store(to, index, load(a, index));
                }
            }
            (&[a, b], &[to]) => {
                for index in vectors {
                    store(to, index, xor(load(a, index), load(b, index)));
                }
            }
            (&[a, b], &[to, also]) => {
                for index in vectors {
                    let value = xor(load(a, index), load(b, index));
                    store(to, index, value);
                    store(also, index, value);
                }
            }
            _ => unreachable!("no pass has other numbers of tensors"),
        }
    }
}

/// Orders streaming stores before what follows.
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Range, Stores, Stream};

    macro_rules! run_with {
        ($name:ident, $feature:literal, $xor:ident, $stream:ident) => {
            #[target_feature(enable = $feature)]
            pub(super) unsafe fn $name(stream: &Stream, lines: Range<usize>, stores: Stores) {
                let xor = |a, b| $xor(a, b);
                // SAFETY: as for `Stream::run`.
                unsafe {
                    if stores == Stores::Streaming {
                        stream.copy(lines, xor, |to, value| $stream(to, value));
                    } else {
                        stream.copy(lines, xor, |to, value| to.write(value));
                    }
                }
            }
        };
    }

    run_with!(avx512, "avx512f", _mm512_xor_si512, _mm512_stream_si512);
    run_with!(avx2, "avx2", _mm256_xor_si256, _mm256_stream_si256);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(align(64))]
    struct Line([u8; LINE]);

    #[test]
    fn every_output_gets_every_input_on_just_the_given_lines() {
        for &stores in Stores::ALL {
            for (reads, writes, value) in [(1, 1, 1), (2, 1, 3), (2, 2, 3)] {
                let mut buffers = [1, 2, 0, 0].map(|byte| [Line([byte; LINE]); 4]);
                let addresses = buffers.each_mut().map(|lines| lines.as_mut_ptr().cast());
                let (inputs, outputs) =
                    (addresses[..reads].into(), addresses[2..][..writes].into());
                // SAFETY: each buffer is four aligned lines of this thread's.
                unsafe { Stream { inputs, outputs, lines: 4 }.run(1..3, stores) };
                fence();
                for output in &buffers[2..][..writes] {
                    assert_eq!(*output, [0, value, value, 0].map(|byte| Line([byte; LINE])));
                }
            }
        }
    }
}
