//! The figures and transcripts in the docs.

use std::collections::BTreeSet;

use gpu_affinity_lab::{Guest, Release, count_local, demo};
use gpu_affinity_testkit::docs;

/// The rows without the plugin also show that the judge can say no.
pub fn the_comparison_table_is_what_slurm_does(guest: &Guest) {
    let (site, machine) = (guest.site(), guest.machine());
    let prose = docs::page("docs/comparison.md").prose;
    let table = prose
        .lines()
        .skip_while(|line| !line.starts_with("| `srun"));
    let rows: Vec<Vec<&str>> = (table.take_while(|line| !line.is_empty()))
        .map(|line| line.split('|').skip(1).map(|cell| cell.trim()).collect())
        .collect();
    assert!(rows.len() > 3, "the table was not found");
    let code = |cell: &str| cell.split('`').nth(1).unwrap().to_owned();
    let mut wrong = String::new();
    for row in &rows[2..] {
        let command = format!("{} {} probe", code(rows[0][0]), code(row[0]));
        let plugin = command.contains("--gpu-affinity");
        guest.configure(|_| {
            if plugin {
                site.clone()
            } else {
                site.clone().plugstack("")
            }
        });
        let job = guest.user(&command).ok();
        let tasks = job.tasks();
        let in_use: BTreeSet<_> = tasks
            .iter()
            .map(|task| task.gpu(&machine).unwrap())
            .collect();
        let fewest = tasks.iter().map(|task| task.devices.len()).min().unwrap();
        let measured = [count_local(&tasks, &machine), in_use.len(), fewest].map(|n| n.to_string());
        let local = if guest.release == Release::V22_05 {
            row[1]
        } else {
            row[2]
        };
        if measured != [local, row[3], row[4]] {
            wrong += &format!("{command}: {measured:?}\n{job}");
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}

pub fn transcripts_and_the_demo_are_true(guest: &Guest) {
    for block in docs::pages().into_iter().flat_map(|page| page.blocks) {
        match block.marker.as_str() {
            "lab" => block.replay(|command| {
                let output = guest.user(command);
                output.stdout + &output.stderr
            }),
            "demo" => {
                let printed = demo(guest);
                let shown = block.text.trim_start_matches("$ make demo\n");
                assert!(
                    docs::shows(shown, &printed),
                    "{}: the demo printed:\n{printed}",
                    block.place
                );
            }
            _ => {}
        }
    }
}
