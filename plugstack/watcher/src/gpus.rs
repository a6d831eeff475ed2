//! Which GPUs one process holds, by its open files and the drivers' accounts.

use std::time::Duration;

use gpu_affinity_core::node::{GpuIndex, GpuUsage};
use gpu_affinity_core::sys::{Process, process};
use gpu_affinity_core::worker::driver::{self, OpenDevices};

use crate::context::StepContext;
use crate::pace::Backoff;

/// What a process's variables and its task suggest, before any driver has answered.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    /// Its device 0.
    pub first: Option<GpuIndex>,
    /// The GPUs that it is likely to use.
    pub gpus: &'a [GpuIndex],
}

/// The questions to NVML about one process.
struct Questions {
    schedule: Backoff,
    /// The GPUs that the last answer gave it.
    last_answer: Vec<GpuIndex>,
}

/// The GPUs of one process, and the evidence for them.
#[derive(Default)]
pub struct GpuHold {
    /// The GPUs that it holds: by the driver, or where none answers, by its variables.
    pub held: Vec<GpuIndex>,
    /// Since when it has held any.
    pub since: Option<Duration>,
    /// The GPUs that a driver last listed it on.
    pub by_driver: Vec<GpuIndex>,
    /// `None` if it has opened no NVIDIA GPU, or once two answers have agreed.
    questions: Option<Questions>,
    nvidia_files: usize,
    /// Whether it opened those files itself, with CUDA loaded. A monitor opens them too.
    uses_cuda: bool,
    /// Whether it has opened a GPU whose kernel driver keeps no account of it.
    is_unaccounted: bool,
}

impl GpuHold {
    /// The state of a forked child, such as a data loader. It has its parent's descriptors, but no GPU context.
    pub fn forked(&self) -> Self {
        Self {
            nvidia_files: self.nvidia_files,
            ..Self::default()
        }
    }

    /// Forgets the evidence after an `exec`, which ends all the process's GPU contexts.
    pub fn forget_program(&mut self) {
        *self = Self {
            held: std::mem::take(&mut self.held),
            since: self.since,
            ..Self::default()
        };
    }

    /// Looks at the GPUs that the process has open.
    pub fn read_devices(
        &mut self,
        context: &StepContext,
        process: &Process,
        expected: Expected,
        now: Duration,
    ) {
        let (files, pid) = (context.files, process.pid);
        let open = OpenDevices::read(files, pid);
        // Each new context opens more.
        if open.nvidia > self.nvidia_files {
            self.nvidia_files = open.nvidia;
            // NVML may load CUDA to tell its version.
            self.uses_cuda = self.uses_cuda
                || (process.name != "nvidia-smi" && process::has_mapped(files, pid, "libcuda.so"));
            self.ask_again(now);
        }
        let has_render_node = !open.render.is_empty();
        self.is_unaccounted = has_render_node && !driver::kernel_keeps_account(files, pid, &open);
        if has_render_node {
            self.believe(
                &driver::kernel_usage(files, &context.config.node, pid, &open),
                expected,
            );
        }
    }

    /// Starts the questions to NVML about the process anew, if it uses CUDA.
    pub fn ask_again(&mut self, now: Duration) {
        if self.uses_cuda {
            self.questions = Some(Questions {
                schedule: Backoff::start(now),
                last_answer: Vec::new(),
            });
        }
    }

    pub fn has_question(&self, now: Duration) -> bool {
        self.questions
            .as_ref()
            .is_some_and(|it| it.schedule.is_due(now))
    }

    /// Takes what NVML says of the process. Each question takes the driver's locks, so there is no
    /// further one once two answers have named the same GPUs.
    pub fn take_answer(&mut self, usage: &[GpuUsage], expected: Expected, now: Duration) {
        let Some(mut questions) = self.questions.take() else {
            return;
        };
        let answer = self.believe(usage, expected);
        if answer.is_empty() || answer != questions.last_answer {
            questions.schedule.asked(now);
            questions.last_answer = answer;
            self.questions = Some(questions);
        }
    }

    /// Gives the GPUs that a driver's account shows to be in use. If it shows none, the earlier ones stay.
    fn believe(&mut self, usage: &[GpuUsage], expected: Expected) -> Vec<GpuIndex> {
        let used = driver::really_used(usage, expected.first, expected.gpus);
        if !used.is_empty() {
            self.by_driver = used.clone();
        }
        used
    }

    /// Settles which GPUs it holds. True if that has changed.
    pub fn update(&mut self, expected: &[GpuIndex], nvml_is_silent: bool, now: Duration) -> bool {
        let is_unanswered = self.is_unaccounted || (self.uses_cuda && nvml_is_silent);
        let held = match &self.by_driver[..] {
            [] if is_unanswered => expected,
            by_driver => by_driver,
        };
        if held == self.held {
            return false;
        }
        self.held = held.to_vec();
        self.since = if self.held.is_empty() {
            None
        } else {
            self.since.or(Some(now))
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often NVML is asked in a day about a process that it lists so, by the number of the question.
    fn questions(listed_on: impl Fn(usize) -> Option<usize>) -> usize {
        let mut hold = GpuHold {
            uses_cuda: true,
            ..GpuHold::default()
        };
        hold.ask_again(Duration::ZERO);
        let mut asked = 0;
        for now in (0..24 * 3600 * 4).map(|quarters| Duration::from_millis(250) * quarters) {
            if hold.has_question(now) {
                let usage = listed_on(asked).map(|gpu| GpuUsage {
                    gpu: GpuIndex(gpu),
                    bytes: Some(9 << 30),
                });
                let expected = Expected {
                    first: None,
                    gpus: &[],
                };
                hold.take_answer(usage.as_slice(), expected, now);
                asked += 1;
            }
        }
        asked
    }

    #[test]
    fn nvml_is_asked_until_two_answers_agree_and_at_most_fourteen_times() {
        assert_eq!(questions(|_| Some(2)), 2);
        assert_eq!(questions(|asked| (asked >= 3).then_some(2)), 5);
        assert_eq!(questions(|asked| Some(asked.min(1))), 3);
        assert_eq!(questions(|_| None), 14);
    }
}
