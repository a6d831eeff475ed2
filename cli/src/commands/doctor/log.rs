//! Whether the steps' log lines are kept anywhere. `report` and `summary` are of no use without them.

use gpu_affinity_core::config::Arguments;
use gpu_affinity_core::slurm::log_file;

use super::cluster::Cluster;
use super::finding::{Diagnosis, DoctorCheck};

/// The levels of Slurm's logging that drop a message of level `info`, by name and by number.
const BELOW_INFO: [&str; 6] = ["quiet", "fatal", "error", "0", "1", "2"];

pub fn check(cluster: &Cluster, arguments: &Arguments) -> Option<Diagnosis> {
    if arguments.disable {
        return None;
    }
    if let Some(path) = arguments.log_file(&cluster.name) {
        let why = log_file::check(&path).err()?;
        return Some(Diagnosis::fault(
            DoctorCheck::Log,
            format!("the plugin cannot write {}: {why}", path.display()),
            "give log= a file in an existing directory that only root or SlurmUser can change",
        ));
    }
    Some(Diagnosis::advice(
        DoctorCheck::Log,
        format!(
            "slurm.conf has {}, so the plugin's log lines go nowhere and `summary` has nothing to read",
            setting_that_drops_lines(cluster)?
        ),
        "add log=/var/log/gpu-affinity-%n.log to the plugin's line",
    ))
}

fn setting_that_drops_lines(cluster: &Cluster) -> Option<String> {
    let is_below_info = |level: &str| BELOW_INFO.contains(&&*level.to_lowercase());
    let file = cluster.value("SlurmdLogFile");
    match cluster.value("SlurmdSyslogDebug") {
        Some(level) if !is_below_info(level) => return None,
        Some(level) if file.is_none() => return Some(format!("SlurmdSyslogDebug={level}")),
        _ => {}
    }
    if file == Some("/dev/null") {
        return Some("SlurmdLogFile=/dev/null".into());
    }
    let level = cluster.value("SlurmdDebug")?;
    is_below_info(level).then(|| format!("SlurmdDebug={level}"))
}
