//! The transcripts in the docs.

use gpu_affinity_lab::{Guest, demo};
use gpu_affinity_testkit::docs;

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
