//! The bounded cache that plans and vendor primitives live in.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::fast::RandomState;
use lru::LruCache;

/// A least-recently-used map that threads share. Values are cloned out, so the lock is never held
/// while one is made or used.
///
/// ```
/// use batchnorm_core::Cache;
///
/// let cache = Cache::<u32, u32>::new(1.try_into().unwrap());
/// for key in [1, 1, 2] {
///     assert_eq!(cache.get_or_try_insert(&key, || Ok::<_, ()>(key * 10)), Ok(key * 10));
/// }
/// let stats = cache.stats();
/// assert_eq!((stats.hits, stats.misses, stats.evictions, cache.keys()), (1, 2, 1, vec![2]));
/// ```
pub struct Cache<K, V>(Mutex<State<K, V>>);

struct State<K, V> {
    entries: LruCache<K, V, RandomState>,
    stats: CacheStats,
}

/// A cache's size, and what has happened to it since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Look-ups that found their key.
    pub hits: u64,
    /// Look-ups that did not.
    pub misses: u64,
    /// Entries dropped to make room.
    pub evictions: u64,
    /// Entries held now.
    pub len: usize,
    /// The most entries held at once.
    pub capacity: usize,
}

impl<K: Hash + Eq + Clone, V: Clone> Cache<K, V> {
    /// An empty cache for at most `capacity` entries.
    pub fn new(capacity: NonZeroUsize) -> Self {
        // The bound is kept here, because the map would allocate all of its capacity at once.
        let entries = LruCache::unbounded_with_hasher(RandomState::default());
        let stats = CacheStats { capacity: capacity.get(), ..CacheStats::default() };
        Self(Mutex::new(State { entries, stats }))
    }

    /// The value of `key`, which becomes the most recently used.
    #[inline]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let mut state = self.lock();
        let value = state.entries.get(key).cloned();
        *(if value.is_some() { &mut state.stats.hits } else { &mut state.stats.misses }) += 1;
        value
    }

    /// Sets the value of `key`, evicting the least recently used entry if the cache is full.
    pub fn insert(&self, key: K, value: V) {
        let mut state = self.lock();
        let replaced = state.entries.put(key, value);
        Self::trim(state);
        drop(replaced);
    }

    /// The value of `key`, from `make` if there is none. Threads that miss at once each make one.
    pub fn get_or_try_insert<E>(
        &self,
        key: &K,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E> {
        if let Some(value) = self.get(key) {
            return Ok(value);
        }
        make().inspect(|value| self.insert(key.clone(), value.clone()))
    }

    /// Changes the bound, evicting what no longer fits.
    pub fn set_capacity(&self, capacity: NonZeroUsize) {
        let mut state = self.lock();
        state.stats.capacity = capacity.get();
        Self::trim(state);
    }

    /// Its counts.
    pub fn stats(&self) -> CacheStats {
        let state = self.lock();
        CacheStats { len: state.entries.len(), ..state.stats }
    }

    /// Its keys, the most recently used first.
    pub fn keys(&self) -> Vec<K> {
        self.lock().entries.iter().map(|(key, _)| key.clone()).collect()
    }

    /// Drops every entry. The counts stay.
    pub fn clear(&self) {
        let empty = LruCache::unbounded_with_hasher(RandomState::default());
        let entries = std::mem::replace(&mut self.lock().entries, empty);
        drop(entries);
    }

    fn lock(&self) -> MutexGuard<'_, State<K, V>> {
        // A panic under the lock leaves the map whole: it can only come from a key or a value.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Evicts down to the capacity. Dropping a vendor's object can be slow, so it unlocks first.
    fn trim(mut state: MutexGuard<State<K, V>>) {
        let excess = state.entries.len().saturating_sub(state.stats.capacity);
        let evicted: Vec<_> = (0..excess).map(|_| state.entries.pop_lru()).collect();
        state.stats.evictions += excess as u64;
        drop(state);
        drop(evicted);
    }
}

impl<K: Hash + Eq + Clone, V: Clone> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stats().fmt(f)
    }
}
