//! Reading files that may hang in a driver, under a time limit.
//!
//! A read that waits for a driver's lock cannot be interrupted, and a process cannot end while one
//! of its threads waits so. Such files are therefore read by a *reader*: a process that is left
//! behind if it does not finish. It shares this process's memory, as the child of `posix_spawn`
//! does, because copying slurmstepd's would cost more than all the reading.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io::{self, PipeReader};
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};
use std::{fs, ptr, slice};

use libc::{c_int, c_long, c_void};

use super::sys::check;

/// A reader's name in `ps`.
const NAME: &CStr = c"gpu-aff-reader";
/// An answer starts with the file's position, and its length or the error's negated number.
const HEADER: usize = 8;
/// The most that is read of a file.
pub(crate) const MOST_BYTES: usize = 4096 - HEADER;
/// A reader's room for answers. It ends when the next might not fit, and another takes over.
const ROOM: usize = 16 << 10;
const STACK_BYTES: usize = 32 << 10;
/// After this long another reader takes the files that are left, so that one cannot hold up the rest.
const PATIENCE: Duration = Duration::from_millis(20);

/// What became of one file.
#[derive(Debug)]
pub(crate) enum Answer {
    Read(Vec<u8>),
    /// The error's number.
    Failed(i32),
    /// There was none in time. The reader that had begun the file, if any, has been told to die.
    Withheld(Option<i32>),
}

/// Reads the first `bytes` of each file, and returns within `limit` whatever the files do.
pub(crate) fn read_all(paths: Vec<CString>, bytes: usize, limit: Duration) -> Vec<Answer> {
    let deadline = Instant::now() + limit;
    let work = Arc::new(Work {
        readers: paths.iter().map(|_| AtomicI32::new(0)).collect(),
        paths,
        next: AtomicUsize::new(0),
        bytes: bytes.min(MOST_BYTES),
    });
    let mut answers: Vec<Option<Answer>> = work.paths.iter().map(|_| None).collect();
    let mut cannot_start = None;
    let mut readers = Vec::new();
    let _blocked = BlockedSignals::new();
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if work.next.load(SeqCst) < work.paths.len() {
            match Reader::start(&work) {
                Ok(reader) => readers.push(reader),
                Err(error) => cannot_start = error.raw_os_error(),
            }
        }
        if readers.is_empty() {
            break;
        }
        let mut ended = wait_for_an_end(&readers, left.min(PATIENCE)).into_iter();
        readers.retain_mut(|reader| {
            reader.has_ended = ended.next() == Some(true);
            reader.collect(&mut answers);
            !reader.has_ended
        });
    }
    drop(readers);
    let missing = |reader: &AtomicI32| match reader.load(SeqCst) {
        0 => cannot_start.map_or(Answer::Withheld(None), Answer::Failed),
        pid => Answer::Withheld(Some(pid)),
    };
    (answers.into_iter().zip(&work.readers))
        .map(|(answer, reader)| answer.unwrap_or_else(|| missing(reader)))
        .collect()
}

/// Whether this process is a reader that cannot die, because a driver still holds it.
pub(crate) fn is_stuck(pid: i32) -> bool {
    let asleep = format!("{pid} ({}) D ", NAME.to_string_lossy());
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.starts_with(&asleep))
}

/// The files, which the readers take one at a time.
struct Work {
    paths: Vec<CString>,
    /// The position of the first file that no reader has taken.
    next: AtomicUsize,
    /// For each file, the reader that took it, or 0.
    readers: Vec<AtomicI32>,
    bytes: usize,
}

/// All the memory that one reader uses.
struct Memory {
    work: Arc<Work>,
    /// Nothing is written to it. It closes when the reader ends.
    pipe: RawFd,
    _stack: Vec<u128>,
    /// The start of `_room`. The reader writes only past the first `filled` bytes.
    answers: AtomicPtr<u8>,
    filled: AtomicUsize,
    _room: Vec<u8>,
}

struct Reader {
    pid: i32,
    pipe: PipeReader,
    /// Freed only once the reader is known to have ended.
    memory: ManuallyDrop<Arc<Memory>>,
    has_ended: bool,
}

impl Reader {
    fn start(work: &Arc<Work>) -> io::Result<Self> {
        let (pipe, writing_end) = io::pipe()?;
        let mut stack = Vec::with_capacity(STACK_BYTES / size_of::<u128>());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let mut room = Vec::with_capacity(ROOM);
        let memory = Arc::new(Memory {
            work: Arc::clone(work),
            pipe: writing_end.as_raw_fd(),
            _stack: stack,
            answers: AtomicPtr::new(room.as_mut_ptr()),
            filled: AtomicUsize::new(0),
            _room: room,
        });
        let argument = Arc::as_ptr(&memory).cast_mut().cast();
        // With no exit signal, it is hidden from slurmstepd's own `wait`.
        // SAFETY: the stack and the argument live until the reader has ended (see `drop`), and
        // `serve` touches no other memory but `errno`.
        let pid = check(unsafe { libc::clone(serve, top.cast(), libc::CLONE_VM, argument) })?;
        Ok(Self {
            pid,
            pipe,
            memory: ManuallyDrop::new(memory),
            has_ended: false,
        })
    }

