//! srun's `--cpu-bind`, and the CPUs that it gives each task.

use gpu_affinity_core::node::{Node, NumaId};
use gpu_affinity_core::plan::CpuBind;
use gpu_affinity_core::sys::{CpuSet, limits, quoted};

/// A value of `--cpu-bind`.
#[derive(Debug, Clone, Default)]
pub struct Binding {
    pub kind: CpuBind,
    /// Whether it is `cores`.
    pub whole_cores: bool,
    /// The entries of a map or a mask, which the tasks take in turn.
    list: Vec<CpuSet>,
    /// Whether the entries of `list` are NUMA nodes, and not CPUs.
    lists_numa: bool,
}

impl Binding {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (words, list) = text.split_once([':', '=']).unwrap_or((text, ""));
        let mut binding = Self::default();
        for word in words.to_ascii_lowercase().split(',') {
            match word {
                "q" | "quiet" | "v" | "verbose" | "thread" | "threads" => {}
                "core" | "cores" => binding.whole_cores = true,
                "no" | "none" => binding.kind = CpuBind::Unbound,
                "rank" | "rank_ldom" | "socket" | "sockets" | "ldom" | "ldoms" => {
                    binding.kind = CpuBind::Automatic
                }
                "map_cpu" | "mask_cpu" | "map_ldom" | "mask_ldom" => {
                    binding.kind = CpuBind::Explicit;
                    binding.lists_numa = word.ends_with("ldom");
                    binding.list = entries(list, word.starts_with("mask"))?;
                }
                _ => {
                    return Err(format!(
                        "{} is not one of srun's words, such as cores, none or map_cpu:0,16",
                        quoted(word)
                    ));
                }
            }
        }
        Ok(binding)
    }

    /// Each task's CPUs, if a list names them.
    pub fn masks(&self, node: &Node, job: &CpuSet, tasks: usize) -> Option<Vec<CpuSet>> {
        let cpus = |entry: &CpuSet| {
            if self.lists_numa {
                &node.cpus_of(&Vec::from_iter(entry.iter().map(NumaId))) & job
            } else {
                entry.clone()
            }
        };
        if self.list.is_empty() {
            return None;
        }
        Some(self.list.iter().cycle().take(tasks).map(cpus).collect())
    }
}

/// Parses a list such as `0,16*2` or `0xff,0xff00`. Slurm lets `verbose` follow the list.
fn entries(list: &str, are_masks: bool) -> Result<Vec<CpuSet>, String> {
    let is_entry = |text: &&str| !["", "q", "quiet", "v", "verbose"].contains(text);
    let mut all = Vec::new();
    for text in list.split(',').filter(is_entry) {
        let (value, times) = text.split_once('*').unwrap_or((text, "1"));
        let set = match (are_masks, value.strip_prefix("0x")) {
            (true, _) => CpuSet::from_mask(value).ok(),
            (false, Some(digits)) => set_of_one(u32::from_str_radix(digits, 16).ok()),
            (false, None) => set_of_one(value.parse().ok()),
        };
        let (Some(set), Ok(times)) = (set, times.parse::<usize>()) else {
            let what = if are_masks {
                "hexadecimal mask"
            } else {
                "number"
            };
            return Err(format!("{} is not a {what}", quoted(text)));
        };
        all.extend(std::iter::repeat_n(
            set,
            times.min(limits::TASKS - all.len()),
        ));
    }
    Ok(all)
}

fn set_of_one(number: Option<u32>) -> Option<CpuSet> {
    let number = number.filter(|&number| number < limits::CPUS)?;
    Some([number].into_iter().collect())
}
