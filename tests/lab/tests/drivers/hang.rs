//! Files that hang in the guest, by `hang.c`.

use std::process::Command;

use gpu_affinity_lab::Guest;

/// Lasts until it is dropped.
pub struct Hang<'a>(&'a Guest);

impl<'a> Hang<'a> {
    /// Whoever opens these files waits, but can be killed.
    pub fn killable(guest: &'a Guest, files: &str) -> Self {
        Self::start(guest, "mark", files)
    }

    /// Whoever opens these files waits as for a driver's lock: no signal helps.
    pub fn unkillable(guest: &'a Guest, files: &str) -> Self {
        Self::start(guest, "hold", files)
    }

    fn start(guest: &'a Guest, how: &str, files: &str) -> Self {
        let program = guest.share().join("hang");
        if !program.exists() {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers/hang.c");
            let mut cc = Command::new("cc");
            let built = cc.args(["-static", source, "-o"]).arg(program).status();
            assert!(built.unwrap().success());
            guest.root("install /lab/hang /usr/local/sbin/").ok();
        }
        let script = format!(
            "set -e; : >/run/hang.log
            setsid hang {how} {files} </dev/null &>/run/hang.log & echo $! >/run/hang.pid
            until [ -s /run/hang.log ]; do sleep 0.1; done; cat /run/hang.log"
        );
        assert_eq!(guest.root(&script).ok().stdout, "ready\n");
        Self(guest)
    }

    /// For each time that a killable file was opened, when the opener left: in milliseconds
    /// after the first one came.
    pub fn waits(&self) -> Vec<u32> {
        let script = "count() { grep -c $1 /run/hang.log; }
            until [ $(count opened) = $(count left) ]; do sleep 0.1; done
            sed -n 's/left after //p' /run/hang.log";
        let lines = self.0.root(script).ok().stdout;
        let milliseconds = |line: &str| line.trim_end_matches(" ms").parse().unwrap();
        lines.lines().map(milliseconds).collect()
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.root(
            "kill $(</run/hang.pid)
            while pgrep -r DRS -x 'hang|gpu-aff-reader'; do sleep 0.1; done
            while file=$(grep -m1 '^hang ' /proc/mounts | cut -d' ' -f2); [ $file ]; do umount -cl $file || break; done",
        );
    }
}
