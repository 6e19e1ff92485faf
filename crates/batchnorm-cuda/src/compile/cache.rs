//! Compiled variants on disk. Whatever goes wrong here only costs a compilation.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The cache's folder, in place of `batchnorm` in the user's cache folder.
const FOLDER_VARIABLE: &str = "BATCHNORM_CACHE_DIR";

/// One image's file. It holds the image, then a checksum of the key and the image.
pub(super) struct Entry {
    folder: PathBuf,
    key: u64,
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Entry {
    /// The entry for all that an image depends on, if there is anywhere to keep it.
    pub(super) fn of(key: impl Hash) -> Option<Self> {
        let named = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty());
        let folder =
            named.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("batchnorm")));
        Some(Self::within(&folder?, key))
    }

    fn within(folder: &Path, key: impl Hash) -> Self {
        Self { folder: folder.join("kernels"), key: digest(key) }
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{:016x}", self.key))
    }

    fn checksum(&self, image: &[u8]) -> [u8; 8] {
        digest((self.key, image)).to_le_bytes()
    }

    /// The image, if it is there and whole.
    pub(super) fn read(&self) -> Option<Vec<u8>> {
        let file = std::fs::read(self.path()).ok()?;
        let (image, checksum) = file.split_last_chunk()?;
        (*checksum == self.checksum(image)).then(|| image.to_vec())
    }

    /// Another process sees all of the file or none of it.
    pub(super) fn write(&self, image: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[image, &self.checksum(image)].concat())?;
        file.persist(self.path())?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_of_the_same_key_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let [entry, other] = ["one", "other"].map(|key| Entry::within(folder.path(), key));
        assert_eq!(entry.read(), None);
        entry.write(b"image").unwrap();
        assert_eq!((entry.read().unwrap(), other.read()), (b"image".to_vec(), None));

        let whole = std::fs::read(entry.path()).unwrap();
        std::fs::write(other.path(), &whole).unwrap();
        assert_eq!(other.read(), None);
        for damaged in [&whole[..whole.len() - 1], &whole[1..], &[]] {
            std::fs::write(entry.path(), damaged).unwrap();
            assert_eq!(entry.read(), None);
        }
    }
}
