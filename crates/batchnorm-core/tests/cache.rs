//! The bounded cache.

use std::num::NonZeroUsize;
use std::sync::mpsc::channel;
use std::sync::{Arc, Weak};
use std::time::Duration;

use batchnorm_core::Cache;

fn capacity(entries: usize) -> NonZeroUsize {
    entries.try_into().unwrap()
}

#[test]
fn the_least_recently_used_entry_goes_first() {
    let cache = Cache::new(capacity(3));
    (1..=3).for_each(|key| cache.insert(key, key));
    assert_eq!((cache.get(&1), cache.get(&9)), (Some(1), None));
    cache.insert(4, 4);
    cache.insert(3, 30);
    assert_eq!(cache.keys(), [3, 4, 1]);
    cache.set_capacity(capacity(1));
    assert_eq!((cache.get(&3), cache.keys()), (Some(30), vec![3]));
    cache.clear();
    let stats = cache.stats();
    assert_eq!(
        (stats.hits, stats.misses, stats.evictions, stats.len, stats.capacity),
        (2, 1, 3, 0, 1)
    );
}

#[test]
fn an_error_is_not_kept_and_a_vast_capacity_costs_nothing() {
    let cache = Cache::new(NonZeroUsize::MAX);
    assert_eq!(cache.get_or_try_insert(&1, || Err("no")), Err("no"));
    assert_eq!(cache.get_or_try_insert(&1, || Ok::<_, ()>(5)), Ok(5));
    assert_eq!(cache.get_or_try_insert(&1, || Err("unused")), Ok(5));
}

#[test]
fn threads_share_it_within_its_bound() {
    let cache = Cache::new(capacity(8));
    let work = || {
        for key in (0..2000).map(|turn| turn * 7 % 23) {
            assert_eq!(cache.get_or_try_insert(&key, || Ok::<_, ()>(key * 2)), Ok(key * 2));
            assert!(cache.stats().len <= 8);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
    assert_eq!(cache.stats().hits + cache.stats().misses, 8000);
}

#[test]
fn no_value_is_made_or_dropped_under_the_lock() {
    /// A value that takes the lock as it is dropped.
    struct Meddler(Weak<Cache<u8, Arc<Meddler>>>);

    impl Drop for Meddler {
        fn drop(&mut self) {
            self.0.upgrade().map(|cache| cache.stats());
        }
    }

    let (done, finished) = channel();
    std::thread::spawn(move || {
        let cache = Arc::new(Cache::new(capacity(1)));
        let meddler = || Arc::new(Meddler(Arc::downgrade(&cache)));
        [1, 1, 2].into_iter().for_each(|key| cache.insert(key, meddler()));
        drop(cache.get_or_try_insert(&3, || Ok::<_, ()>(cache.get(&2).unwrap_or_else(meddler))));
        cache.clear();
        done.send(()).unwrap();
    });
    finished.recv_timeout(Duration::from_secs(60)).expect("it deadlocked");
}
