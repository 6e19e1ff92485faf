//! Replacing a file atomically.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use same_file::Handle;

use super::CheckpointFault as Fault;

/// A regular file that may be written, or the place for a new one.
pub(super) struct Destination {
    /// Where any symbolic links lead.
    path: PathBuf,
    /// What is there now. It is locked, so that one writer cannot undo another's change.
    pub(super) old: Option<File>,
}

impl Destination {
    pub(super) fn open(path: &Path) -> Result<Self, Fault> {
        loop {
            let metadata = match fs::metadata(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Ok(Self { path: follow_links(path), old: None });
                }
                metadata => metadata?,
            };
            if !metadata.is_file() {
                return Err(Fault::NotAFile);
            }
            // Renaming over a file asks no permission of it, and root may open any file.
            if metadata.permissions().readonly() {
                return Err(Fault::ReadOnly);
            }
            let old = File::options().read(true).write(true).open(path)?;
            // Some network file systems have no locks. Elsewhere, the writer that we waited for
            // has put another file at the path.
            if old.lock().is_err()
                || Handle::from_file(old.try_clone()?)? == Handle::from_path(path)?
            {
                return Ok(Self { path: follow_links(path), old: Some(old) });
            }
        }
    }

    /// Puts what `write` writes in its place, with the same mode and owner, unless that fails.
    pub(super) fn replace(
        self,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<(), Fault> {
        let mut new = AtomicWriteFile::open(&self.path)?;
        write(&mut new)?;
        Ok(new.commit()?)
    }
}

/// Unlike `canonicalize`, this follows a link to a file that does not exist yet. A cycle of links
/// has already failed `fs::metadata`.
fn follow_links(path: &Path) -> PathBuf {
    match (fs::read_link(path), path.parent()) {
        (Ok(target), Some(folder)) => follow_links(&folder.join(target)),
        _ => path.to_owned(),
    }
}
