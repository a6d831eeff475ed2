//! Slurm's configuration, as it applies to this host.

use std::path::{Path, PathBuf};
use std::{env, fs, io, slice};

use gpu_affinity_core::slurm::{conf_lines, conf_value};

use super::hostlist;

/// The lines of Slurm's files, without comments.
#[derive(Debug)]
pub struct Cluster {
    /// Where the files are. On a configless node, that is slurmd's copy of the controller's.
    pub directory: PathBuf,
    /// This host's `NodeName`.
    pub name: String,
    pub slurm: Vec<String>,
    pub cgroup: Vec<String>,
    pub gres: Vec<String>,
}

/// The value of `Key=value` on one line.
pub fn field<'a>(line: &'a String, key: &str) -> Option<&'a str> {
    conf_value(slice::from_ref(line), key)
}

impl Cluster {
    pub fn read(conf: &Path, name: Option<&str>) -> Result<Self, String> {
        let read = |path: &Path| match conf_lines(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            other => other.map_err(|error| format!("{}: {error}", path.display())),
        };
        let slurm = read(conf)?;
        let name = name
            .map(str::to_owned)
            .or_else(|| env::var("SLURMD_NODENAME").ok());
        Ok(Self {
            directory: conf.with_file_name(""),
            name: name.unwrap_or_else(|| name_by_host(&slurm)),
            cgroup: read(&conf.with_file_name("cgroup.conf"))?,
            gres: read(&conf.with_file_name("gres.conf"))?,
            slurm,
        })
    }

    /// A setting of slurm.conf.
    pub fn value(&self, key: &str) -> Option<&str> {
        conf_value(&self.slurm, key)
    }

    /// Whether a comma list in slurm.conf has this word, with or without its `type/`.
    pub fn lists(&self, key: &str, word: &str) -> bool {
        let mut words = self.value(key).unwrap_or("").split(',');
        words.any(|listed| {
            listed
                .rsplit('/')
                .next()
                .is_some_and(|it| it.eq_ignore_ascii_case(word))
        })
    }

    /// Whether task/cgroup enforces this setting of cgroup.conf.
    pub fn constrains(&self, key: &str) -> bool {
        let yes = |value: &str| ["yes", "true", "up", "1"].contains(&&*value.to_lowercase());
        self.lists("TaskPlugin", "cgroup") && conf_value(&self.cgroup, key).is_some_and(yes)
    }

    /// Whether a list of node names has this host.
    pub fn is_named_in(&self, list: &str) -> bool {
        hostlist::expand(list).contains(&self.name)
    }

    /// This host's `NodeName=` line as written, and with its defaults before it.
    pub fn node(&self) -> Option<(&String, String)> {
        let mut nodes = self.records("NodeName").into_iter();
        nodes.find(|(line, _)| field(line, "NodeName").is_some_and(|list| self.is_named_in(list)))
    }

    /// The lines of the partitions that hold this host, with their defaults before them.
    pub fn partitions(&self) -> Vec<String> {
        let holds = |line: &String| field(line, "Nodes").is_some_and(|list| self.is_member(list));
        self.records("PartitionName")
            .into_iter()
            .map(|(_, full)| full)
            .filter(holds)
            .collect()
    }

    fn is_member(&self, list: &str) -> bool {
        let node = self.node().map(|(_, full)| full).unwrap_or_default();
        let features = field(&node, "Features")
            .or(field(&node, "Feature"))
            .unwrap_or("");
        let in_set = |set: &String| {
            field(set, "Nodes").is_some_and(|nodes| self.is_named_in(nodes))
                || field(set, "Feature").is_some_and(|it| features.split(',').any(|own| own == it))
        };
        let names = hostlist::expand(list);
        let named =
            |set: &&String| field(set, "NodeSet").is_some_and(|it| names.contains(&it.into()));
        list.eq_ignore_ascii_case("ALL")
            || names.contains(&self.name)
            || self.slurm.iter().filter(named).any(in_set)
    }

    /// A record named `DEFAULT` lends its values to those after it.
    fn records(&self, key: &str) -> Vec<(&String, String)> {
        let mut defaults = String::new();
        let mut records = Vec::new();
        for line in &self.slurm {
            match field(line, key) {
                Some(name) if name.eq_ignore_ascii_case("DEFAULT") => {
                    defaults += &format!("{line} ")
                }
                Some(_) => records.push((line, format!("{defaults}{line}"))),
                None => {}
            }
        }
        records
    }
}

/// As slurmd finds its own name: the short host name, through `NodeHostname=` if that has it.
fn name_by_host(slurm: &[String]) -> String {
    let full = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let short = full.trim().split('.').next().unwrap_or("");
    let alias = slurm.iter().find_map(|line| {
        let names = hostlist::expand(field(line, "NodeName")?);
        let hosts = field(line, "NodeHostname").map_or(names.clone(), hostlist::expand);
        let position = hosts
            .iter()
            .position(|host| host == short || host == full.trim())?;
        names.get(position).cloned()
    });
    alias.unwrap_or(short.to_owned())
}
