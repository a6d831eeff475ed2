//! `topo`: the GPUs under each numbering, the NICs, the NUMA nodes, and the paths between them.

mod json;
mod page;
mod paths;
mod survey;
mod text;

use crate::outcome::{self, Failure};
use crate::source::Source;

/// Show the GPUs under each numbering, the NICs, and the paths between them
#[derive(Debug, clap::Args)]
pub struct Topo {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Topo {
    /// Prints the machine.
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let site = source.site()?;
        let node = source.machine(&site)?;
        let links = source.links(&node)?;
        let survey = survey::Survey::new(&node, &links, &site.nic);
        if self.json {
            return outcome::print(&format!("{:#}\n", json::document(&survey)));
        }
        let mut page = page::Page::for_stdout();
        text::write(&survey, &mut page);
        outcome::print(&page.text)
    }
}
