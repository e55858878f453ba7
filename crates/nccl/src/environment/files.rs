//! NCCL's files of variables: the user's, and then `/etc/nccl.conf`. The environment outranks both.

use std::path::{Path, PathBuf};

use tutti_settings::{Level, Settings};

/// Real ones have a few lines.
const MAX_BYTES: u64 = 1 << 20;

/// The value of `name` in the first file that gives it one.
pub fn variable(name: &str) -> Option<String> {
    paths().into_iter().flatten().find_map(|path| value(&read(&path).ok()?, name))
}

/// Says which files cannot be read. NCCL goes on without them.
pub fn warn_of_unread(settings: &Settings) {
    for path in paths().into_iter().flatten() {
        let is_expected = path.exists() || named().as_ref() == Some(&path);
        if let Some(cause) = read(&path).err().filter(|_| is_expected) {
            settings.log(Level::Warn, format_args!("cannot read NCCL's variables from {path:?}: {cause}"));
        }
    }
}

fn named() -> Option<PathBuf> {
    std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn paths() -> [Option<PathBuf>; 2] {
    [named().or_else(|| Some(std::env::home_dir()?.join(".nccl.conf"))), Some("/etc/nccl.conf".into())]
}

fn read(path: &Path) -> std::io::Result<String> {
    // Opening a pipe would block.
    if !std::fs::metadata(path)?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    tutti_sys::text::read_lossy(path, MAX_BYTES)
}

/// As in NCCL, the first line that assigns to `name` counts. The line may be written as for a shell.
fn value(text: &str, name: &str) -> Option<String> {
    text.split(['\n', '\r']).find_map(|line| {
        let (left, right) = line.split_once('=')?;
        let left = left.trim();
        if !left.strip_prefix("export").map_or(left, str::trim_start).eq_ignore_ascii_case(name) {
            return None;
        }
        let right = right.split(" #").next()?.split("\t#").next()?.trim();
        let unquoted = ['"', '\''].into_iter().find_map(|quote| right.strip_prefix(quote)?.strip_suffix(quote));
        Some(unquoted.unwrap_or(right).to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_write_it_gives_the_same_value() {
        for text in [
            "NCCL_SOCKET_IFNAME==eth0",
            "NCCL_SOCKET_IFNAME==eth0\r\n",
            "For this cluster\n\n# NCCL_SOCKET_IFNAME=lo\n  nccl_socket_ifname = =eth0  # the fast one\nNCCL_SOCKET_IFNAME=lo",
            "NCCL_SOCKET_IFNAME_2=lo\rexport NCCL_SOCKET_IFNAME=\"=eth0\"\r",
        ] {
            assert_eq!(value(text, "NCCL_SOCKET_IFNAME").as_deref(), Some("=eth0"), "{text:?}");
            assert_eq!(value(text, "NCCL_DEBUG"), None);
        }
    }
}
