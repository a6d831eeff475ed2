//! Runs the child, shows its progress, and gives up on it when it falls silent.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use gpu_affinity_core::limits::printable;
use gpu_affinity_core::numbering::CUDA_ORDER;

use super::child;
use super::progress::Progress;
use super::protocol::{Event, ROUNDS, Request, Sample};

/// What the child said.
#[derive(Debug, Default)]
pub struct Answer {
    /// The runtime's PCI addresses, by device number.
    pub devices: Vec<String>,
    /// The devices that had all their rounds.
    pub samples: Vec<(usize, Vec<Sample>)>,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

/// Why the child did not finish.
#[derive(Debug)]
pub enum Trouble {
    NoRuntime(String),
    Failed(String),
}

/// Runs the child. What it said before any trouble is kept.
pub fn ask(
    request: &Request,
    cuda_order: Option<&String>,
    limit: Duration,
) -> (Answer, Result<(), Trouble>) {
    let mut answer = Answer::default();
    let ended = run(request, cuda_order, limit, &mut answer);
    (answer, ended)
}

fn run(
    request: &Request,
    cuda_order: Option<&String>,
    limit: Duration,
    answer: &mut Answer,
) -> Result<(), Trouble> {
    let mut child = Command::new("/proc/self/exe")
        .args([child::COMMAND, &serde_json::json!(request).to_string()])
        .envs(cuda_order.map(|order| (CUDA_ORDER, order)))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| Trouble::Failed(format!("cannot start a child: {error}")))?;
    let (sender, events) = mpsc::channel();
    let stdout = child.stdout.take();
    thread::spawn(move || {
        let lines = stdout
            .into_iter()
            .flat_map(|it| BufReader::new(it).split(b'\n'));
        // The runtime may print lines of its own.
        let mut events = (lines.map_while(Result::ok))
            .filter_map(|line| serde_json::from_slice::<Event>(&line).ok());
        events.try_for_each(|event| sender.send(event))
    });
    let ended = listen(request, &events, limit, answer);
    // It is not waited for: a child that is stuck in a driver outlives SIGKILL.
    let _ = child.kill();
    ended
}

fn listen(
    request: &Request,
    events: &Receiver<Event>,
    limit: Duration,
    answer: &mut Answer,
) -> Result<(), Trouble> {
    let per_device = (request.numa.len() * ROUNDS) as u64;
    let mut doing = "starting".to_owned();
    let (mut device, mut samples) = (0, Vec::new());
    let mut progress = Progress::default();
    loop {
        progress.show(&format!("{}: {doing}", request.api));
        let event = events.recv_timeout(limit).map_err(|why| {
            Trouble::Failed(match why {
                RecvTimeoutError::Timeout => format!(
                    "the runtime gave no answer for {} s while {doing}; --timeout allows longer",
                    limit.as_secs()
                ),
                RecvTimeoutError::Disconnected => format!("the runtime crashed while {doing}"),
            })
        })?;
        match event {
            Event::NoRuntime(why) => return Err(Trouble::NoRuntime(printable(&why))),
            Event::Devices(devices) => {
                progress.all = per_device * devices.len() as u64;
                answer.devices = devices.iter().map(|it| printable(it)).collect();
            }
            Event::Note(note) => answer.notes.push(note),
            Event::Begin(number) => {
                (device, doing) = (number, format!("measuring device {number}"));
                samples.clear();
                progress.done = per_device * number as u64;
            }
            Event::Sample(sample) => {
                samples.push(sample);
                progress.done += 1;
            }
            Event::End => answer.samples.push((device, std::mem::take(&mut samples))),
            Event::Error(why) => {
                answer
                    .errors
                    .push(format!("{}: {}", request.api, printable(&why)))
            }
            Event::Done => return Ok(()),
        }
    }
}
