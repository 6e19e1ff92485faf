//! The sizes of this machine's caches. They steer scheduling, and never a result.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Caches {
    /// The bytes of the largest cache that a core has to itself.
    pub(crate) private: usize,
    /// The bytes of one last-level cache.
    pub(crate) shared: usize,
    /// The hardware threads that share one.
    pub(crate) sharers: usize,
}

impl Caches {
    /// A current server core's, for CPUs that do not tell.
    pub(crate) const TYPICAL: Self = Self { private: 1 << 20, shared: 32 << 20, sharers: 16 };

    pub(crate) fn detected() -> Self {
        static DETECTED: LazyLock<Caches> = LazyLock::new(|| detect().unwrap_or(Caches::TYPICAL));
        *DETECTED
    }

    /// The last-level bytes that this many workers have among them.
    pub(crate) fn shared_by(&self, workers: usize) -> usize {
        self.shared * workers.div_ceil(self.sharers)
    }
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Option<Caches> {
    let cpuid = raw_cpuid::CpuId::new();
    let level = |level| cpuid.get_cache_parameters()?.find(|cache| cache.level() == level);
    let bytes = |cache: &raw_cpuid::CacheParameter| {
        let line = cache.coherency_line_size() * cache.physical_line_partitions();
        cache.sets() * cache.associativity() * line
    };
    let (private, shared) = (level(2)?, level(3)?);
    Some(Caches {
        private: bytes(&private),
        shared: bytes(&shared),
        sharers: shared.max_cores_for_cache(),
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Option<Caches> {
    None
}
