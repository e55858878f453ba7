//! Keeps an answer from being written over the files that its question reads.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::error;

/// A flag that writes a file, and the file if the flag is given.
pub type Output<'a> = (&'a str, Option<&'a Path>);

/// What all the names of one file have in common.
#[derive(PartialEq)]
enum Identity {
    /// Its device and its inode.
    Stored(u64, u64),
    /// The whole path of a file that does not exist yet.
    New(PathBuf),
}

/// None for a device or a pipe, where writing destroys nothing.
fn identity(path: &Path) -> Option<Identity> {
    if let Ok(found) = path.metadata() {
        return found.is_file().then(|| Identity::Stored(found.dev(), found.ino()));
    }
    let whole = std::path::absolute(path).ok()?;
    Some(Identity::New(whole.parent()?.canonicalize().ok()?.join(whole.file_name()?)))
}

/// Checks that each output has a file of its own, whatever links or paths name it.
///
/// # Errors
///
/// If an output is one of the inputs, or another output.
pub fn check_outputs(outputs: &[Output], inputs: &[PathBuf]) -> Result<()> {
    let mut earlier = Vec::<(&str, Identity)>::new();
    for &(flag, path) in outputs {
        let Some((path, own)) = path.zip(path.and_then(identity)) else { continue };
        if let Some(input) = inputs.iter().find(|input| identity(input).as_ref() == Some(&own)) {
            return Err(error!("{flag} would overwrite the input {}; give it another file", input.display()));
        }
        if let Some((other, _)) = earlier.iter().find(|(_, file)| *file == own) {
            return Err(error!("{other} and {flag} would both write {}; give each its own file", path.display()));
        }
        earlier.push((flag, own));
    }
    Ok(())
}
