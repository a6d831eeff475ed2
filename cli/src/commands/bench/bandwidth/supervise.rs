//! Runs the child, shows its progress, and gives up on it when it falls silent.

use std::time::{Duration, Instant};

use gpu_affinity_core::sys::child::{Child, answer};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::child::{self, Event, ROUNDS, Request};

/// Runs the child, and returns its events. If the child crashes or hangs, the last event is an error that says so.
pub fn ask(request: &Request, limit: Duration) -> std::io::Result<Vec<Event>> {
    let work = || answer(&child::run(request).map_or_else(Event::NoRuntime, |()| Event::Done));
    let mut child = Child::fork(&[], work)?;
    let bar = ProgressBar::new(1).with_finish(ProgressFinish::AndClear);
    bar.set_style(
        ProgressStyle::with_template("[{bar:20}] {percent:>3}% {msg}")
            .map_err(std::io::Error::other)?,
    );
    let per_device = request.numa.len() * ROUNDS;
    let mut events = Vec::new();
    let mut doing = "starting".to_owned();
    let mut last_heard = Instant::now();
    let trouble = loop {
        bar.set_message(format!("{}: {doing}", request.api));
        let has_ended = child.wait(Duration::from_millis(50)).is_ok();
        for event in child.answers() {
            match &event {
                Event::Devices(devices) => bar.set_length((per_device * devices.len()) as u64),
                Event::Progress(device, done) => {
                    doing = format!("measuring device {device}");
                    bar.set_position((per_device * device + done) as u64);
                }
                _ => {}
            }
            events.push(event);
            last_heard = Instant::now();
        }
        if matches!(events.last(), Some(Event::Done | Event::NoRuntime(_))) {
            break None;
        } else if has_ended {
            break Some(format!("the runtime crashed while {doing}"));
        } else if last_heard.elapsed() > limit {
            break Some(format!(
                "the runtime gave no answer for {} s while {doing}; --timeout allows longer",
                limit.as_secs()
            ));
        }
    };
    events.extend(trouble.map(Event::Error));
    bar.suspend(|| eprint!("{}", child.stderr()));
    Ok(events)
}
