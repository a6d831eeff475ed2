//! Slurm's configuration files, as they apply to this host.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{env, fs, io};

use gpu_affinity_core::slurm::{ConfLine, conf_pairs, read_conf};

use super::hostlist;
use super::release::{self, Release};

/// Where distributions, a source build and AWS put `PluginDir`.
const PLUGIN_DIRS: &str = "/usr/lib/x86_64-linux-gnu/slurm-wlm:/usr/lib/aarch64-linux-gnu/slurm-wlm:\
    /usr/lib/x86_64-linux-gnu/slurm:/usr/lib/aarch64-linux-gnu/slurm:/usr/lib64/slurm:/usr/local/lib/slurm:\
    /opt/slurm/lib/slurm";

/// The lines of Slurm's files.
#[derive(Debug)]
pub struct Cluster {
    /// slurm.conf. On a configless node, that is slurmd's copy of the controller's.
    pub conf: PathBuf,
    /// This host's `NodeName`.
    pub name: String,
    pub slurm: Vec<ConfLine>,
    pub cgroup: Vec<ConfLine>,
    pub gres: Vec<ConfLine>,
}

/// A `NodeName=` or `PartitionName=` line, with the values that it inherits from earlier `DEFAULT` lines.
#[derive(Debug, Clone)]
pub struct ConfRecord<'a> {
    /// The value of its first key: a partition's name, or a list of nodes.
    pub name: &'a str,
    pub line: &'a ConfLine,
    /// The inherited values, by their key in lower case.
    defaults: Rc<BTreeMap<String, &'a str>>,
}

impl<'a> ConfRecord<'a> {
    pub fn get(&self, key: &str) -> Option<&'a str> {
        field(self.line, key).or_else(|| self.defaults.get(&key.to_lowercase()).copied())
    }

    /// Whether a key has this value, in any case.
    pub fn says(&self, key: &str, word: &str) -> bool {
        self.get(key)
            .is_some_and(|it| it.eq_ignore_ascii_case(word))
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.parse::<u16>().ok().map(u32::from)
    }
}

/// The value of `Key=value` anywhere on a line.
pub fn field<'a>(line: &'a ConfLine, key: &str) -> Option<&'a str> {
    let named = conf_pairs(&line.text).filter(|(name, _)| name.eq_ignore_ascii_case(key));
    named.last().map(|(_, value)| value)
}

/// The value of a line's first key, if it is this one. The first key decides what a line is.
pub fn head<'a>(line: &'a ConfLine, key: &str) -> Option<&'a str> {
    let (name, value) = conf_pairs(&line.text).next()?;
    name.eq_ignore_ascii_case(key).then_some(value)
}

/// The line that sets a key, and its value. Of several, the last counts.
pub fn setting<'a>(lines: &'a [ConfLine], key: &str) -> Option<(&'a ConfLine, &'a str)> {
    let mut lines = lines.iter().rev();
    lines.find_map(|line| Some((line, head(line, key)?)))
}

impl Cluster {
    pub fn read(conf: &Path, name: Option<&str>) -> Result<Self, String> {
        let read = |path: &Path| match read_conf(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            other => other.map_err(|error| format!("{}: {error}", path.display())),
        };
        let mut cluster = Self {
            conf: conf.to_owned(),
            name: String::new(),
            slurm: read(conf)?,
            cgroup: read(&conf.with_file_name("cgroup.conf"))?,
            gres: read(&conf.with_file_name("gres.conf"))?,
        };
        cluster.name = (name.map(str::to_owned))
            .or_else(|| env::var("SLURMD_NODENAME").ok())
            .unwrap_or_else(|| cluster.name_by_host());
        Ok(cluster)
    }

    /// This host's node name, found as slurmd finds it: from the host name, through `NodeHostname=` if a line has
    /// that.
    fn name_by_host(&self) -> String {
        let full = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let short = full.trim().split('.').next().unwrap_or("");
        let nodes = self.records("NodeName");
        let name_of = |host: &str| {
            nodes.iter().find_map(|node| {
                let hosts = node.get("NodeHostname").unwrap_or(node.name);
                if !hostlist::contains(hosts, host) {
                    return None;
                }
                let hosts = hostlist::expand(hosts);
                let position = hosts.iter().position(|it| it == host)?;
                hostlist::expand(node.name).into_iter().nth(position)
            })
        };
        let found = [short, full.trim(), "localhost"]
            .into_iter()
            .find_map(name_of);
        found.unwrap_or(short.to_owned())
    }

