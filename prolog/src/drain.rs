//! Draining the node through `scontrol`. Slurm ignores a health check's exit code, and gives a
//! failed prolog only the reason "Prolog error".

use std::env;
use std::time::Instant;

use gpu_affinity_core::config::SlurmSettings;
use gpu_affinity_core::slurm;
use gpu_affinity_core::sys::quoted;

/// Drains the node if Slurm started this program for that, and says what was done.
pub(crate) fn drain(
    settings: &SlurmSettings,
    reason: &str,
    deadline: Instant,
) -> Result<String, String> {
    // A task has the node's name too, and `srun gpu-affinity-prolog` must not drain a cluster.
    let in_task = env::var_os("SLURM_TASK_PID").is_some();
    let node = match env::var("SLURMD_NODENAME") {
        Ok(node) if !in_task => node,
        _ => return Ok("nothing is drained: slurmd did not start this run".into()),
    };
    // scontrol would take `ALL`, a list or a range to mean other nodes.
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !node.starts_with(char::is_alphanumeric)
        || !node.chars().all(plain)
        || node.eq_ignore_ascii_case("all")
    {
        return Err(format!("{} is not the name of one node", quoted(&node)));
    }
    let scontrol = |arguments: &[&str]| {
        let limit = deadline.saturating_duration_since(Instant::now());
        slurm::run(settings, "scontrol", arguments, limit)
            .map_err(|why| format!("scontrol {}: {why}", arguments[0]))
    };
    // An update replaces the node's reason, so the existing reason is read first.
    let shown = scontrol(&["show", "node", &node])?;
    let reason = match (is_out_of_service(&shown), existing_reason(&shown)) {
        (true, Some(kept)) => {
            return Ok(format!(
                "{node} is already out of service, and keeps its reason: {kept}"
            ));
        }
        (false, Some(kept)) => format!("{kept}; {reason}"),
        (_, None) => reason.to_owned(),
    };
    let name = format!("NodeName={node}");
    let why = format!("Reason={reason}");
    scontrol(&["update", &name, "State=DRAIN", &why])?;
    Ok(format!("drained {node}: {reason}"))
}

fn is_out_of_service(shown: &str) -> bool {
    let state = (shown.split_whitespace()).find_map(|word| word.strip_prefix("State="));
    // Only whole words match, since a node with the flag POWER_DOWN still takes jobs.
    let mut flags = state.unwrap_or("").split(['+', '*']);
    flags.any(|flag| matches!(flag, "DRAIN" | "DOWN" | "FAIL"))
}

/// The reason's text, without the ` [user@time]` that scontrol adds.
fn existing_reason(shown: &str) -> Option<&str> {
    let line = (shown.lines()).find_map(|line| line.trim().strip_prefix("Reason="))?;
    let stamped = line
        .rsplit_once(" [")
        .filter(|(_, stamp)| stamp.contains('@'));
    Some(stamped.map_or(line, |(text, _)| text))
}
