//! For adapters that lend a framework's memory to calls, through
//! [`Buffer::from_raw_parts`](crate::Buffer::from_raw_parts).

pub use batchnorm_core::{MAX_RANK, Scalar, Stored};

/// Asks Linux to back a fresh output with huge pages, and does nothing elsewhere. Faulting it in
/// 4 KiB at a time costs several times what the kernel that fills it does.
///
/// [`Tensor`](crate::Tensor) does this itself. Call it on memory from another allocator, before anything is written
/// there. The memory is neither read nor changed.
///
/// ```
/// let mut y = vec![0f32; 1 << 22];
/// batchnorm::memory::advise_huge_pages(y.as_mut_slice());
/// ```
pub fn advise_huge_pages<T>(memory: *mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let first = memory.cast::<u8>();
    let end = first.addr().saturating_add(memory.len().saturating_mul(size_of::<T>()));
    let pages = first.addr().div_ceil(HUGE_PAGE)..end / HUGE_PAGE;
    if !pages.is_empty() {
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no content, and a refusal does no harm.
        unsafe {
            let start = first.with_addr(pages.start * HUGE_PAGE);
            libc::madvise(start.cast(), pages.len() * HUGE_PAGE, libc::MADV_HUGEPAGE);
        }
    }
}