    /// A path as Slurm takes it: a relative one starts from slurm.conf's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.conf.with_file_name("").join(name)
    }

    /// A file's name for a message, without slurm.conf's directory.
    pub fn short_name(&self, file: &Path) -> String {
        let short = file.strip_prefix(self.path("")).unwrap_or(file);
        short.display().to_string()
    }

    /// Where a line is, for a message.
    pub fn place(&self, line: &ConfLine) -> String {
        let (file, number) = (self.short_name(&line.file), line.numbers.start());
        format!("{file}, line {number}")
    }

    /// Whether the files are the copies that a configless slurmd fetched.
    pub fn is_configless(&self) -> bool {
        let real = fs::canonicalize(&self.conf).unwrap_or_default();
        real.parent().is_some_and(|it| it.ends_with("conf-cache"))
    }

    /// A setting of slurm.conf.
    pub fn value(&self, key: &str) -> Option<&str> {
        setting(&self.slurm, key).map(|(_, value)| value)
    }

    /// Whether a comma list in slurm.conf has this word, with or without its `type/`.
    pub fn lists(&self, key: &str, word: &str) -> bool {
        let words = self.value(key).unwrap_or("").split(',');
        let mut bare = words.filter_map(|listed| listed.rsplit('/').next());
        bare.any(|it| it.trim().eq_ignore_ascii_case(word))
    }

    /// Whether task/cgroup enforces this setting of cgroup.conf.
    pub fn constrains(&self, key: &str) -> bool {
        let yes = |value: &str| ["yes", "true", "up", "1"].contains(&&*value.to_lowercase());
        self.lists("TaskPlugin", "cgroup") && setting(&self.cgroup, key).is_some_and(|it| yes(it.1))
    }

    /// Whether Slurm gives out single cores, and not only whole nodes.
    pub fn allocates_cores(&self, release: Release) -> bool {
        match self.value("SelectType") {
            Some(_) => {
                self.lists("SelectType", "cons_tres") || self.lists("SelectType", "cons_res")
            }
            None => release >= release::CONS_TRES_BY_DEFAULT,
        }
    }

    /// Where Slurm looks for a plugin that is named without a directory.
    pub fn plugin_directories(&self) -> impl Iterator<Item = &Path> {
        let list = self.value("PluginDir").unwrap_or(PLUGIN_DIRS);
        list.split(':').map(Path::new)
    }

    /// This host's `NodeName=` line.
    pub fn node(&self) -> Option<ConfRecord<'_>> {
        let mut nodes = self.records("NodeName").into_iter();
        nodes.find(|node| hostlist::contains(node.name, &self.name))
    }

    /// The partitions that hold this host.
    pub fn partitions(&self) -> Vec<ConfRecord<'_>> {
        let node = self.node();
        let features = node.and_then(|it| it.get("Features").or(it.get("Feature")));
        let has_host =
            |list: &str| list.eq_ignore_ascii_case("ALL") || hostlist::contains(list, &self.name);
        let has_feature = |name: &str| features.unwrap_or("").split(',').any(|it| it == name);
        let mut sets = self.records("NodeSet");
        sets.retain(|set| {
            set.get("Nodes").is_some_and(has_host) || set.get("Feature").is_some_and(has_feature)
        });
        let holds = |list: &str| {
            has_host(list) || sets.iter().any(|set| hostlist::contains(list, set.name))
        };
        let mut partitions = self.records("PartitionName");
        partitions.retain(|partition| partition.get("Nodes").is_some_and(holds));
        partitions
    }

    /// The partitions in which a job may get a part of this host.
    pub fn sharing_partitions(&self, release: Release) -> Vec<&str> {
        let gives_whole_nodes = |partition: &ConfRecord| {
            if partition.says("Exclusive", "NODE") || partition.says("Exclusive", "TOPO") {
                return true;
            }
            if partition.get("Exclusive").is_some() && !partition.says("Exclusive", "USER") {
                return false;
            }
            partition.says("OverSubscribe", "EXCLUSIVE") || partition.says("Shared", "EXCLUSIVE")
        };
        let partitions = self.partitions().into_iter();
        let sharing =
            partitions.filter(|it| self.allocates_cores(release) && !gives_whole_nodes(it));
        sharing.map(|partition| partition.name).collect()
    }

    /// The lines of slurm.conf that start with this key.
    pub fn records(&self, key: &str) -> Vec<ConfRecord<'_>> {
        let mut defaults = Rc::new(BTreeMap::new());
        let mut records = Vec::new();
        for line in &self.slurm {
            match head(line, key) {
                Some(name) if name.eq_ignore_ascii_case("DEFAULT") => {
                    let pairs =
                        conf_pairs(&line.text).map(|(key, value)| (key.to_lowercase(), value));
                    Rc::make_mut(&mut defaults).extend(pairs);
                }
                Some(name) => records.push(ConfRecord {
                    name,
                    line,
                    defaults: defaults.clone(),
                }),
                None => {}
            }
        }
        records
    }
}
