//! Streams one log through a buffer of fixed size.

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use memchr::{memchr, memchr_iter, memmem, memrchr};

use super::line::PREFIX;
use super::totals::Totals;

const BUFFER_BYTES: usize = 256 << 10;
/// How much is kept of a line that fills the whole buffer. The end of the line is kept, since a log that was
/// truncated in place begins with a long run of zeros, followed by a whole line.
const TAIL_BYTES: usize = 4096;

const GZIP: &[u8] = b"\x1f\x8b";
/// Formats that would otherwise be taken for logs with none of our lines: each one's first bytes, its description,
/// and the command that turns it into text.
const NOT_TEXT: [(&[u8], &str, &str); 6] = [
    (b"\xfd7zXZ\0", "compressed with xz", "xzcat"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "zstdcat"),
    (b"BZh", "compressed with bzip2", "bzcat"),
    (b"LPKSHHRH", "a systemd journal", "journalctl --file"),
    (b"\xff\xfe", "UTF-16", "iconv -f UTF-16"),
    (b"\xfe\xff", "UTF-16", "iconv -f UTF-16"),
];

/// How a log ended.
pub enum End {
    Whole,
    /// Its compressed data stops early, as while logrotate is still writing it.
    Damaged(io::Error),
}

/// Adds a log, plain or gzipped, to the totals.
pub fn log(mut input: impl Read, totals: &mut Totals) -> io::Result<End> {
    let mut start = Vec::new();
    input.by_ref().take(8).read_to_end(&mut start)?;
    if let Some((_, what, tool)) = NOT_TEXT.iter().find(|it| start.starts_with(it.0)) {
        return Err(io::Error::other(format!(
            "it is {what}; use `{tool} FILE | gpu-affinity summary`"
        )));
    }
    let whole = start.as_slice().chain(input);
    if !start.starts_with(GZIP) {
        return lines(whole, totals).map(|()| End::Whole);
    }
    match lines(MultiGzDecoder::new(whole), totals) {
        Err(error) if error.raw_os_error().is_none() => {
            totals.damaged_files += 1;
            Ok(End::Damaged(error))
        }
        other => other.map(|()| End::Whole),
    }
}

fn lines(mut input: impl Read, totals: &mut Totals) -> io::Result<()> {
    let finder = memmem::Finder::new(PREFIX);
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut held = 0;
    let result = loop {
        let length = match input.read(&mut buffer[held..]) {
            Ok(0) => break Ok(()),
            Ok(length) => length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => break Err(error),
        };
        let filled = held + length;
        let used = match memrchr(b'\n', &buffer[held..filled]) {
            Some(newline) => {
                whole_lines(&buffer[..=held + newline], &finder, totals);
                held + newline + 1
            }
            None if filled == BUFFER_BYTES => BUFFER_BYTES - TAIL_BYTES,
            None => 0,
        };
        buffer.copy_within(used..filled, 0);
        held = filled - used;
    };
    if held > 0 {
        buffer[held] = b'\n';
        whole_lines(&buffer[..=held], &finder, totals);
    }
    result
}

/// Adds complete lines to the totals. Most lines are Slurm's own, so the search jumps from one of our prefixes to
/// the next. Only a line's first prefix counts: a later one is a user's text, quoted in a warning.
fn whole_lines(mut text: &[u8], finder: &memmem::Finder, totals: &mut Totals) {
    totals.lines += memchr_iter(b'\n', text).count() as u64;
    while let Some(found) = finder.find(text) {
        let start = memrchr(b'\n', &text[..found]).map_or(0, |newline| newline + 1);
        let end = memchr(b'\n', &text[found..]).map_or(text.len(), |newline| found + newline);
        totals.add(&text[start..found], &text[found + PREFIX.len()..end]);
        text = &text[end..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = "[7.0] gpu-affinity: job=7 step=0 mode=auto result=placed tasks=4 \
        local_before=1 local_after=4 traded=no";

    /// Gives a few bytes at a time, as a pipe may.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = buffer.len().min(self.1);
            self.0.read(&mut buffer[..length])
        }
    }

    #[test]
    fn the_totals_do_not_depend_on_how_the_bytes_arrive() {
        let hole = "\0".repeat(2 * BUFFER_BYTES - 50);
        let text = format!("{hole}{LINE}\nother\n\n{LINE}\r\n{LINE}");
        for step in [1, 7, 4096, BUFFER_BYTES] {
            let mut totals = Totals::default();
            log(Trickle(text.as_bytes(), step), &mut totals).unwrap();
            assert_eq!((totals.lines, totals.all.tasks), (5, 12), "{step}");
        }
    }
}
