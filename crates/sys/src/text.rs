//! Reads the text files that people write, and prints tables.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The text of a file of at most `limit` bytes. It is UTF-8, or UTF-16 with a byte-order mark.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    let (text, is_damaged) = decode(path, limit)?;
    if is_damaged {
        let line =
            1 + text.chars().take_while(|&it| it != char::REPLACEMENT_CHARACTER).filter(|&it| it == '\n').count();
        return Err(io::Error::other(format!("it is not UTF-8 text (line {line})")));
    }
    Ok(text)
}

/// The same for a file of another program's, whose comments may be in any encoding.
pub fn read_lossy(path: &Path, limit: u64) -> io::Result<String> {
    decode(path, limit).map(|(text, _)| text)
}

/// Also says whether any bytes had to be replaced.
fn decode(path: &Path, limit: u64) -> io::Result<(String, bool)> {
    let too_large = || {
        let (count, unit) = if limit >= 1 << 20 { (limit >> 20, "MiB") } else { (limit >> 10, "KiB") };
        io::Error::other(format!("it is larger than {count} {unit}"))
    };
    let file = File::open(path)?;
    if file.metadata()?.len() > limit {
        return Err(too_large());
    }
    // A pipe does not say how long it is.
    let mut bytes = Vec::new();
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(too_large());
    }
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(io::Error::other("it is not UTF-8 text"));
    }
    Ok((text.into_owned(), is_damaged))
}

/// Another process's text, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

/// Lines of `rows` under `headings`, in columns. A heading that starts with `<` is of a column of words, which keeps to
/// the left. The others keep to the right.
pub fn table<Row: AsRef<[String]>>(headings: &[impl AsRef<str>], rows: impl IntoIterator<Item = Row>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let titles: Vec<_> = headings.iter().map(|heading| heading.as_ref().trim_start_matches('<').to_owned()).collect();
    let lines = || [&titles[..]].into_iter().chain(rows.iter().map(Row::as_ref));
    let width = |column: usize| lines().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let mut text = String::new();
    for cells in lines() {
        let pad = |(column, cell): (usize, &String)| {
            let width = widths[column];
            if headings[column].as_ref().starts_with('<') {
                format!("{cell:width$}")
            } else {
                format!("{cell:>width$}")
            }
        };
        text += cells.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8], read: fn(&Path, u64) -> io::Result<String>) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path(), 1 << 10).map_err(|error| error.to_string())
    }

    #[test]
    fn a_byte_order_mark_names_the_encoding() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(read_bytes(bytes, read).unwrap(), "a\u{e9}");
        }
    }

    #[test]
    fn what_is_no_text_or_too_long_is_refused_with_the_cause() {
        assert_eq!(read_bytes(b"a\n\xe9", read).unwrap_err(), "it is not UTF-8 text (line 2)");
        assert_eq!(read_bytes(b"a\n\xe9", read_lossy).unwrap(), "a\n\u{fffd}");
        assert_eq!(read_bytes(b"a\0b\0", read_lossy).unwrap_err(), "it is not UTF-8 text");
        assert_eq!(read_bytes(&[b'a'; 1025], read).unwrap_err(), "it is larger than 1 KiB");
    }

    #[test]
    fn words_keep_to_the_left_and_numbers_to_the_right() {
        let rows = [["ring", "7", ""], ["one_shot", "12.5", "best"]].map(|row| row.map(String::from));
        assert_eq!(table(&["<name", "us", "<"], rows), "name        us\nring         7\none_shot  12.5  best\n");
    }
}
