//! The admin guide's commands, taken from the page itself.

use std::fs;

use gpu_affinity_lab::{Guest, Output, Release, count_local};
use gpu_affinity_testkit::docs;

use crate::packages;

const JOB: &str = "srun --exclusive -n4 -c2 --gpus=4";
const PLUGIN_INODE: &str = "stat -c %i /usr/lib/gpu-affinity/gpu_affinity.so";

/// Runs the guide's shell blocks in order, and keeps count so that none is passed over.
struct Reader<'a> {
    guest: &'a Guest,
    blocks: std::vec::IntoIter<docs::Block>,
}

impl Reader<'_> {
    #[track_caller]
    fn next(&mut self, heading: &str) -> Output {
        let block = self.blocks.next().expect("another block");
        assert_eq!(block.heading, heading, "{}", block.place);
        self.guest
            .root(&format!("set -e; cd /tmp/download\n{}", block.text))
            .ok()
    }

    /// Leaves just this package where the reader stands.
    fn download(&self, release: Release, revision: u32) {
        let (_directory, deb) = packages::build("deb", release, revision);
        let name = deb.file_name().unwrap().to_str().unwrap();
        self.guest.root("rm -rf /tmp/download").ok();
        self.guest.put(
            &format!("/tmp/download/{name}"),
            fs::read(&deb).unwrap(),
            0o644,
        );
    }
}

fn local(guest: &Guest, flags: &str) -> usize {
    let job = guest.user(&format!("{JOB} {flags} probe")).ok();
    assert_eq!((job.tasks().len(), job.stderr.as_str()), (4, ""), "{job}");
    count_local(&job.tasks(), &guest.machine())
}

pub fn followed_word_for_word(guest: &Guest) {
    // As Debian ships Slurm, and with no other copy of the product.
    guest.configure(|site| site.plugstack("include /etc/slurm/plugstack.conf.d/*.conf"));
    guest.root("rm -r /usr/local/*/gpu-affinity*").ok();
    let mut blocks = docs::page("docs/admin-guide.md").blocks;
    blocks.retain(|block| block.language == "sh" && block.heading != "Build a package");
    let mut guide = Reader {
        guest,
        blocks: blocks.into_iter(),
    };

    let other = Release::ALL
        .into_iter()
        .find(|other| *other != guest.release)
        .unwrap();
    guide.download(other, 1);
    let refused = guest.root("apt-get install -y /tmp/download/*.deb");
    let said = refused.stdout.clone() + &refused.stderr;
    assert!(
        refused.status == 100 && said.contains("slurm-wlm-basic-plugins"),
        "{refused}"
    );

    guide.download(guest.release, 1);
    assert!(guide.next("Install").stdout.contains("12-13"));
    assert!(
        !guest
            .user("srun --help")
            .ok()
            .stdout
            .contains("gpu-affinity")
    );

    guide.next("Start in report mode");
    let shown = guide.next("Start in report mode");
    assert_eq!(shown.stdout.matches("numa").count(), 4, "{shown}");
    assert_eq!(local(guest, ""), 0);
    assert_eq!(
        guide.next("Start in report mode").stdout,
        "4 tasks; 0 were local; 4 would be\n"
    );

    guide.next("Switch to auto");
    guide.next("Enable the IOMMU check");
    let refused = guest.root("dpkg --remove slurm-gpu-affinity");
    let reasons = ["gpu-affinity.conf still loads", "slurm.conf still names"];
    assert!(
        refused.status != 0 && reasons.iter().all(|it| refused.stderr.contains(it)),
        "{refused}"
    );

    upgrade_under_a_running_job(&mut guide);

    guide.next("Roll back");
    guide.download(guest.release, 1);
    assert!(guide.next("Roll back").stderr.contains("downgrading"));
    let job = guest
        .user(&format!("{JOB} --gpu-affinity=strict probe"))
        .ok();
    assert_eq!(
        (
            job.tasks().len(),
            count_local(&job.tasks(), &guest.machine())
        ),
        (4, 0),
        "{job}"
    );

    guide.next("Remove");
    guest
        .root("! ls /usr/lib/gpu-affinity && ! ls /usr/sbin/gpu-affinity-prolog")
        .ok();
    let job = guest.sbatch("--gpus=1", "srun probe").ok();
    assert_eq!((job.tasks().len(), job.stderr.as_str()), (1, ""), "{job}");
    assert!(
        guide.blocks.next().is_none(),
        "the guide has commands that were not run"
    );
    guest.root("grep -q JobId /var/log/slurm/slurmctld.log && ! grep -i drain /var/log/slurm/slurmctld.log").ok();
}

/// One step spans the upgrade, and the next starts after it.
fn upgrade_under_a_running_job(guide: &mut Reader) {
    let guest = guide.guest;
    let script = "#!/bin/bash -e
        srun -c2 bash -c ': >started; until [ -e upgraded ]; do sleep 2; done; exec probe old'
        srun -c2 probe new";
    guest.put("/tmp/long.sh", script, 0o755);
    let submit = "sbatch --exclusive --gpus=4 -n4 -o long.out /tmp/long.sh &&
        until [ -e started ]; do sleep 0.5; done";
    guest.user(submit).ok();

    let before = guest.root(PLUGIN_INODE).ok().stdout;
    guide.download(guest.release, 2);
    assert!(guide.next("Upgrade").stdout.contains("-2+slurm"));
    assert_ne!(guest.root(PLUGIN_INODE).ok().stdout, before);

    let job = guest
        .user(": >upgraded; while [ \"$(squeue -h)\" ]; do sleep 1; done; cat long.out")
        .ok();
    assert_eq!(
        (
            count_local(&job.tasks(), &guest.machine()),
            job.text().as_str()
        ),
        (8, ""),
        "{job}"
    );
    assert_eq!(
        guest.user("squeue -h -t all -n long.sh -o %T").stdout,
        "COMPLETED\n"
    );
}