    /// Copies the answers that the reader has given so far.
    fn collect(&self, answers: &mut [Option<Answer>]) {
        let (start, filled) = (&self.memory.answers, &self.memory.filled);
        // SAFETY: the reader has written these bytes of its room, and never writes them again.
        let mut rest = unsafe { slice::from_raw_parts(start.load(SeqCst), filled.load(SeqCst)) };
        while let Some((&[a, b, c, d, e, f, g, h], after)) = rest.split_first_chunk() {
            let result = i32::from_ne_bytes([e, f, g, h]);
            let (text, after) = after.split_at(result.max(0) as usize);
            answers[u32::from_ne_bytes([a, b, c, d]) as usize] = Some(match result {
                0.. => Answer::Read(text.to_vec()),
                _ => Answer::Failed(-result),
            });
            rest = after;
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if !self.has_ended {
            // It is not waited for, since a driver may never let it go.
            // SAFETY: the process is a child that has not been reaped, so the number is still its own.
            unsafe { libc::kill(self.pid, libc::SIGKILL) };
            return;
        }
        // SAFETY: no status is asked for.
        if unsafe { libc::waitpid(self.pid, ptr::null_mut(), libc::__WCLONE) } == self.pid {
            // SAFETY: the reader is gone, and this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

/// For each reader, whether it has ended. Its pipe closes then.
fn wait_for_an_end(readers: &[Reader], limit: Duration) -> Vec<bool> {
    let watch = |reader: &Reader| libc::pollfd {
        fd: reader.pipe.as_raw_fd(),
        events: 0,
        revents: 0,
    };
    let mut pipes: Vec<_> = readers.iter().map(watch).collect();
    let milliseconds = limit.as_millis() as c_int + 1;
    // SAFETY: the pointer and the count are those of `pipes`.
    unsafe { libc::poll(pipes.as_mut_ptr(), pipes.len() as _, milliseconds) };
    pipes.iter().map(|pipe| pipe.revents != 0).collect()
}

/// A reader's whole life. It runs on the starting thread's `errno` and locks, so it only makes raw
/// system calls: it must not allocate or panic. That thread meanwhile makes no call that sets `errno`.
extern "C" fn serve(memory: *mut c_void) -> c_int {
    // SAFETY: `Reader::start` passes a `Memory` that outlives this process.
    let memory = unsafe { &*memory.cast::<Memory>() };
    let Memory { work, pipe, .. } = memory;
    let call = |number, [a, b, c]: [usize; 3]| -> c_long {
        // SAFETY: each call below takes at most three words, and each pointer among them is to a
        // C string or to a buffer of the length beside it.
        unsafe { libc::syscall(number, a, b, c) }
    };
    let name = [libc::PR_SET_NAME as usize, NAME.as_ptr() as usize, 0];
    call(libc::SYS_prctl, name);
    // Slurm waits for a step's sockets and pipes to close, so a reader keeps only its own pipe, as 0.
    call(libc::SYS_dup3, [*pipe as usize, 0, 0]);
    if call(libc::SYS_close_range, [1, u32::MAX as usize, 0]) < 0 {
        // Before Linux 5.9. Numbers are handed out from the lowest, and our callers hold few.
        for descriptor in 1..1024 {
            call(libc::SYS_close, [descriptor, 0, 0]);
        }
    }
    let pid = call(libc::SYS_getpid, [0; 3]) as i32;
    let mut filled = 0;
    while filled + HEADER + work.bytes <= ROOM {
        let answer = memory.answers.load(SeqCst).wrapping_add(filled);
        let position = work.next.fetch_add(1, SeqCst);
        let Some((path, reader)) = work.paths.get(position).zip(work.readers.get(position)) else {
            break;
        };
        reader.store(pid, SeqCst);
        let or_error = |result: c_long| match result {
            0.. => result as i32,
            _ => -io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::EIO),
        };
        let flags = (libc::O_RDONLY | libc::O_NONBLOCK) as usize;
        let open = [libc::AT_FDCWD as usize, path.as_ptr() as usize, flags];
        let mut result = or_error(call(libc::SYS_openat, open));
        if let Ok(file) = usize::try_from(result) {
            // A driver hands over its file in one piece.
            let text = answer.wrapping_add(HEADER) as usize;
            result = or_error(call(libc::SYS_read, [file, text, work.bytes]));
            call(libc::SYS_close, [file, 0, 0]);
        }
        let header = [position as i32, result];
        // SAFETY: the loop's condition keeps these bytes within the room, and they are past `filled`.
        unsafe { answer.cast::<[i32; 2]>().write_unaligned(header) };
        filled += HEADER + result.max(0) as usize;
        memory.filled.store(filled, SeqCst);
    }
    0
}

/// Blocks this thread's signals while it lives. Readers inherit that, and so never run a handler.
struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    fn new() -> Self {
        // SAFETY: a set of signals is plain bits.
        let [mut all, mut before]: [libc::sigset_t; 2] = unsafe { mem::zeroed() };
        // SAFETY: the set is a live local.
        unsafe { libc::sigfillset(&mut all) };
        // SAFETY: both sets are live locals.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before) };
        Self(before)
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that `new` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn each_file_gets_its_own_answer_even_past_one_readers_room() {
        let directory = tempfile::tempdir().unwrap();
        let path = |number: usize| directory.path().join(number.to_string());
        let text = |number: usize| vec![number as u8; number * 50];
        (1..100).for_each(|number| fs::write(path(number), text(number)).unwrap());
        let paths = (0..100).map(|number| CString::new(path(number).as_os_str().as_bytes()));
        let paths = paths.collect::<Result<_, _>>().unwrap();
        let answers = read_all(paths, usize::MAX, Duration::from_secs(60));
        assert!(matches!(answers[0], Answer::Failed(libc::ENOENT)));
        for (number, answer) in answers.iter().enumerate().skip(1) {
            let expected = &text(number)[..MOST_BYTES.min(number * 50)];
            assert!(matches!(answer, Answer::Read(read) if read == expected));
        }
    }
}
