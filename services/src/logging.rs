//! The `log` back end of the prolog and the watcher: stderr and syslog.
#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{panic, process};

use log::{Level, LevelFilter, Log, Metadata, Record};
use syslog::{Facility, Formatter3164, LoggerBackend};

static NAME: OnceLock<&str> = OnceLock::new();

type Syslog = syslog::Logger<LoggerBackend, Formatter3164>;

/// Connects to syslog at the first message, so a healthy node never connects. It holds `None` once
/// syslog has failed.
struct Logger(OnceLock<Mutex<Option<Syslog>>>);

/// Sends messages, and panics too, to stderr and syslog, under this program's name.
pub fn start(name: &'static str) {
    NAME.get_or_init(|| name);
    static LOGGER: Logger = Logger(OnceLock::new());
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    // A panic's own text goes to stderr without locks: it may have come from the logger.
    panic::set_hook(Box::new(|panic| {
        let text = panic.to_string().replace('\n', " ");
        to_stderr(&text);
        if let Some(mut syslog) = connect() {
            let _ = syslog.err(text);
        }
    }));
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let text = record.args().to_string();
        text.lines().for_each(to_stderr);
        let Ok(mut slot) = self.0.get_or_init(|| Mutex::new(connect())).lock() else {
            return;
        };
        for line in text.lines() {
            let Some(syslog) = slot.as_mut() else {
                break;
            };
            let sent = match record.level() {
                Level::Error => syslog.err(line),
                Level::Warn => syslog.warning(line),
                _ => syslog.info(line),
            };
            if sent.is_err() {
                *slot = None;
            }
        }
    }

    fn flush(&self) {}
}

fn name() -> &'static str {
    NAME.get().unwrap_or(&"")
}

fn to_stderr(line: &str) {
    // If stderr is closed, the line still goes to syslog.
    let _ = io::stderr().write_all(format!("{}: {line}\n", name()).as_bytes());
}

fn connect() -> Option<Syslog> {
    let syslog = syslog::unix(Formatter3164 {
        facility: Facility::LOG_DAEMON,
        hostname: None,
        process: name().into(),
        pid: process::id(),
    })
    .ok()?;
    // A stopped syslog daemon fills its socket, and a write would then wait for ever.
    let limit = Some(Duration::from_millis(100));
    match &syslog.backend {
        LoggerBackend::Unix(socket) => socket.set_write_timeout(limit).ok()?,
        LoggerBackend::UnixStream(socket) => socket.get_ref().set_write_timeout(limit).ok()?,
        _ => return None,
    }
    Some(syslog)
}
